#include "engine/model/config.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <string>
#include <string_view>

#include "engine/model/field_reader.hpp"
#include "kernels/matrix_packer.hpp"

namespace dynamo {
namespace {

namespace fs = std::filesystem;

constexpr int max_layers = 1 << 10;
constexpr int max_heads = 1 << 10;
constexpr int max_head_size = 1 << 10;
constexpr int max_width = 1 << 22;

enum class family : std::uint8_t { llama, mistral, qwen2, qwen3, qwen3_moe, mixtral, deepseek_v3 };

struct family_names {
  family id;
  const char* model_type;
  const char* architecture;
  int default_context_length;
};

constexpr std::array families{family_names{family::llama, "llama", "LlamaForCausalLM", 2048},
                              family_names{family::mistral, "mistral", "MistralForCausalLM", 131072},
                              family_names{family::qwen2, "qwen2", "Qwen2ForCausalLM", 32768},
                              family_names{family::qwen3, "qwen3", "Qwen3ForCausalLM", 32768},
                              family_names{family::qwen3_moe, "qwen3_moe", "Qwen3MoeForCausalLM", 32768},
                              family_names{family::mixtral, "mixtral", "MixtralForCausalLM", 131072},
                              family_names{family::deepseek_v3, "deepseek_v3", "DeepseekV3ForCausalLM", 4096}};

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
      invalid("the architecture {} is not supported; Llama, Mistral, Mixtral, Qwen2, Qwen3, Qwen3-MoE and "
              "DeepSeek-V3 causal models are, and so are SmolVLM, Idefics3 and dense Qwen3-VL",
              in_quotes(architecture_of(fields))));
  return families.front();
}

void refuse_unsupported_features(const field_reader& fields) {
  if (fields.find("quantization_config") != nullptr) {
    const auto quantization = fields.nested("quantization_config");
    if (const auto method = quantization.text("quant_method", "unnamed method"); method != "fp8")
      fields.refuse(
          invalid("quantised checkpoints ({}) are not supported; use bf16, f16, f32 or block-scaled fp8 weights",
                  in_quotes(method)));
    else if (quantization.integers("weight_block_size", 1, max_width, {}) != std::vector{scale_block, scale_block})
      fields.refuse(invalid("fp8 weights are supported only with a weight_block_size of [{0}, {0}]", scale_block));
  }
  if (const auto activation = fields.text("hidden_act", "silu"); activation != "silu" && activation != "swish")
    fields.refuse(invalid("the activation {} is not supported; only silu is", in_quotes(activation)));
  if (fields.flag("rope_interleaved"))
    fields.refuse(invalid("rope_interleaved is not supported"));
}

