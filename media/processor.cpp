/// Reads a processor's settings from a model's files. The defaults are those of transformers' classes.
#include "media/processor.hpp"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/json.hpp"
#include "media/decoding/codecs.hpp"
#include "media/preprocessing/families.hpp"

namespace dynamo::media {
namespace {

using channel_values = std::array<float, 3>;
using loaded_processor = absl::StatusOr<std::shared_ptr<const image_processor>>;

/// A key may have dots, to reach into objects. What is absent or null takes the fallback, and so does what is wrong,
/// of which `status` keeps the first.
class settings_file {
public:
  settings_file(std::filesystem::path path, json content) : path_{std::move(path)}, content_(std::move(content)) {}

  const absl::Status& status() const { return status_; }

  const json* find(std::string_view key) const {
    const json* value = &content_;
    while (!key.empty()) {
      const auto name = key.substr(0, key.find('.'));
      const auto found = value->find(std::string{name});
      if (found == value->end() || found->is_null())
        return nullptr;
      value = &*found;
      key.remove_prefix(std::min(key.size(), name.size() + 1));
    }
    return value;
  }

  void require(bool holds, std::string_view key, std::string_view what) {
    if (!holds)
      status_.Update(invalid("{}: {} must be {}", path_.string(), key, what));
  }

  bool flag(std::string_view key) {
    const auto* value = find(key);
    require(value == nullptr || value->is_boolean(), key, "true or false");
    return value == nullptr || !value->is_boolean() || value->get<bool>();
  }

  int count(std::string_view key, int fallback, int most) {
    const auto* value = find(key);
    if (value == nullptr)
      return fallback;
    const bool fits = value->is_number_unsigned() && value->get<double>() >= 1 && value->get<double>() <= most;
    require(fits, key, fmt::format("a whole number from 1 to {}", most));
    return fits ? value->get<int>() : fallback;
  }

  double fraction(std::string_view key, double fallback) {
    const auto* value = find(key);
    if (value == nullptr)
      return fallback;
    const bool fits = value->is_number() && value->get<double>() > 0 && value->get<double>() <= 1;
    require(fits, key, "a number above 0 and at most 1");
    return fits ? value->get<double>() : fallback;
  }

