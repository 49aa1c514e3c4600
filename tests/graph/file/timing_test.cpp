#include "engine/timing/measurements.hpp"
#include "engine/timing/worker_timing.hpp"
#include "sample.hpp"

namespace dynamo::test {
namespace {

constexpr auto small_config = R"({"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 2,
  "hidden_size": 64, "intermediate_size": 128, "vocab_size": 300, "max_position_embeddings": 512,
  "num_attention_heads": 4, "num_key_value_heads": 2})";
constexpr auto inline_profile = "profile: { version: 1, step: 1e-2, stream: .001, prompt_token: 0.0001, start: 7 }";
constexpr auto llama = "sim_model: llama-3.1-8b";

/// Two simulated workers with no model, which both have these keys.
std::string simulated(const std::string& keys) {
  return with_keys("prefill", keys, with_keys("decode", keys, with_engine("sim", edited("model: org/name\n", ""))));
}

worker_timing last_timing(const pb::GraphSpec& graph, const std::filesystem::path& model_folder = {}) {
  return must(timing_of(graph.nodes().rbegin()->worker(), model_folder));
}

worker_timing timing_with(const std::string& keys) {
  return last_timing(must(spec_of(simulated(keys))));
}

pb::GraphSpec shipped(const std::string& name) {
  return must(spec_of(graph_file::load_description(source_path("configs/" + name))));
}

}  // namespace

TEST_CASE("a simulated worker with no gpu and no profile goes by its rates") {
  const auto timing = timing_with("sim_step: 10ms");
  CHECK(timing.step_seconds({100, 1e6, 2000, 1e6}) == doctest::Approx(0.01 + 0.01 + 0.1));
  CHECK_FALSE(timing.is_of_a_device);
  CHECK(timing.kv_bytes == 512 << 20);
  CHECK(timing.kv_token_bytes == 1024);
  CHECK(timing.peer_rate == 0x1p34);
  CHECK(timing.disk_rate == 0x1p31);
  CHECK(timing.start_seconds == 0);
  CHECK(timing_with(llama).kv_token_bytes == 131072);
}

TEST_CASE("a gpu gives the times, the pool and the links, unless keys or a profile say otherwise") {
  const auto keys = std::string{llama} + ", gpu: H100_SXM, tensor_parallel: 2, pipeline_parallel: 2, kv_dtype: fp8";
  auto model = must(find_model_shape("llama-3.1-8b"));
  model.quantize(number_format::fp8);
  const auto expected =
      timing_of(must(roofline::make({model, must(find_hardware("h100")), {2, 2}, number_format::fp8})));
  const auto timing = timing_with(keys + ", weight_dtype: fp8");
  CHECK(timing.gpus == 4);
  CHECK(timing.vocab_size == 0);
  CHECK(timing.kv_bytes == expected.kv_bytes);
  CHECK(timing.peer_rate == expected.peer_rate);
  CHECK(timing.unloaded_prefill_seconds(1000) == expected.unloaded_prefill_seconds(1000));

  const auto profiled = timing_with(keys + ", " + inline_profile);
  CHECK(profiled.step_seconds({1, 0, 10, 0}) == doctest::Approx(0.012));
  CHECK(profiled.start_seconds == 7);
  CHECK(profiled.peer_rate == expected.peer_rate);

  const auto written =
      timing_with(keys + ", kv_cache: 1GiB, sim_transfer_rate: 1MiB, sim_start: 0s, " + inline_profile);
  CHECK(written.kv_bytes == 1 << 30);
  CHECK(written.peer_rate == 1 << 20);
  CHECK(written.host_rate == expected.host_rate);
  CHECK(written.start_seconds == 0);
  CHECK(timing_with(keys + ", sim_kv_tokens: 1000").kv_bytes == 1000 * 65536);
}

TEST_CASE("a profile and a sim_model are found beside the graph file") {
  const scratch_folder folder;
  folder.write("small.json", small_config);
  folder.write("cpu.json", "\xEF\xBB\xBF" + format_profile({"a CPU", {1, 2, 0, 3, 0}, 0, 0, 5000}) + "\r\n");
  const auto timing = last_timing(must(spec_of(simulated("sim_model: small.json, profile: cpu.json"), folder.path())));
  CHECK(timing.description == "the profile of a CPU");
  CHECK(timing.step_seconds({1, 1, 1, 1}) == 6);
  CHECK(timing.peer_rate == 5000);
  CHECK(timing.context_length == 512);
  CHECK(fails_with(spec_of(simulated("profile: small.json"), folder.path()).status(),
                   "small.json: the profile has no version"));
}

