#include <algorithm>

#include "../engine/model/served_model.hpp"
#include "engine/model/native_executor.hpp"
#include "stand_in_gpu.hpp"
#include "support/captured_log.hpp"
#include "support/sequences.hpp"

namespace dynamo::test {
namespace {

const executor_options on_cpu{.kv_cache_bytes = 1 << 20, .max_step_tokens = 44, .max_step_sequences = 4};

executor_options on_gpu() {
  auto options = on_cpu;
  options.gpu.emplace();
  return options;
}

/// Three streams, so that a recording for four is padded. One grows long enough to be split.
std::vector<pb::Sequence> three_sequences(const tiny_model& model) {
  std::vector<pb::Sequence> sequences;
  for (const int length : {126, 1, 9}) {
    const auto first = model.prompt.begin() + length;
    sequences.emplace_back(make_sequence(length, {first, first + length}, 6)).mutable_sampling()->set_top_logprobs(20);
  }
  return sequences;
}

/// The CPU is given the tokens that the GPU has chosen, so that the two can be compared all the way. Returns the
/// largest difference of a logprob. With experts it leaves out the worst quarter of the tokens, since bf16 may tip a
/// choice.
float typical_difference(const tiny_model& model, served_model& gpu) {
  served_model cpu{model, {}, on_cpu};
  auto sequences = three_sequences(model);
  const auto answers = gpu.serve(sequences, /*plans_ahead=*/true);
  std::vector<float> differences;
  for (auto& sequence : sequences) {
    sequence.mutable_stop()->set_max_tokens(1);
    for (const auto& token : answers.at(sequence.id())) {
      const auto expected = cpu.serve({sequence}).at(sequence.id()).front();
      float largest = 0;
      for (const auto& ours : token.alternatives()) {
        const auto theirs =
            std::ranges::find(expected.alternatives(), ours.token(), [](const auto& each) { return each.token(); });
        largest = std::max(
            largest,
            std::abs(ours.logprob() -
                     (theirs == expected.alternatives().end() ? expected.alternatives(19) : *theirs).logprob()));
      }
      differences.push_back(largest);
      sequence.add_prompt(token.id());
    }
  }
  REQUIRE(differences.size() == 18);
  std::ranges::sort(differences);
  return model.config.find("expert") == std::string::npos ? differences.back()
                                                          : differences[differences.size() * 3 / 4];
}

}  // namespace

TEST_CASE("a whole tiny model of each family matches the CPU back end, on one GPU and on several") {
  if (stand_in_gpu() == nullptr)
    return;
  const std::pair<const char*, model_shard> cases[] = {
      {"llama_biases", {}},     {"mistral", {}},
      {"qwen3_moe", {}},        {"mixtral", {}},
      {"deepseek", {}},         {"deepseek_fp8", {}},
      {"qwen3", {.tensor = 2}}, {"deepseek_plain", {.tensor = 2, .data = 2, .expert = 4}}};
  for (const auto& [name, shard] : cases) {
    INFO(std::string{name} << " as " << describe(shard));
    const auto model = tiny_model::named(name);
    const captured_log log;
    served_model gpu{model, shard, on_gpu()};
    const float difference = typical_difference(model, gpu);
    CHECK(difference < (model.name == "deepseek_fp8" ? 0.3F : 0.05F));
    CHECK(gpu.steps_planned_ahead > 0);
    CHECK(log.lines().empty());
  }
}

TEST_CASE("graphs that cannot be recorded, or that give other results, are switched off") {
  const auto model = tiny_model::named("llama3");
  for (const char* settings : {"broken=graphs", "broken=graph_results"}) {
    if (stand_in_gpu(settings) == nullptr)
      return;
    const captured_log log;
    served_model gpu{model, {}, on_gpu()};
    CHECK(log.count("CUDA graphs are switched off") == 1);
    CHECK(typical_difference(model, gpu) < 0.05F);
  }
}

TEST_CASE("the pool takes the worker's share of the memory, and too little memory is refused") {
  if (stand_in_gpu("memory=100") == nullptr)
    return;
  const scratch_folder folder;
  tiny_model::named("llama3").save(folder);
  const auto open = [&](gpu_share share, std::uint64_t bytes = 0) {
    auto options = on_cpu;
    options.gpu = share;
    options.kv_cache_bytes = bytes;
    return make_native_executor(folder.path(), options);
  };
  // The workspaces take 34 MiB.
  CHECK(must(open({.fills_memory = true}))->kv_memory().size() / 0x1p20 == doctest::Approx(55).epsilon(0.05));
  CHECK(fails_with(open({.sharers = 3, .fills_memory = true}).status(), "GPU 0 has no room left for KV"));
  const auto crowd = must(open({}, 25 << 20));
  CHECK(fails_with(open({.sharers = 2, .fills_memory = true}).status(), "other replicas share it"));
  CHECK(fails_with(open({}, 80 << 20).status(), "a kv_cache of 80MiB is more memory than GPU 0 has free"));
  CHECK(fails_with(open({.index = 4}, 1 << 20).status(), "there is no GPU 4: this host has 4"));
}

}  // namespace dynamo::test
