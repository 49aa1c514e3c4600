#include "actors/gateway/frontend/image_prompt.hpp"

#include <utility>

namespace dynamo {
namespace {

constexpr int low_detail_tokens = 64;

}  // namespace

pb::ImageSettings image_settings_of(const pb::GatewaySettings& gateway) {
  const media::decode_options usual;
  pb::ImageSettings settings;
  settings.set_max_images(16);
  settings.set_max_bytes(std::uint64_t{20} << 20U);
  settings.set_max_pixels(usual.max_pixels);
  settings.set_fetch_timeout_ms(10'000);
  settings.MergeFrom(gateway.images());
  if (!gateway.has_images())  // Otherwise 0 is black.
    settings.set_background(usual.background);
  return settings;
}

pb::Image describe_image(std::string_view file, const media::image_plan& plan) {
  pb::Image image;
  image.set_key(media::image_key(file, plan.recipe));
  image.set_recipe(plan.recipe);
  image.set_tokens(static_cast<std::uint32_t>(plan.tokens));
  image.set_grid_height(static_cast<std::uint32_t>(plan.grid_height));
  image.set_grid_width(static_cast<std::uint32_t>(plan.grid_width));
  return image;
}

absl::StatusOr<image_prompt> image_prompt::attach(std::string_view text, std::span<const loaded_image> loaded) {
  image_prompt result{.text = std::string{text}};
  for (const auto& each : loaded) {
    result.images.push_back(describe_image(*each.file, {}));
    result.files.push_back(each.file);
  }
  return result;
}

absl::StatusOr<image_prompt> image_prompt::expand(const media::image_processor& processor,
                                                  const pb::ImageSettings& settings, std::string_view marked,
                                                  std::span<const image_source> sources,
                                                  std::span<const loaded_image> loaded) {
  image_prompt result;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    int max_tokens = static_cast<int>(settings.max_tokens());
    if (sources[i].low_detail && (max_tokens == 0 || max_tokens > low_detail_tokens))
      max_tokens = low_detail_tokens;
    auto plan = processor.plan(loaded[i].size, max_tokens, settings.background());
    if (!plan.ok())
      return blame_image(sources[i].field, plan.status());
    const auto at = marked.find(processor.marker());
    DYNAMO_ASSERT(at != std::string_view::npos);
    (result.text += marked.substr(0, at)) += plan->placeholder;
    marked.remove_prefix(at + processor.marker().size());

    const auto& image = result.images.emplace_back(describe_image(*loaded[i].file, *plan));
    result.files.push_back(loaded[i].file);
    result.image_tokens += image.tokens();
  }
  result.text += marked;
  return result;
}

}  // namespace dynamo
