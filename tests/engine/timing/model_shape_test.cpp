#include "engine/timing/model_shape.hpp"

#include <nlohmann/json.hpp>

#include "base/json.hpp"
#include "engine/timing/worker_timing.hpp"
#include "support/environment.hpp"

namespace dynamo::test {
namespace {

/// Mixtral 8x7B without its experts, with some fields added or replaced.
json mistral_with(const char* fields) {
  auto config = json::parse(R"({"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336,
    "vocab_size": 32000, "max_position_embeddings": 32768, "num_attention_heads": 32, "num_key_value_heads": 8})");
  config.update(json::parse(fields));
  return config;
}

absl::StatusOr<model_shape> shape_of(const json& config) {
  const scratch_folder folder;
  folder.write("config.json", config.dump());
  return load_model_shape(folder.path());
}

double billions_in(const char* name) {
  return must(find_model_shape(name)).parameters() / 1e9;
}

}  // namespace

TEST_CASE("a folder that the native engine can run is timed with its experts") {
  const auto step_seconds = [](const char* fields) {
    const scratch_folder folder;
    folder.write("config.json", mistral_with(fields).dump());
    pb::WorkerSettings settings;
    settings.set_kv_dtype("f16");
    return must(timing_of(settings, folder.path())).step_seconds({1, 1});
  };
  CHECK(step_seconds(R"({"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2})") >
        1.5 * step_seconds(R"({"model_type": "mistral"})"));
}

TEST_CASE("the built-in shapes are those of the published configs") {
  const auto folder = shared_path("data/model-configs");
  if (!folder)
    return;
  const auto names = {"meta-llama/Meta-Llama-3.1-8B", "meta-llama/Meta-Llama-3.1-70B", "Qwen/Qwen3-32B",
                      "Qwen/Qwen3-30B-A3B",           "deepseek-ai/DeepSeek-V3",       "deepseek-ai/DeepSeek-R1",
                      "openai/gpt-oss-120b"};
  CHECK(names.size() == known_model_names().size());
  for (const std::string name : names) {
    CAPTURE(name);
    const auto known = must(find_model_shape(name));
    auto read = must(load_model_shape(*folder / (std::string{name}.replace(name.find('/'), 1, "--") + "_config.json")));
    read.name = known.name;
    CHECK(read == known);
  }
}

TEST_CASE("a shape has the parameters and the KV that its makers state") {
  CHECK(billions_in("llama-3.1-8b") == doctest::Approx(8.03).epsilon(0.003));
  CHECK(billions_in("llama-3.1-70b") == doctest::Approx(70.6).epsilon(0.003));
  CHECK(billions_in("qwen3-32b") == doctest::Approx(32.8).epsilon(0.003));
  CHECK(billions_in("qwen3-30b-a3b") == doctest::Approx(30.5).epsilon(0.003));
  CHECK(billions_in("deepseek-v3") == doctest::Approx(671).epsilon(0.003));
  CHECK(billions_in("gpt-oss-120b") == doctest::Approx(116.8).epsilon(0.003));
  const auto mixtral = must(shape_of(mistral_with(R"({"num_local_experts": 8, "num_experts_per_tok": 2})")));
  CHECK(mixtral.parameters() / 1e9 == doctest::Approx(46.7).epsilon(0.003));

  CHECK(must(find_model_shape("llama-3.1-8b")).kv_token_bytes(number_format::bf16) == 131072);
  CHECK(must(find_model_shape("deepseek-r1")).kv_token_bytes(number_format::fp8) == 61 * 576);
}

TEST_CASE("a built-in shape is found by any of its names, and by no other") {
  const auto llama = must(find_model_shape("Llama-3.1-8B"));
  for (const auto* name : {"meta-llama/Llama-3.1-8B-Instruct", "META-LLAMA/Meta-Llama-3.1-8B", "llama3.1-8b"})
    CHECK(known_model(name) == llama);
  CHECK(must(find_model_shape("nvidia/Llama-3.1-8B-Instruct-FP8")).weight_format == number_format::fp8);
  for (const auto* name : {"", "Llama-3.1", "DeepSeek-R1-Distill-Llama-8B", "/absent/Qwen3-32B", "./Qwen3-32B"})
    CHECK(fails_with(find_model_shape(name).status(), "nor one of Llama-3.1-8B, "));
}

TEST_CASE("a shape is read from each family's spelling") {
  const auto nested = must(shape_of(
      {{"text_config", mistral_with("{}")}, {"hidden_size", 7}, {"quantization_config", {{"quant_method", "fp8"}}}}));
  CHECK(nested.hidden_size == 4096);
  CHECK(nested.weight_format == number_format::fp8);

  const auto windowed = [](const char* fields) { return must(shape_of(mistral_with(fields))).windowed_layers; };
  CHECK(windowed(R"({"sliding_window": null})") == 0);
  CHECK(windowed(R"({"sliding_window": 4096})") == 32);
  CHECK(windowed(R"({"sliding_window": 4096, "use_sliding_window": false})") == 0);
  CHECK(windowed(R"({"sliding_window": 4096, "use_sliding_window": true, "max_window_layers": 28})") == 4);
  CHECK(windowed(R"({"sliding_window": 1024, "sliding_window_pattern": 4})") == 24);

  const auto sparse = must(shape_of(mistral_with(R"({"num_experts": 60, "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632, "decoder_sparse_step": 2,
    "mlp_only_layers": [0, 1]})")));
  CHECK(sparse.experts == model_shape::mixture{15, 60, 4, 1408, 5632});

  const auto format = [](const char* quantization) {
    auto config = mistral_with("{}");
    config["quantization_config"] = json::parse(quantization);
    return must(shape_of(config)).weight_format;
  };
  CHECK(format(R"({"quant_method": "awq", "bits": 4})") == number_format::fp4);
  CHECK(format(R"({"quant_method": "modelopt", "quant_algo": "NVFP4"})") == number_format::fp4);
  CHECK(format(R"({"load_in_4bit": false, "load_in_8bit": true})") == number_format::fp8);
  CHECK(format(R"({"config_groups": {"group_0": {"weights": {"num_bits": 8}}}})") == number_format::fp8);
}

TEST_CASE("a config that gives no shape is refused with the field at fault") {
  for (const auto& [fields, error] : {
           std::pair{R"({"hidden_size": null})", "config.json: hidden_size is missing"},
           {R"({"num_attention_heads": 0})", "num_attention_heads is missing or 0"},
           {R"({"num_hidden_layers": -3})", "num_hidden_layers must be a whole number"},
           {R"({"vocab_size": "many"})", "vocab_size must be a whole number"},
           {R"({"head_dim": 1e30})", "head_dim must be a whole number"},
           {R"({"num_key_value_heads": 5})", "must divide num_attention_heads"},
           {R"({"num_experts": 8})", "num_experts_per_tok is missing"},
           {R"({"num_experts": 8, "num_experts_per_tok": 9})", "from 1 to 8"},
           {R"({"kv_lora_rank": 512})", "qk_nope_head_dim is missing"},
           {R"({"layer_types": ["linear_attention"]})", "layer_types must give every layer"},
           {R"({"quantization_config": {"bits": 3}})", "no format of 4 or 8 bits"},
           {R"({"quantization_config": {"config_groups": 7}})", "no format of 4 or 8 bits"},
       })
    CHECK(fails_with(shape_of(mistral_with(fields)).status(), error));
  const scratch_folder empty;
  CHECK(fails_with(find_model_shape(empty.path()).status(), "config.json"));
}

}  // namespace dynamo::test
