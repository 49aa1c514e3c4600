#include "engine/model/weight_list.hpp"

#include <string_view>
#include <utility>

#include "engine/model/vision_weights.hpp"

namespace dynamo {
namespace {

/// What the names of the decoder's tensors start with.
std::string text_prefix(const model_config& config) {
  if (!config.vision)
    return "model.";
  return config.vision->family == vision_family::idefics3 ? "model.text_model." : "model.language_model.";
}

class layer_lister {
public:
  layer_lister(const model_config& config, const model_shard& shard, int index, std::vector<weight_entry>& all)
      : config_{config}, shard_{shard}, index_{index}, hidden_{config.hidden_size}, all_{all} {}

  void list() {
    add("attention_norm", {whole("input_layernorm", hidden_)});
    if (config_.latent)
      list_latent_attention(*config_.latent);
    else
      list_attention();
    add("mlp_norm", {whole("post_attention_layernorm", hidden_)});
    if (config_.mixture && config_.has_experts(index_))
      list_mixture(*config_.mixture);
    else
      list_mlp("mlp.", config_.intermediate_size);
  }

private:
  weight_part whole(std::string_view module, int rows, int columns = 0) const {
    return {fmt::format("{}layers.{}.{}.weight", text_prefix(config_), index_, module), rows, columns};
  }

  weight_part some_rows(std::string_view module, int rows, int columns, index_range kept) const {
    auto part = whole(module, rows, columns);
    part.kept_rows = kept;
    return part;
  }

  weight_part some_columns(std::string_view module, int columns, index_range kept) const {
    auto part = whole(module, hidden_, columns);
    part.kept_columns = kept;
    return part;
  }

  weight_part some_heads(std::string_view module, int heads, int columns) const {
    return some_rows(module, heads * config_.head_size, columns, shard_.of(heads).times(config_.head_size));
  }

  weight_entry& add(std::string_view name, std::vector<weight_part> parts) {
    return all_.emplace_back(weight_entry{fmt::format("{}.{}", index_, name), std::move(parts)});
  }

  /// For the matrix before.
  void add_bias() {
    weight_entry bias{all_.back().name + ".bias"};
    for (const auto& part : all_.back().parts)
      bias.parts.push_back({part.tensor.substr(0, part.tensor.rfind('.')) + ".bias", part.rows, 0, part.kept_rows});
    all_.push_back(std::move(bias));
  }

  /// The members' results are summed, so only the first adds the bias.
  void add_summed(std::string_view name, weight_part part, bool has_bias) {
    add(name, {std::move(part)});
    if (has_bias && shard_.member() == 0)
      add_bias();
  }

  void add_output(int head_size) {
    add_summed("output",
               some_columns("self_attn.o_proj", config_.heads * head_size, shard_.of(config_.heads).times(head_size)),
               config_.output_bias);
  }

  void list_attention() {
    add("qkv", {some_heads("self_attn.q_proj", config_.heads, hidden_),
                some_heads("self_attn.k_proj", config_.kv_heads, hidden_),
                some_heads("self_attn.v_proj", config_.kv_heads, hidden_)});
    if (config_.qkv_bias)
      add_bias();
    if (config_.qk_norm) {
      add("query_norm", {whole("self_attn.q_norm", config_.head_size)});
      add("key_norm", {whole("self_attn.k_norm", config_.head_size)});
    }
    add_output(config_.head_size);
  }

  void list_latent_attention(const latent_config& latent) {
    if (latent.query_rank > 0) {
      add("query_down", {whole("self_attn.q_a_proj", latent.query_rank, hidden_)});
      add("query_norm", {whole("self_attn.q_a_layernorm", latent.query_rank)});
      add("qkv", {some_heads("self_attn.q_b_proj", config_.heads, latent.query_rank)});
    } else {
      add("qkv", {some_heads("self_attn.q_proj", config_.heads, hidden_)});
    }
    add("kv_down", {whole("self_attn.kv_a_proj_with_mqa", latent.kv_rank + latent.rope_size, hidden_)});
    add("key_norm", {whole("self_attn.kv_a_layernorm", latent.kv_rank)});

    // The latent vector is never expanded. The keys' half of that matrix applies to the queries, and the values' half
    // to what attention gives.
    const int key_size = config_.head_size - latent.rope_size;
    const int both = key_size + latent.value_size;
    const auto heads = shard_.of(config_.heads);
    const auto add_half = [&](std::string_view name, index_range rows) -> weight_entry& {
      auto& entry = add(name, {});
      entry.stack = heads.count;
      for (int head = heads.first; head < heads.end(); ++head)
        entry.parts.push_back(some_rows("self_attn.kv_b_proj", config_.heads * both, latent.kv_rank,
                                        {head * both + rows.first, rows.count}));
      return entry;
    };
    add_half("key_up", {0, key_size}).transposed = true;
    add_half("value_up", {key_size, latent.value_size});
    add_output(latent.value_size);
  }

