#include "engine/timing/model_shape.hpp"

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace dynamo {
namespace {

struct format_row {
  std::string_view name;
  number_format format;
  double bytes;
};

// In the order of the enum. Sixteen numbers of fp4 share a byte of scale.
constexpr auto formats = std::to_array<format_row>({{"f32", number_format::f32, 4},
                                                    {"bf16", number_format::bf16, 2},
                                                    {"fp8", number_format::fp8, 1},
                                                    {"fp4", number_format::fp4, 0.5625},
                                                    {"f16", number_format::bf16, 2}});

model_shape renamed(model_shape model, std::string name) {
  model.name = std::move(name);
  return model;
}

const std::vector<model_shape>& built_in_models() {
  // clang-format off
  static const model_shape deepseek{
    .layers = 61, .hidden_size = 7168, .intermediate_size = 18432, .vocab_size = 129280, .context_length = 163840,
    .heads = 128, .kv_heads = 128, .head_size = 128,
    .latent = {.kv_rank = 512, .query_rank = 1536, .rope_size = 64, .value_size = 128},
    .experts = {.layers = 58, .count = 256, .active = 8, .size = 2048, .shared_size = 2048},
    .weight_format = number_format::fp8, .expert_format = number_format::fp8};
  static const std::vector<model_shape> models{
    {.name = "Llama-3.1-8B",
     .layers = 32, .hidden_size = 4096, .intermediate_size = 14336, .vocab_size = 128256, .context_length = 131072,
     .heads = 32, .kv_heads = 8, .head_size = 128},
    {.name = "Llama-3.1-70B",
     .layers = 80, .hidden_size = 8192, .intermediate_size = 28672, .vocab_size = 128256, .context_length = 131072,
     .heads = 64, .kv_heads = 8, .head_size = 128},
    {.name = "Qwen3-32B",
     .layers = 64, .hidden_size = 5120, .intermediate_size = 25600, .vocab_size = 151936, .context_length = 40960,
     .heads = 64, .kv_heads = 8, .head_size = 128},
    {.name = "Qwen3-30B-A3B",
     .layers = 48, .hidden_size = 2048, .intermediate_size = 6144, .vocab_size = 151936, .context_length = 40960,
     .heads = 32, .kv_heads = 4, .head_size = 128,
     .experts = {.layers = 48, .count = 128, .active = 8, .size = 768}},
    renamed(deepseek, "DeepSeek-V3"),
    renamed(deepseek, "DeepSeek-R1"),
    {.name = "gpt-oss-120b",
     .layers = 36, .hidden_size = 2880, .intermediate_size = 2880, .vocab_size = 201088, .context_length = 131072,
     .heads = 64, .kv_heads = 8, .head_size = 64, .windowed_layers = 18, .window = 128,
     .experts = {.layers = 36, .count = 128, .active = 4, .size = 2880},
     .expert_format = number_format::fp4},
  };
  // clang-format on
  return models;
}

/// Only the letters and digits, in lower case.
std::string plain(std::string_view name) {
  auto text = absl::AsciiStrToLower(std::string{name});
  std::erase_if(text, [](unsigned char c) { return c == '-' || c == '_' || c == '.' || c == ' '; });
  return text;
}

bool drop_suffix(std::string& text, std::string_view suffix) {
  const bool has_it = text.ends_with(suffix);
  if (has_it)
    text.resize(text.size() - suffix.size());
  return has_it;
}

}  // namespace

double bytes_of(number_format format) {
  return formats[static_cast<std::size_t>(format)].bytes;
}

absl::StatusOr<number_format> parse_number_format(std::string_view name) {
  if (const auto* found = std::ranges::find(formats, name, &format_row::name); found != formats.end())
    return found->format;
  return invalid("unknown number format '{}'; expected f32, f16, bf16, fp8 or fp4",
                 absl::CHexEscape(std::string{name}));
}

std::string_view name_of(number_format format) {
  return formats[static_cast<std::size_t>(format)].name;
}

double model_shape::attention_parameters() const {
  const double hidden = hidden_size;
  if (!has_latent_attention())
    return layers * hidden * head_size * 2 * (heads + kv_heads);
  const double query_width = 1.0 * heads * (head_size + latent.rope_size);
  const double queries = latent.query_rank > 0 ? latent.query_rank * (hidden + query_width) : hidden * query_width;
  const double keys_and_values =
      hidden * (latent.kv_rank + latent.rope_size) + 1.0 * latent.kv_rank * heads * (head_size + latent.value_size);
  return layers * (queries + keys_and_values + hidden * heads * latent.value_size);
}

double model_shape::feed_forward_parameters() const {
  const double routers = 1.0 * experts.layers * experts.count;
  const double widths =
      1.0 * (layers - experts.layers) * intermediate_size + 1.0 * experts.layers * experts.shared_size;
  return hidden_size * (3 * widths + routers);
}

double model_shape::expert_parameters() const {
  return 3.0 * hidden_size * experts.size * experts.count * experts.layers;
}

double model_shape::parameters() const {
  return attention_parameters() + feed_forward_parameters() + expert_parameters() +
         (tied_embeddings ? 1.0 : 2.0) * vocab_size * hidden_size;
}

std::uint64_t model_shape::kv_token_bytes(number_format format) const {
  const double numbers = has_latent_attention() ? latent.kv_rank + latent.rope_size : 2.0 * kv_heads * head_size;
  return static_cast<std::uint64_t>(std::ceil(layers * numbers * bytes_of(format)));
}

std::optional<model_shape> known_model(std::string_view name) {
  // A path that leads nowhere is a mistake, whatever it ends in.
  if (std::ranges::count(name, '/') > 1 || name.starts_with('/') || name.starts_with('.') || name.starts_with('~'))
    return std::nullopt;
  auto wanted = plain(name.substr(name.find('/') + 1));
  const bool is_fp8 = drop_suffix(wanted, "fp8");
  drop_suffix(wanted, "instruct");
  if (wanted.starts_with("meta"))
    wanted.erase(0, 4);
  for (const auto& model : built_in_models()) {
    if (plain(model.name) != wanted)
      continue;
    auto found = model;
    if (is_fp8)
      found.quantize(number_format::fp8);
    return found;
  }
  return std::nullopt;
}

std::vector<std::string_view> known_model_names() {
  std::vector<std::string_view> names;
  for (const auto& model : built_in_models())
    names.emplace_back(model.name);
  return names;
}

absl::StatusOr<model_shape> find_model_shape(const std::string& name_or_path) {
  if (std::error_code ignored; std::filesystem::exists(name_or_path, ignored))
    return load_model_shape(name_or_path);
  if (auto model = known_model(name_or_path))
    return *std::move(model);
  return make_error(absl::StatusCode::kNotFound, "the model '{}' is neither a config.json, nor a folder, nor one of {}",
                    absl::Utf8SafeCHexEscape(name_or_path), fmt::join(known_model_names(), ", "));
}

}  // namespace dynamo