std::vector<int> read_windows(const field_reader& fields, family id, int layers) {
  std::vector<int> windows(layers, 0);
  const bool is_mistral = id == family::mistral || id == family::mixtral;
  if (id == family::llama || id == family::deepseek_v3 || (!is_mistral && !fields.flag("use_sliding_window")))
    return windows;
  // Here alone null differs from absent: it switches the window off.
  const int window = fields.integer("sliding_window", 1, std::numeric_limits<int>::max(),
                                    fields.mentions("sliding_window") || id == family::mixtral ? 0 : 4096);
  const int first_sliding =
      is_mistral || id == family::qwen3_moe ? 0 : fields.integer("max_window_layers", 0, max_layers, 28);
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

void read_latent_attention(const field_reader& fields, model_config& config) {
  if (fields.flag("attention_bias"))
    fields.refuse(invalid("attention_bias is not supported with latent attention"));
  // Null, unlike absence, says that queries are not compressed.
  latent_config latent{
      .query_rank = fields.integer("q_lora_rank", 1, max_width, fields.mentions("q_lora_rank") ? 0 : 1536),
      .kv_rank = fields.integer("kv_lora_rank", 1, max_head_size / 2, 512),
      .rope_size = fields.integer("qk_rope_head_dim", 2, max_head_size / 2, 64),
      .value_size = fields.integer("v_head_dim", 1, max_head_size, 128),
      .interleaved = fields.flag("rope_interleave", true)};
  config.kv_heads = 1;
  config.head_size = fields.integer("qk_nope_head_dim", 1, max_head_size / 2, 128) + latent.rope_size;
  latent.score_scale = static_cast<float>(read_score_gain(fields) / std::sqrt(config.head_size));
  config.latent = latent;
  config.unused_layers = fields.integer("num_nextn_predict_layers", 0, max_layers, 1);
}

bool can_choose(const expert_choice& rule) {
  return rule.experts >= 1 && rule.experts <= max_experts && rule.groups >= 1 && rule.experts % rule.groups == 0 &&
         rule.active_groups >= 1 && rule.active_groups <= rule.groups && rule.active >= 1 &&
         rule.active <= std::min(max_active_experts, rule.experts / rule.groups * rule.active_groups);
}

void read_deepseek_mixture(const field_reader& fields, mixture_config& mixture) {
  if (fields.text("scoring_func", "sigmoid") != "sigmoid" || fields.text("topk_method", "noaux_tc") != "noaux_tc" ||
      fields.integer("moe_layer_freq", 1, max_layers, 1) != 1)
    fields.refuse(invalid("only scoring_func sigmoid, topk_method noaux_tc and moe_layer_freq 1 are supported"));
  mixture.choice = {.experts = fields.integer("n_routed_experts", 1, max_experts, 256),
                    .active = fields.integer("num_experts_per_tok", 1, max_active_experts, 8),
                    .groups = fields.integer("n_group", 1, max_experts, 8),
                    .active_groups = fields.integer("topk_group", 1, max_experts, 4),
                    .sigmoid = true,
                    .normalized = fields.flag("norm_topk_prob", true),
                    .scale = static_cast<float>(fields.positive("routed_scaling_factor", 2.5))};
  mixture.size = fields.integer("moe_intermediate_size", 1, max_width, 2048);
  mixture.shared_size = mixture.size * fields.integer("n_shared_experts", 0, max_width / mixture.size, 1);
  const int dense = fields.integer("first_k_dense_replace", 0, max_layers, 3);
  for (int layer = 0; layer < std::ssize(mixture.layers); ++layer)
    mixture.layers[layer] = layer >= dense;
}

void read_qwen_mixture(const field_reader& fields, mixture_config& mixture) {
  mixture.choice = {.experts = fields.integer("num_experts", 1, max_experts,
                                              fields.integer("num_local_experts", 1, max_experts, 128)),
                    .active = fields.integer("num_experts_per_tok", 1, max_active_experts, 8),
                    .normalized = fields.flag("norm_topk_prob")};
  mixture.size = fields.integer("moe_intermediate_size", 1, max_width, 768);
  const int step = fields.integer("decoder_sparse_step", 1, max_layers, 1);
  const auto dense = fields.integers("mlp_only_layers", 0, max_layers, {});
  for (int layer = 0; layer < std::ssize(mixture.layers); ++layer)
    mixture.layers[layer] = (layer + 1) % step == 0 && std::ranges::count(dense, layer) == 0;
}

void read_mixture(const field_reader& fields, family id, model_config& config) {
  mixture_config mixture{.size = config.intermediate_size,
                         .layers = std::vector(config.layers, true),
                         .has_mixtral_names = id == family::mixtral};
  if (id == family::deepseek_v3)
    read_deepseek_mixture(fields, mixture);
  else if (id == family::qwen3_moe)
    read_qwen_mixture(fields, mixture);
  else if (id == family::mixtral)
    mixture.choice = {.experts = fields.integer("num_local_experts", 1, max_experts, 8),
                      .active = fields.integer("num_experts_per_tok", 1, max_active_experts, 2),
                      .normalized = true};
  else
    return;
  if (const auto& rule = mixture.choice; !can_choose(rule))
    fields.refuse(invalid("num_experts_per_tok {} cannot be chosen from {} of {} equal groups of {} experts",
                          rule.active, rule.active_groups, rule.groups, rule.experts));
  if (std::ranges::count(mixture.layers, true) > 0)
    config.mixture = std::move(mixture);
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
  if (names.id == family::deepseek_v3) {
    read_latent_attention(fields, config);
  } else {
    config.kv_heads = fields.integer("num_key_value_heads", 1, max_heads, config.heads);
    config.head_size = fields.integer("head_dim", 2, max_head_size,
                                      names.id == family::qwen3 ? 128 : config.hidden_size / config.heads);
  }
  const bool is_mixtral = names.id == family::mixtral;
  config.qk_norm = names.id == family::qwen3 || names.id == family::qwen3_moe;
  config.norm_epsilon = static_cast<float>(fields.positive("rms_norm_eps", is_mixtral ? 1e-5 : 1e-6));
  config.tied_embeddings = fields.flag("tie_word_embeddings");
  config.output_bias = (names.id == family::llama || config.qk_norm) && fields.flag("attention_bias");
  config.qkv_bias = names.id == family::qwen2 || config.output_bias;
  config.mlp_bias = names.id == family::llama && fields.flag("mlp_bias");
  read_mixture(fields, names.id, config);
  config.windows = read_windows(fields, names.id, config.layers);
  if (config.heads % config.kv_heads != 0)
    fields.refuse(invalid("num_attention_heads must be a multiple of num_key_value_heads"));
  if (config.rope_size() % 2 != 0 || config.head_size < 2 || config.head_size > max_head_size)
    fields.refuse(invalid("the head size must be even and from 2 to {}, not {}", max_head_size, config.rope_size()));
  else
    config.rope = read_rope(fields, config.rope_size(), is_mixtral ? 1e6 : 1e4, config.context_length);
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
  const auto& latent = config.latent;
  const auto& mixture = config.mixture;
  const bool latent_fits =
      !latent ||
      (config.kv_heads == 1 && fits(latent->query_rank + 1, max_width) && fits(latent->kv_rank, max_head_size) &&
       fits(latent->rope_size, config.head_size - 1) && fits(latent->value_size, max_head_size));
  const bool mixture_fits =
      !mixture || (can_choose(mixture->choice) && fits(mixture->size, max_width) &&
                   fits(mixture->shared_size + 1, max_width + 1) && std::ssize(mixture->layers) == config.layers);
  return latent_fits && mixture_fits && fits(config.context_length, max_positions) &&
         fits(config.vocab_size, max_width) && fits(config.layers, max_layers) && fits(config.hidden_size, max_width) &&
         fits(config.intermediate_size, max_width) && fits(config.heads, max_heads) &&
         fits(config.kv_heads, max_heads) && fits(config.head_size, max_head_size) &&
         config.heads % config.kv_heads == 0 && 2 * std::ssize(config.rope.frequencies) == config.rope_size() &&
         std::ssize(config.windows) == config.layers && std::ranges::min(config.windows) >= 0 &&
         (config.rope.axes.empty() || config.rope.axes.size() == config.rope.frequencies.size()) &&
         (!config.vision || check_vision_config(*config.vision, config.layers).ok());
}

}  // namespace dynamo