  void list_mlp(const std::string& module, int size) {
    const auto kept = shard_.of(size);
    add("gate_up",
        {some_rows(module + "gate_proj", size, hidden_, kept), some_rows(module + "up_proj", size, hidden_, kept)})
        .gated = true;
    if (config_.mlp_bias)
      add_bias();
    add_summed("down", some_columns(module + "down_proj", size, kept), config_.mlp_bias);
  }

  void list_mixture(const mixture_config& mixture) {
    const bool is_mixtral = mixture.has_mixtral_names;
    const std::string block = is_mixtral ? "block_sparse_moe." : "mlp.";
    add("router", {whole(block + "gate", mixture.choice.experts, hidden_)});
    if (mixture.choice.sigmoid) {
      add_bias();
      auto& name = all_.back().parts.front().tensor;
      name.insert(name.rfind('.') + 1, "e_score_correction_");
    }
    const auto experts = shard_.experts_of(mixture.choice.experts);
    const auto kept = shard_.slice_of(mixture.size);
    std::vector<weight_part> gate_up;
    std::vector<weight_part> down;
    for (int expert = experts.first; expert < experts.end(); ++expert) {
      const auto module = fmt::format("{}experts.{}.", block, expert);
      gate_up.push_back(some_rows(module + (is_mixtral ? "w1" : "gate_proj"), mixture.size, hidden_, kept));
      gate_up.push_back(some_rows(module + (is_mixtral ? "w3" : "up_proj"), mixture.size, hidden_, kept));
      down.push_back(some_columns(module + (is_mixtral ? "w2" : "down_proj"), mixture.size, kept));
    }
    add("experts.gate_up", std::move(gate_up)).stack = experts.count;
    all_.back().gated = true;
    add("experts.down", std::move(down)).stack = experts.count;
    if (mixture.shared_size > 0)
      list_mlp("mlp.shared_experts.", mixture.shared_size);
  }

  const model_config& config_;
  const model_shard& shard_;
  int index_;
  int hidden_;
  std::vector<weight_entry>& all_;
};

}  // namespace

matrix_spec weight_entry::spec() const {
  matrix_spec whole{
      .type = type, .columns = parts.front().kept_columns.count, .gated = gated, .finish = finish, .stack = stack};
  // The rest are small, or not the decoder's.
  whole.may_quantize = !name.starts_with("vision.") && !name.ends_with("router") && !name.ends_with("key_up") &&
                       !name.ends_with("value_up");
  for (const auto& each : std::span{parts}.first(parts_of_matrix()))
    whole.rows += each.kept_rows.count;
  if (transposed)
    std::swap(whole.rows, whole.columns);
  return whole;
}

bool weight_entry::can_stay_f8() const {
  for (std::size_t next = 1; const auto& part : parts) {
    const bool ends_matrix = next++ % parts_of_matrix() == 0;
    if (part.kept_rows.first % scale_block != 0 || part.kept_columns.first % scale_block != 0 ||
        (!ends_matrix && part.kept_rows.count % scale_block != 0))
      return false;
  }
  return !transposed && name != "embeddings" && !name.starts_with("vision.");
}

std::vector<weight_entry> list_weights(const model_config& config, const model_shard& shard) {
  const auto prefix = text_prefix(config);
  weight_part table{prefix + "embed_tokens.weight", config.vocab_size, config.hidden_size};
  std::vector<weight_entry> all{{"embeddings", {table}}};
  for (int index = 0; index < config.layers; ++index)
    layer_lister{config, shard, index, all}.list();
  all.push_back({"final_norm", {{prefix + "norm.weight", config.hidden_size}}});
  table.kept_rows = shard.of(config.vocab_size);
  if (!config.tied_embeddings)
    table.tensor = "lm_head.weight";
  if (!config.tied_embeddings || shard.tensor > 1)
    all.push_back({"head", {table}});
  if (config.vision && shard.rank == 0)
    list_vision_weights(*config.vision, config.hidden_size, all);
  return all;
}

}  // namespace dynamo