TEST_CASE("a real worker is timed by its profile, or else by a guess") {
  const scratch_folder folder;
  folder.write("config.json", small_config);
  const auto guess = last_timing(
      must(spec_of(with_keys("prefill", "kv_dtype: f32", with_keys("decode", "kv_dtype: f32")))), folder.path());
  CHECK(guess.is_a_guess);
  CHECK(guess.vocab_size == 300);
  CHECK(guess.kv_token_bytes == 2 * 2 * 2 * 16 * 4);
  CHECK(guess.kv_bytes == 512 << 20);
  CHECK(guess.unloaded_prefill_seconds(400) > guess.unloaded_prefill_seconds(10));

  const auto profiled = last_timing(must(spec_of(with_keys("decode", inline_profile))), folder.path());
  CHECK_FALSE(profiled.is_a_guess);
  CHECK(profiled.step_seconds({}) == 0.01);
  CHECK(fails_with(timing_of(must(spec_of(sample)).nodes(3).worker(), {}).status(), "without its model"));

  const auto echo = last_timing(shipped("echo.yaml"));
  CHECK(echo.is_a_guess);
  CHECK(echo.kv_bytes / echo.kv_token_bytes == 512 << 10);

  // The tokens are still those of the model that is served.
  const auto stand_in = last_timing(must(spec_of(simulated(llama))), folder.path());
  CHECK(stand_in.vocab_size == 300);
  CHECK(stand_in.context_length == 131072);
}

TEST_CASE("timing keys that cannot work are refused where they are written") {
  const std::string large = "gpu: h100, sim_model: Llama-3.1-70B";
  check_errors({
      {simulated("gpu: h300"), "g:5: unknown gpu 'h300'"},
      {simulated("gpu: h200"), "g:5: a gpu needs a model"},
      {simulated("sim_model: absent.json"), "g:5: the model 'absent.json' is neither"},
      {simulated(large), "g:5: Llama-3.1-70B does not fit 1 h100"},
      {simulated(large + ", tensor_parallel: 3"), "does not divide the 64 attention heads"},
      {simulated("weight_dtype: fp8"), "weight_dtype needs a gpu"},
      {simulated("kv_cache: 1GiB, sim_kv_tokens: 1000"), "both size the pool"},
      {simulated("profile: absent.json"), "the profile 'absent.json' does not exist"},
      {simulated("profile: { version: 1, step: fast }"), "g:5: the profile's step must be a number"},
      {simulated("profile: { version: 1, step: [1] }"), "step must be a number"},
      {simulated("profile: { version: 2 }"), "version 2 is newer"},
      {with_keys("decode", llama, simulated("threads: 1")), "both nodes need the same sim_model"},
      {edited("org/name", "meta-llama/Llama-3.1-70B", with_keys("decode", "gpu: a100", with_engine("sim"))),
       "g:7: Llama-3.1-70B does not fit 1 a100"},
      {with_keys("decode", "gpu: h200"), "gpu works only with 'engine: sim'"},
      {with_keys("decode", "kv_dtype: fp8"), "fp8 works only with 'engine: sim'"},
      {with_keys("decode", "pipeline_parallel: 2"), "or an external one takes pipeline_parallel"},
  });
  CHECK(spec_of(simulated(large + ", tensor_parallel: 2")).ok());
  CHECK(spec_of(with_keys("decode", "gpu: a100", with_engine("sim"))).ok());
}

TEST_CASE("the shipped DeepSeek workers differ in layout and agree on their KV") {
  const auto graph = shipped("sim-deepseek-r1.yaml");
  const auto prefill = must(timing_of(graph.nodes(2).worker(), {}));
  const auto decode = last_timing(graph);
  CHECK(prefill.gpus != decode.gpus);
  CHECK(prefill.kv_token_bytes == decode.kv_token_bytes);
  CHECK(decode_state(decode, {1024, 8000, 1000}).token_seconds * 1000 < graph.nodes(0).gateway().slo().itl_ms());
}

TEST_CASE("the shipped H200 worker has the times and the pool that were measured") {
  const auto folder = shared_path("data/gpu-profiles");
  if (!folder)
    return;
  const auto measured = must(read_h200_worker(*folder));
  const auto timing = last_timing(shipped("sim-h200-llama8b.yaml"));
  CHECK(timing.kv_bytes == static_cast<std::uint64_t>(measured.kv_tokens) * timing.kv_token_bytes);
  const auto [steps, prompts] = errors_of(timing, measured);
  for (const auto& errors : {steps, prompts}) {
    CHECK(error_quantile(errors, 0.5) < 0.03);
    CHECK(error_quantile(errors, 0.9) < 0.1);
  }
}

}  // namespace dynamo::test