  channel_values channels(std::string_view key, channel_values fallback) {
    const auto* value = find(key);
    for (std::size_t channel = 0; value != nullptr && channel < 3; ++channel) {
      const auto& number = value->is_array() && value->size() == 3 ? (*value)[channel] : *value;
      const bool fits = number.is_number() && std::abs(number.get<double>()) <= 255;
      require(fits, key, "one number or three, of at most 255");
      if (fits)
        fallback[channel] = number.get<float>();
    }
    return fallback;
  }

private:
  std::filesystem::path path_;
  json content_;
  absl::Status status_;
};

/// Empty if there is no such file.
absl::StatusOr<settings_file> read_optional_settings(const std::filesystem::path& path) {
  std::error_code ignored;
  if (!std::filesystem::exists(path, ignored))
    return settings_file{path, json::object()};
  DYNAMO_ASSIGN_OR_RETURN(auto content, read_json_object(path));
  return settings_file{path, std::move(content)};
}

/// Newer models keep the image processor's settings within the processor's.
absl::StatusOr<settings_file> read_image_settings(const std::filesystem::path& folder, const settings_file& processor) {
  if (const auto* nested = processor.find("image_processor"); nested != nullptr && nested->is_object())
    return settings_file{folder / "processor_config.json", *nested};
  const auto path = folder / "preprocessor_config.json";
  DYNAMO_ASSIGN_OR_RETURN(auto content, read_json_object(path));
  return settings_file{path, std::move(content)};
}

image_recipe read_common(settings_file& images, resample_filter filter, channel_values mean, channel_values deviation) {
  image_recipe common{.filter = images.count("resample", static_cast<int>(filter), 3)};
  if (images.flag("do_rescale"))
    common.rescale = images.fraction("rescale_factor", 1.0 / 255);
  if (images.flag("do_normalize")) {
    common.mean = images.channels("image_mean", mean);
    common.deviation = images.channels("image_std", deviation);
    images.require(std::ranges::min(common.deviation) > 1e-6F, "image_std", "above 0");
  }
  return common;
}

idefics3_settings read_idefics3(settings_file& model, settings_file& processor, settings_file& images) {
  idefics3_settings result{read_common(images, resample_filter::lanczos, {0.5, 0.5, 0.5}, {0.5, 0.5, 0.5})};
  if (images.flag("do_resize")) {
    images.require(images.find("size") == nullptr || images.find("size.longest_edge") != nullptr, "size",
                   "an object with longest_edge");
    result.longest_edge = images.count("size.longest_edge", 4 * 364, max_image_side);
  }
  result.splits = images.flag("do_image_splitting");
  result.tile = images.count("max_image_size.longest_edge", 364, 4096);
  result.common.patch = model.count("vision_config.patch_size", 32, 1024);
  const int patches = result.tile / result.common.patch;
  const int shuffle = model.count("scale_factor", 2, 16);
  images.require(patches > 0 && patches % shuffle == 0, "max_image_size.longest_edge",
                 fmt::format("a size whose patches of {} pixels form squares of {}", result.common.patch, shuffle));
  result.tile_tokens = (patches / shuffle) * (patches / shuffle);
  processor.require(processor.count("image_seq_len", result.tile_tokens, 1 << 24) == result.tile_tokens,
                    "image_seq_len", fmt::format("{}, which is what the model makes of a tile", result.tile_tokens));
  return result;
}

qwen3_vl_settings read_qwen3_vl(settings_file& model, settings_file& images) {
  qwen3_vl_settings result{read_common(images, resample_filter::bicubic, {0.48145466F, 0.4578275F, 0.40821073F},
                                       {0.26862954F, 0.26130258F, 0.27577711F})};
  images.require(images.flag("do_resize"), "do_resize", "true");
  const auto agreed = [&](std::string_view key, std::string_view model_key, int fallback, int most) {
    const int value = model.count(model_key, fallback, most);
    images.require(images.count(key, value, most) == value, key, fmt::format("{}, as in config.json", value));
    return value;
  };
  result.common.patch = agreed("patch_size", "vision_config.patch_size", 16, 1024);
  result.common.merge = agreed("merge_size", "vision_config.spatial_merge_size", 2, 16);
  result.common.frames = agreed("temporal_patch_size", "vision_config.temporal_patch_size", 2, 16);
  // The keys under `size` count pixels, despite their names.
  constexpr int most = std::numeric_limits<int>::max();
  result.min_pixels = images.count("min_pixels", images.count("size.shortest_edge", 56 * 56, most), most);
  result.max_pixels = images.count("max_pixels", images.count("size.longest_edge", 28 * 28 * 1280, most), most);
  return result;
}

}  // namespace

loaded_processor image_processor::load(const std::filesystem::path& folder) {
  DYNAMO_ASSIGN_OR_RETURN(auto model, read_optional_settings(folder / "config.json"));
  const auto* type = model.find("model_type");
  const auto family = type != nullptr && type->is_string() ? type->get<std::string>() : "";
  if (family != "idefics3" && family != "smolvlm" && family != "qwen3_vl")
    return std::shared_ptr<const image_processor>{};
  DYNAMO_ASSIGN_OR_RETURN(auto processor, read_optional_settings(folder / "processor_config.json"));
  DYNAMO_ASSIGN_OR_RETURN(auto images, read_image_settings(folder, processor));
  auto result = family == "qwen3_vl" ? make_processor(read_qwen3_vl(model, images))
                                     : make_processor(read_idefics3(model, processor, images));
  for (const auto* file : {&model, &images, &processor})
    DYNAMO_RETURN_IF_ERROR(file->status());
  return result;
}

}  // namespace dynamo::media
