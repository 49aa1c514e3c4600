/// Reads a model's shape from the spellings that the families use in config.json.
#include <absl/strings/ascii.h>

#include <algorithm>
#include <initializer_list>
#include <nlohmann/json.hpp>

#include "base/json.hpp"
#include "engine/timing/model_shape.hpp"

namespace dynamo {
namespace {

namespace fs = std::filesystem;

constexpr int most_layers = 4096;
constexpr int most_heads = 4096;  // Also of the numbers in a head, so that a token's KV has a size that fits.
constexpr int most_width = 1 << 24;
constexpr int most_positions = 1 << 30;

/// The fields of the language model. It keeps the first mistake, so that the reading need not stop at each.
class config_fields {
public:
  explicit config_fields(const json& root) : root_{root} {}

  /// A multimodal model nests them, and leaves some outside. A null counts as absent.
  const json* find(const char* key) const {
    for (const auto* object : {member(&root_, "text_config"), member(&root_, "llm_config"), &root_}) {
      if (const auto* found = member(object, key))
        return found;
    }
    return nullptr;
  }

  static const json* member(const json* object, const char* key) {
    if (object == nullptr || !object->is_object())
      return nullptr;
    const auto found = object->find(key);
    return found == object->end() || found->is_null() ? nullptr : &*found;
  }

  /// The first of these keys that is there and not 0, or else `fallback`.
  int optional(std::initializer_list<const char*> keys, int most, int fallback = 0) {
    for (const auto* key : keys) {
      const auto* found = find(key);
      if (found == nullptr || *found == 0)
        continue;
      if (found->is_number_unsigned() && found->get<std::uint64_t>() <= static_cast<std::uint64_t>(most))
        return found->get<int>();
      fail(invalid("{} must be a whole number from 1 to {}", key, most));
    }
    return fallback;
  }

  int required(std::initializer_list<const char*> keys, int most) {
    const int number = optional(keys, most);
    if (number == 0)
      fail(invalid("{} is missing or 0", *keys.begin()));
    return std::max(number, 1);
  }

  bool is(const char* key, const json& value) const { return find(key) != nullptr && *find(key) == value; }

