#include "engine/model/config.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>
#include <string>
#include <string_view>

#include "engine/model/field_reader.hpp"

namespace dynamo {
namespace {

namespace fs = std::filesystem;

constexpr int max_layers = 1 << 10;
constexpr int max_heads = 1 << 10;
constexpr int max_head_size = 1 << 10;
constexpr int max_width = 1 << 22;
constexpr int max_positions = 1 << 24;  // Floats count exactly up to here.

enum class family : std::uint8_t { llama, mistral, qwen2, qwen3 };

struct family_names {
  family id;
  const char* model_type;
  const char* architecture;
  int default_context_length;
};

constexpr std::array families{family_names{family::llama, "llama", "LlamaForCausalLM", 2048},
                              family_names{family::mistral, "mistral", "MistralForCausalLM", 131072},
                              family_names{family::qwen2, "qwen2", "Qwen2ForCausalLM", 32768},
                              family_names{family::qwen3, "qwen3", "Qwen3ForCausalLM", 32768}};

struct vision_names {
  vision_family id;
  const char* model_type;
  const char* architecture;
};

constexpr std::array vision_families{
    vision_names{vision_family::idefics3, "idefics3", "Idefics3ForConditionalGeneration"},
    vision_names{vision_family::idefics3, "smolvlm", "SmolVLMForConditionalGeneration"},
    vision_names{vision_family::qwen3_vl, "qwen3_vl", "Qwen3VLForConditionalGeneration"}};

json architecture_of(const field_reader& fields) {
  const auto* list = fields.find("architectures");
  return list != nullptr && list->is_array() && !list->empty() ? list->front() : json(fields.text("model_type", ""));
}

template <class Names, std::size_t Count>
const Names* find_family(const field_reader& fields, const std::array<Names, Count>& all) {
  const json name = architecture_of(fields);
  for (const auto& known : all)
    if (name == known.architecture || name == known.model_type)
      return &known;
  return nullptr;
}

const family_names& read_family(const field_reader& fields) {
  if (const auto* known = find_family(fields, families))
    return *known;
  fields.refuse(
      invalid("the architecture {} is not supported; Llama, Mistral, Qwen2 and Qwen3 causal models are, "
              "and so are SmolVLM, Idefics3 and dense Qwen3-VL",
              in_quotes(architecture_of(fields))));
  return families.front();
}

void refuse_unsupported_features(const field_reader& fields) {
  if (fields.find("quantization_config") != nullptr)
    fields.refuse(invalid("quantised checkpoints ({}) are not supported; use bf16, f16 or f32 weights",
                          in_quotes(fields.nested("quantization_config").text("quant_method", "unnamed method"))));
  if (const auto activation = fields.text("hidden_act", "silu"); activation != "silu" && activation != "swish")
    fields.refuse(invalid("the activation {} is not supported; only silu is", in_quotes(activation)));
  if (fields.flag("rope_interleaved"))
    fields.refuse(invalid("rope_interleaved is not supported"));
}

std::vector<int> read_windows(const field_reader& fields, family id, int layers) {
  std::vector<int> windows(layers, 0);
  if (id == family::llama || (id != family::mistral && !fields.flag("use_sliding_window")))
    return windows;
  // Here alone null differs from absent: it switches the window off.
  const int window = fields.integer("sliding_window", 1, std::numeric_limits<int>::max(),
                                    fields.mentions("sliding_window") ? 0 : 4096);
  const int first_sliding = id == family::mistral ? 0 : fields.integer("max_window_layers", 0, max_layers, 28);
  const auto* types = fields.find("layer_types");
  if (types != nullptr && (!types->is_array() || types->size() != windows.size())) {
    fields.refuse(invalid("layer_types must list one type for each layer"));
    return windows;
  }
  for (int layer = 0; layer < layers; ++layer) {
    const bool slides = types != nullptr ? (*types)[layer] == "sliding_attention" : layer >= first_sliding;
    if (types != nullptr && !slides && (*types)[layer] != "full_attention")
      fields.refuse(invalid("the layer type {} is not supported", in_quotes((*types)[layer])));
    windows[layer] = slides ? window : 0;
  }
  return windows;
}

/// Scaling divides each frequency by `factor`, wholly (a share of 1), in part, or not at all (0).
void slow_down(float& frequency, double factor, double share) {
  share = std::clamp(share, 0.0, 1.0);
  frequency = static_cast<float>(frequency * (share / factor + 1 - share));
}

/// Llama 3.1 slows the pairs that turn few times within the trained context.
void scale_as_llama3(const field_reader& scaling, int trained_length, rope_config& rope) {
  const double factor = scaling.positive("factor");
  const double few_turns = scaling.positive("low_freq_factor");
  const double many_turns = scaling.positive("high_freq_factor");
  if (many_turns < few_turns)
    scaling.refuse(invalid("high_freq_factor must not be below low_freq_factor"));
  for (auto& frequency : rope.frequencies) {
    const double turns = trained_length * static_cast<double>(frequency) / (2 * std::numbers::pi);
    slow_down(frequency, factor, turns >= many_turns ? 0 : (many_turns - turns) / (many_turns - few_turns));
  }
}

/// YaRN (Peng et al., 2023) does the same along a ramp over the pairs' indices, and sharpens attention.
void scale_as_yarn(const field_reader& scaling, int trained_length, double factor, double theta, rope_config& rope) {
  const auto pairs = static_cast<double>(rope.frequencies.size());
  const auto pair_that_turns = [&](double turns) {
    return pairs * std::log(trained_length / (turns * 2 * std::numbers::pi)) / std::log(theta);
  };
  double first = pair_that_turns(scaling.positive("beta_fast", 32));
  double last = pair_that_turns(scaling.positive("beta_slow", 1));
  if (scaling.flag("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, 2 * pairs - 1);
  const double ramp = last == first ? 0.001 : last - first;
  for (std::size_t pair = 0; pair < rope.frequencies.size(); ++pair)
    slow_down(rope.frequencies[pair], factor, (static_cast<double>(pair) - first) / ramp);

  const auto gain = [&](double weight) { return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1; };
  const auto is_set = [&](const char* key) { return scaling.find(key) != nullptr && *scaling.find(key) != 0; };
  const double amplitude = is_set("mscale") && is_set("mscale_all_dim")
                               ? gain(scaling.positive("mscale")) / gain(scaling.positive("mscale_all_dim"))
                               : gain(1);
  rope.amplitude = static_cast<float>(scaling.positive("attention_factor", amplitude));
}

field_reader rope_scaling_of(const field_reader& fields) {
  return fields.nested(fields.nested("rope_scaling").empty() ? "rope_parameters" : "rope_scaling");
}

void read_rope(const field_reader& fields, model_config& config) {
  const auto parameters = fields.nested("rope_parameters");
  const auto scaling = rope_scaling_of(fields);
  if (scaling.mentions("full_attention") || scaling.mentions("sliding_attention"))
    fields.refuse(invalid("RoPE parameters for each layer type are not supported"));
  if (scaling.positive("partial_rotary_factor", fields.positive("partial_rotary_factor", 1)) != 1)
    fields.refuse(invalid("partial_rotary_factor is not supported"));

  const double theta =
      scaling.positive("rope_theta", parameters.positive("rope_theta", fields.positive("rope_theta", 10000)));
  if (theta <= 1)
    fields.refuse(invalid("rope_theta must be above 1"));
  config.rope.frequencies = rope_frequencies(theta, config.head_size);

  const char* trained_key = "original_max_position_embeddings";
  const int trained_length = fields.integer(trained_key, 1, max_positions,
                                            scaling.integer(trained_key, 1, max_positions, config.context_length));
  const auto type = scaling.text("rope_type", scaling.text("type", "default"));
  if (type == "linear") {
    for (auto& frequency : config.rope.frequencies)
      slow_down(frequency, scaling.positive("factor"), 1);
  } else if (type == "llama3") {
    scale_as_llama3(scaling, trained_length, config.rope);
  } else if (type == "yarn") {
    const double factor = scaling.positive("factor", static_cast<double>(config.context_length) / trained_length);
    scale_as_yarn(scaling, trained_length, factor, theta, config.rope);
    // Qwen's users switch YaRN on to lengthen the context, and leave max_position_embeddings as it is.
    config.context_length =
        static_cast<int>(std::clamp<double>(trained_length * factor, config.context_length, max_positions));
  } else if (type != "default") {
    fields.refuse(invalid("the RoPE scaling type {} is not supported; linear, llama3 and yarn are", in_quotes(type)));
  }
}

/// Pairs go to time, height and width by turns, and time has what is left once the other two have their shares.
void read_rope_axes(const field_reader& fields, rope_config& rope) {
  const auto shares = rope_scaling_of(fields).integers("mrope_section", 0, max_head_size, {24, 20, 20});
  if (shares.size() != 3)
    return fields.refuse(invalid("mrope_section must list three numbers"));
  for (int pair = 0; pair < std::ssize(rope.frequencies); ++pair)
    rope.axes.push_back(pair / 3 < shares[pair % 3] ? pair % 3 : 0);
}

void read_eos_tokens(const field_reader& fields, model_config& config) {
  const auto* field = fields.find("eos_token_id");
  if (field == nullptr)
    return;
  for (const auto& id : field->is_array() ? *field : json::array({*field})) {
    if (!id.is_number_integer())
      fields.refuse(invalid("eos_token_id must be a token id or a list of them"));
    else if (id >= 0 && id.get<double>() < config.vocab_size)  // Any other can never be sampled.
      config.eos_tokens.push_back(id.get<token_id>());
  }
}

void read_decoder(const field_reader& fields, model_config& config) {
  const auto& names = read_family(fields);
  refuse_unsupported_features(fields);
  config.context_length = fields.integer("max_position_embeddings", 1, max_positions, names.default_context_length);
  config.vocab_size = fields.integer("vocab_size", 1, max_width);
  config.layers = fields.integer("num_hidden_layers", 1, max_layers);
  config.hidden_size = fields.integer("hidden_size", 1, max_width);
  config.intermediate_size = fields.integer("intermediate_size", 1, max_width);
  config.heads = fields.integer("num_attention_heads", 1, max_heads);
  config.kv_heads = fields.integer("num_key_value_heads", 1, max_heads, config.heads);
  config.head_size =
      fields.integer("head_dim", 2, max_head_size, names.id == family::qwen3 ? 128 : config.hidden_size / config.heads);
  config.norm_epsilon = static_cast<float>(fields.positive("rms_norm_eps", 1e-6));
  config.tied_embeddings = fields.flag("tie_word_embeddings");
  config.output_bias = (names.id == family::llama || names.id == family::qwen3) && fields.flag("attention_bias");
  config.qkv_bias = names.id == family::qwen2 || config.output_bias;
  config.mlp_bias = names.id == family::llama && fields.flag("mlp_bias");
  config.qk_norm = names.id == family::qwen3;
  config.windows = read_windows(fields, names.id, config.layers);
  if (config.heads % config.kv_heads != 0)
    fields.refuse(invalid("num_attention_heads must be a multiple of num_key_value_heads"));
  if (config.head_size % 2 != 0 || config.head_size < 2 || config.head_size > max_head_size)
    fields.refuse(invalid("the head size must be even and from 2 to {}, not {}", max_head_size, config.head_size));
  else
    read_rope(fields, config);
  read_eos_tokens(fields, config);
}

/// A nested configuration is saved without the fields that have their default.
json text_config_of(const field_reader& fields, vision_family id) {
  const auto saved = fields.nested("text_config");
  json text = json::object();
  if (id == vision_family::qwen3_vl) {
    text = json::parse(R"({"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016,
      "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 32,
      "max_position_embeddings": 128000, "rope_theta": 500000})");
  } else if (saved.text("model_type", "llama") == "llama") {
    text = json::parse(R"({"model_type": "llama", "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
      "num_hidden_layers": 32, "num_attention_heads": 32})");
  }
  text.update(saved.object());
  text.erase("architectures");
  if (id == vision_family::qwen3_vl)
    text.update({{"model_type", "qwen3"}, {"use_sliding_window", false}});
  return text;
}

void read_architecture(const field_reader& fields, model_config& config) {
  const auto* names = find_family(fields, vision_families);
  if (names == nullptr)
    return read_decoder(fields, config);
  refuse_unsupported_features(fields);
  const json text = text_config_of(fields, names->id);
  read_decoder(fields.of(text), config);
  config.tied_embeddings = fields.flag("tie_word_embeddings", config.tied_embeddings);
  read_eos_tokens(fields, config);
  if (names->id == vision_family::qwen3_vl)
    read_rope_axes(fields.of(text), config.rope);
  config.vision = read_vision_config(fields, names->id, config);
}

absl::Status read_file(const fs::path& path, void (*read)(const field_reader&, model_config&), model_config& config) {
  DYNAMO_ASSIGN_OR_RETURN(const auto document, read_json_object(path));
  absl::Status status;
  read(field_reader{document, status}, config);
  return status.ok() ? status : invalid("{}: {}", path.string(), message_of(status));
}

}  // namespace

std::vector<float> rope_frequencies(double theta, int elements) {
  // Rounded to float at each step, as in training: the last bit of a frequency is multiplied by the position.
  std::vector<float> frequencies;
  for (int element = 0; element < elements; element += 2) {
    const float exponent = static_cast<float>(element) / static_cast<float>(elements);
    frequencies.push_back(1 / static_cast<float>(std::pow(theta, exponent)));
  }
  return frequencies;
}

absl::StatusOr<model_config> load_model_config(const fs::path& folder) {
  std::error_code ignored;
  if (fs::exists(folder / "adapter_config.json", ignored))
    return invalid("{} holds a LoRA adapter, which is not supported; merge it into its base model", folder.string());
  model_config config;
  DYNAMO_RETURN_IF_ERROR(read_file(folder / "config.json", read_architecture, config));
  if (auto status = read_file(folder / "generation_config.json", read_eos_tokens, config);
      !status.ok() && !absl::IsNotFound(status))
    return status;
  std::ranges::sort(config.eos_tokens);
  config.eos_tokens.erase(std::ranges::unique(config.eos_tokens).begin(), config.eos_tokens.end());
  return config;
}

bool is_within_limits(const model_config& config) {
  const auto fits = [](int size, int most) { return size >= 1 && size <= most; };
  return fits(config.context_length, max_positions) && fits(config.vocab_size, max_width) &&
         fits(config.layers, max_layers) && fits(config.hidden_size, max_width) &&
         fits(config.intermediate_size, max_width) && fits(config.heads, max_heads) &&
         fits(config.kv_heads, max_heads) && fits(config.head_size, max_head_size) &&
         config.heads % config.kv_heads == 0 && 2 * std::ssize(config.rope.frequencies) == config.head_size &&
         std::ssize(config.windows) == config.layers && std::ranges::min(config.windows) >= 0 &&
         (config.rope.axes.empty() || config.rope.axes.size() == config.rope.frequencies.size()) &&
         (!config.vision || check_vision_config(*config.vision, config.layers).ok());
}

}  // namespace dynamo
