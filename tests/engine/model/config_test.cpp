#include "engine/model/config.hpp"

#include "tiny_model.hpp"

namespace dynamo::test {
namespace {

absl::StatusOr<model_config> load_with(const std::string& patch, const std::string& generation_config = "") {
  tiny_model model{.config = R"({"architectures": ["LlamaForCausalLM"], "vocab_size": 100, "hidden_size": 64,
    "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4, "max_position_embeddings": 512})"};
  model.configure(patch);
  const scratch_folder folder;
  folder.write("config.json", "\xEF\xBB\xBF" + model.config + "\r\n");
  if (!generation_config.empty())
    folder.write("generation_config.json", generation_config);
  return load_model_config(folder.path());
}

}  // namespace

TEST_CASE("the EOS set joins both files, as numbers or lists") {
  using ids = std::vector<token_id>;
  CHECK((must(load_with(R"({"eos_token_id": 7})", R"({"eos_token_id": [9, 3, 8]})")).eos_tokens == ids{3, 7, 8, 9}));
  CHECK((must(load_with(R"({"eos_token_id": [7, 1]})", R"({"eos_token_id": 7})")).eos_tokens == ids{1, 7}));
  CHECK((must(load_with(R"({"eos_token_id": [7, -1, 100]})", R"({"eos_token_id": null})")).eos_tokens == ids{7}));
  CHECK(must(load_with("{}")).eos_tokens.empty());
  CHECK(fails_with(load_with("{}", R"({"eos_token_id": "</s>"})").status(), "generation_config.json: eos_token_id"));
  CHECK(fails_with(load_with("{}", "{").status(), "generation_config.json"));
}

TEST_CASE("RoPE settings mean the same in both layouts") {
  const auto top = must(load_with(R"({"rope_theta": 256, "rope_scaling": {"type": "linear", "factor": 4}})"));
  const auto nested =
      must(load_with(R"({"rope_parameters": {"rope_theta": 256, "rope_type": "linear", "factor": 4}})"));
  CHECK((top.rope.frequencies == nested.rope.frequencies));
  CHECK(top.rope.frequencies.size() == 8);
  CHECK(top.rope.frequencies[1] == 0.125F);
  CHECK(must(load_with(R"({"rope_scaling": {"type": "yarn", "factor": 4}})")).context_length == 2048);
}

TEST_CASE("each family's sliding window is read its own way") {
  const auto windows = [](const std::string& family, const std::string& keys) {
    return must(load_with(R"({"architectures": null, "model_type": ")" + family + '"' + keys + "}")).windows;
  };
  CHECK((windows("llama", R"(, "sliding_window": 9)") == std::vector{0, 0, 0}));
  CHECK((windows("mistral", R"(, "sliding_window": 9)") == std::vector{9, 9, 9}));
  CHECK((windows("mistral", "") == std::vector{4096, 4096, 4096}));
  CHECK((windows("qwen2", R"(, "sliding_window": 9, "max_window_layers": 1)") == std::vector{0, 0, 0}));
  CHECK((windows("qwen3", R"(, "sliding_window": 9, "use_sliding_window": true,
    "layer_types": ["full_attention", "sliding_attention", "full_attention"])") == std::vector{0, 9, 0}));

  const scratch_folder folder;
  folder.write("config.json", R"({"model_type": "mistral", "sliding_window": null, "vocab_size": 9, "hidden_size": 8,
    "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2})");
  CHECK((must(load_model_config(folder.path())).windows == std::vector{0}));
}

TEST_CASE("what cannot be computed is refused by name") {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"architectures": ["GPT2LMHeadModel"], "hidden_size": null})", "architecture \"GPT2LMHeadModel\""},
      {R"({"architectures": ["LlamaForSequenceClassification"], "model_type": "llama"})", "SequenceClassification"},
      {R"({"architectures": ["a\nb"]})", R"("a\nb")"},
      {R"({"quantization_config": {"quant_method": "awq"}})", "quantised checkpoints (\"awq\")"},
      {R"({"quantization_config": {"quant_method": "fp8"}})", "weight_block_size of [128, 128]"},
      {R"({"architectures": ["MixtralForCausalLM"], "num_experts_per_tok": 9})", "9 cannot be chosen"},
      {R"({"architectures": ["DeepseekV3ForCausalLM"], "n_group": 7})", "7 equal groups of 256"},
      {R"({"architectures": ["DeepseekV3ForCausalLM"], "scoring_func": "softmax"})", "scoring_func sigmoid"},
      {R"({"rope_scaling": {"rope_type": "longrope"}})", "scaling type \"longrope\""},
      {R"({"rope_parameters": {"rope_type": "dynamic", "factor": 2}})", "scaling type \"dynamic\""},
      {R"({"rope_scaling": {"rope_type": "llama3", "factor": 8}})", "low_freq_factor"},
      {R"({"rope_scaling": 3})", "rope_scaling must be an object"},
      {R"({"rope_theta": 0})", "rope_theta"},
      {R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
      {R"({"hidden_act": "gelu"})", "activation \"gelu\""},
      {R"({"num_key_value_heads": 3})", "multiple of num_key_value_heads"},
      {R"({"num_attention_heads": 0})", "num_attention_heads"},
      {R"({"head_dim": 7})", "must be even"},
      {R"({"hidden_size": 2})", "head size"},
      {R"({"vocab_size": 18446744073709551615})", "vocab_size"},
      {R"({"vocab_size": "100"})", "vocab_size"},
      {R"({"num_hidden_layers": null})", "num_hidden_layers"},
      {R"({"tie_word_embeddings": 1})", "true or false"}};
  for (const auto& [patch, cause] : cases)
    CHECK(fails_with(load_with(patch).status(), cause));

  const scratch_folder folder;
  CHECK(fails_with(load_model_config(folder.path()).status(), "config.json"));
  folder.write("adapter_config.json", "{}");
  CHECK(fails_with(load_model_config(folder.path()).status(), "LoRA adapter"));
}

TEST_CASE("published configurations are read or refused") {
  const auto configs = shared_path("data/model-configs");
  if (!configs)
    return;
  const auto load = [&](const std::string& name) {
    const scratch_folder folder;
    std::filesystem::copy_file(*configs / (name + "_config.json"), folder.path() / "config.json");
    return load_model_config(folder.path());
  };
  const auto qwen = must(load("Qwen--Qwen3-0.6B"));
  CHECK((qwen.head_size == 128 && qwen.qk_norm && qwen.tied_embeddings && !qwen.qkv_bias));
  CHECK(must(load("meta-llama--Meta-Llama-3.1-70B")).context_length == 131072);
  const auto moe = must(load("Qwen--Qwen3-30B-A3B")).mixture.value();
  CHECK((moe.choice.experts == 128 && moe.choice.active == 8 && moe.choice.normalized && moe.size == 768));
  const auto deepseek = must(load("deepseek-ai--DeepSeek-V3"));
  CHECK((deepseek.head_size == 192 && deepseek.context_length == 163840 && deepseek.rope.amplitude == 1));
  CHECK(deepseek.latent.value().score_scale == doctest::Approx(0.135234));
  CHECK((!deepseek.has_experts(2) && deepseek.has_experts(3) && deepseek.mixture.value().choice.groups == 8));
}

}  // namespace dynamo::test