  void fail(const absl::Status& cause) { status_.Update(cause); }
  const absl::Status& status() const { return status_; }

private:
  const json& root_;
  absl::Status status_;
};

void read_attention(config_fields& config, model_shape& model) {
  model.heads = config.required({"num_attention_heads"}, most_heads);
  model.kv_heads = config.optional({"num_key_value_heads"}, most_heads, model.heads);
  if (model.heads % model.kv_heads != 0)
    config.fail(invalid("num_key_value_heads must divide num_attention_heads"));
  if (const int rank = config.optional({"kv_lora_rank"}, most_width); rank > 0) {
    model.head_size = config.required({"qk_nope_head_dim"}, most_heads);
    model.latent = {.kv_rank = rank,
                    .query_rank = config.optional({"q_lora_rank"}, most_width),
                    .rope_size = config.optional({"qk_rope_head_dim"}, most_heads),
                    .value_size = config.required({"v_head_dim"}, most_heads)};
  } else {
    model.head_size = config.optional({"head_dim"}, most_heads, std::max(model.hidden_size / model.heads, 1));
  }
}

int count_windowed_layers(config_fields& config, int layers) {
  if (const auto* types = config.find("layer_types"); types != nullptr && types->is_array()) {
    const auto count = [&](const char* type) { return std::count(types->begin(), types->end(), json(type)); };
    if (count("sliding_attention") + count("full_attention") + count("chunked_attention") != layers)
      config.fail(invalid("layer_types must give every layer full, sliding or chunked attention"));
    return static_cast<int>(count("sliding_attention"));
  }
  if (config.is("use_sliding_window", false))
    return 0;
  const int pattern =
      config.optional({"sliding_window_pattern"}, most_layers, config.is("model_type", "gemma2") ? 2 : 0);
  return pattern > 0 ? layers - layers / pattern
                     : std::max(layers - config.optional({"max_window_layers"}, most_layers), 0);
}

void read_windows(config_fields& config, model_shape& model) {
  const int layers = count_windowed_layers(config, model.layers);
  model.window = layers > 0 ? config.optional({"sliding_window"}, most_positions) : 0;
  model.windowed_layers = model.window > 0 ? layers : 0;
}

void read_experts(config_fields& config, model_shape& model) {
  const int count = config.optional({"n_routed_experts", "num_local_experts", "num_experts"}, most_width);
  if (count <= 1)
    return;
  auto& experts = model.experts;
  experts.count = count;
  experts.active = config.required({"num_experts_per_tok", "experts_per_token"}, count);
  experts.size = config.optional({"moe_intermediate_size"}, most_width, model.intermediate_size);
  const int shared = config.optional({"n_shared_experts"}, 64, config.is("model_type", "llama4_text") ? 1 : 0);
  experts.shared_size = config.optional({"shared_expert_intermediate_size"}, most_width, shared * experts.size);
  model.intermediate_size = config.optional({"intermediate_size_mlp"}, most_width, model.intermediate_size);

  const int first = config.optional({"first_k_dense_replace"}, most_layers);
  const int period =
      config.optional({"moe_layer_freq", "decoder_sparse_step", "interleave_moe_layer_step"}, most_layers, 1);
  const auto* dense = config.find("mlp_only_layers");
  for (int layer = first; layer < model.layers; ++layer) {
    const bool is_listed = dense != nullptr && std::find(dense->begin(), dense->end(), json(layer)) != dense->end();
    experts.layers += (layer + 1) % period == 0 && !is_listed ? 1 : 0;
  }
  if (experts.layers == 0)
    experts = {};
}

std::string lower_text(const json& object, const char* key) {
  const auto* found = config_fields::member(&object, key);
  return found != nullptr && found->is_string() ? absl::AsciiStrToLower(found->get<std::string>()) : "";
}

/// Each tool that quantizes says so in a way of its own.
std::optional<number_format> quantized_format(const json& quantization) {
  const auto member = config_fields::member;
  const auto* bits = member(&quantization, "bits");
  if (const auto* groups = member(&quantization, "config_groups"); groups != nullptr && !groups->empty())
    bits = member(member(&groups->front(), "weights"), "num_bits");
  const auto method = lower_text(quantization, "quant_method") + lower_text(quantization, "quant_algo");
  const auto has_bits = [&](int count) {
    const auto* flag = member(&quantization, fmt::format("load_in_{}bit", count).c_str());
    return (bits != nullptr && *bits == count) || (flag != nullptr && *flag == true) ||
           method.find(fmt::format("fp{}", count)) != std::string::npos;
  };
  if (has_bits(4))
    return number_format::fp4;
  return has_bits(8) ? std::optional{number_format::fp8} : std::nullopt;
}

/// Unquantized weights count as bf16, since that is what GPUs serve f32 checkpoints in.
void read_formats(config_fields& config, model_shape& model) {
  const auto* quantization = config.find("quantization_config");
  if (quantization == nullptr)
    return;
  const auto format = quantized_format(*quantization);
  if (!format)
    config.fail(invalid("quantization_config names no format of 4 or 8 bits"));
  else if (model.has_experts() && lower_text(*quantization, "quant_method") == "mxfp4")
    model.expert_format = *format;
  else
    model.quantize(*format);
}

/// The last part of the path that tells one model from another.
std::string name_from(const fs::path& file) {
  std::error_code ignored;
  auto path = fs::absolute(file, ignored).lexically_normal();
  if (path.filename() == "config.json")
    path = path.parent_path();
  if (path.parent_path().filename() == "snapshots")
    path = path.parent_path().parent_path();
  return path.filename().string();
}

}  // namespace

absl::StatusOr<model_shape> load_model_shape(const fs::path& path) {
  std::error_code ignored;
  const auto file = fs::is_directory(path, ignored) ? path / "config.json" : path;
  DYNAMO_ASSIGN_OR_RETURN(const auto root, read_json_object(file));
  config_fields config{root};
  model_shape model{.name = name_from(file),
                    .layers = config.required({"num_hidden_layers"}, most_layers),
                    .hidden_size = config.required({"hidden_size"}, most_width),
                    .intermediate_size = config.required({"intermediate_size", "moe_intermediate_size"}, most_width),
                    .vocab_size = config.required({"vocab_size"}, most_width),
                    .context_length = config.required({"max_position_embeddings"}, most_positions),
                    .tied_embeddings = config.is("tie_word_embeddings", true)};
  read_attention(config, model);
  read_windows(config, model);
  read_experts(config, model);
  read_formats(config, model);
  if (!config.status().ok())
    return invalid("{}: {}", file.string(), message_of(config.status()));
  return model;
}

}  // namespace dynamo
