#include "engine/timing/roofline.hpp"

#include <cmath>
#include <random>
#include <set>
#include <utility>

#include "engine/timing/worker_timing.hpp"

#include "engine/timing/measurements.hpp"
#include "support/environment.hpp"

namespace dynamo::test {
namespace {

absl::StatusOr<roofline> roofline_of(std::string_view model, std::string_view gpu, parallel_layout layout = {}) {
  return roofline::make({must(find_model_shape(std::string{model})), must(find_hardware(gpu)), layout});
}

step_work work_of(double streams, double length, double prompts = 0, double prompt_tokens = 0) {
  return {streams, streams * length, prompts * prompt_tokens, prompts * prompt_tokens * prompt_tokens / 2};
}

/// Calls `check` with a few hundred random replicas that fit.
template <class Check>
void for_random_replicas(const Check& check) {
  std::mt19937 random{5};
  const auto pick = [&](const auto& choices) { return choices[random() % choices.size()]; };
  const auto power = [&](unsigned most) { return 1 << random() % (most + 1); };
  for (int fitting = 0; fitting < 300;) {
    const auto made = roofline_of(pick(known_model_names()), pick(known_hardware()).name,
                                  {power(4), 1 + static_cast<int>(random() % 3), power(4), power(3)});
    if (!made.ok())
      continue;
    CAPTURE(timing_of(*made).description);
    check(*made, random);
    ++fitting;
  }
}

}  // namespace

TEST_CASE("a GPU is found by its usual spellings") {
  for (const auto* name : {"h200", "H200_SXM", "NVIDIA H200", "h200-sxm5-141GB"})
    CHECK(must(find_hardware(name)).name == "h200");
  CHECK(must(find_hardware("GB200-NVL72")).nvlink_domain == 72);
  for (const auto* name : {"", "h100_pcie", "a100-40gb", "b200-nvl72"})
    CHECK(fails_with(find_hardware(name).status(), "expected one of a100, h100"));
}

TEST_CASE("a layout that cannot work is refused with the reason") {
  const auto status = [](const char* model, parallel_layout layout) {
    return roofline_of(model, "h100", layout).status();
  };
  CHECK(fails_with(status("Qwen3-32B", {.tensor = 0}), "at least 1"));
  CHECK(fails_with(status("Qwen3-32B", {1 << 20, 1 << 20, 1, 1 << 20}), "at most 4096 GPUs"));
  CHECK(fails_with(status("Qwen3-32B", {.tensor = 3}), "does not divide the 64 attention heads"));
  CHECK(fails_with(status("Qwen3-32B", {.pipeline = 65}), "more than the 64 layers"));
  CHECK(fails_with(status("Qwen3-32B", {.tensor = 2, .expert = 2}), "Qwen3-32B has none"));
  CHECK(fails_with(status("DeepSeek-R1", {.tensor = 8, .expert = 16}), "adds no GPUs"));
  CHECK(fails_with(status("DeepSeek-R1", {.expert = 24, .data = 24}), "does not divide the 256 experts"));
  CHECK(fails_with(status("DeepSeek-R1", {.expert = 8, .data = 24}), "cannot be sliced over 3 GPUs"));
  CHECK(fails_with(check_layout({.layers = 1, .heads = 12, .kv_heads = 4}, {.tensor = 6}), "the 4 KV heads"));

  const auto too_large = status("DeepSeek-R1", {.tensor = 8});
  CHECK(absl::IsResourceExhausted(too_large));
  CHECK(fails_with(too_large, "DeepSeek-R1 does not fit 8 h100"));
  CHECK(roofline_of("DeepSeek-R1", "h200", {.tensor = 8}).ok());
  CHECK(roofline_of("gpt-oss-120b", "h100").ok());
}

TEST_CASE("more work never takes less time, and no step beats the memory") {
  for_random_replicas([](const roofline& model, std::mt19937& random) {
    const auto amount = [&](double most) {
      return std::floor(std::pow(most, static_cast<double>(random() % 101) / 100));
    };
    const double streams = amount(1024);
    const double length = amount(1e5);
    const double prompts = amount(8) - 1;
    const double tokens = amount(8192);
    const double seconds = model.step_seconds(work_of(streams, length, prompts, tokens));
    const double or_more = seconds * (1 - 1e-12);
    CHECK(std::isfinite(seconds));
    CHECK(model.step_seconds(work_of(streams + amount(64), length, prompts, tokens)) >= or_more);
    CHECK(model.step_seconds(work_of(streams, length + amount(1e4), prompts, tokens)) >= or_more);
    CHECK(model.step_seconds(work_of(streams, length, prompts + 1, tokens)) >= or_more);
    CHECK(model.step_seconds(work_of(streams, length, prompts, tokens + amount(4096))) >= or_more);
    CHECK(model.step_seconds({}) <= seconds);

    const auto& [shape, gpu, layout, kv_format] = model.replica();
    CHECK(seconds >
          shape.attention_parameters() * bytes_of(shape.weight_format) / layout.tensor / gpu.memory_bandwidth);
  });
}

TEST_CASE("more GPUs hold more KV, and never more than their memory") {
  for_random_replicas([](const roofline& model, std::mt19937& /*random*/) {
    const auto& replica = model.replica();
    const double kv_bytes = static_cast<double>(model.kv_tokens() * replica.model.kv_token_bytes(replica.kv_format));
    CHECK(kv_bytes / replica.layout.gpus() + model.weight_bytes_per_gpu() < replica.gpu.memory_bytes);
    CHECK(model.weight_bytes_per_gpu() * replica.layout.gpus() >=
          0.999 * replica.model.parameters() * bytes_of(replica.model.expert_format));
    for (const auto degree : {&parallel_layout::tensor, &parallel_layout::pipeline, &parallel_layout::data}) {
      auto larger = replica;
      larger.layout.*degree *= 2;
      if (check_layout(larger.model, larger.layout).ok())
        CHECK(must(roofline::make(larger)).kv_tokens() > model.kv_tokens());
    }
  });
}

TEST_CASE("the experts that tokens touch are as many as random routing gives") {
  const auto model = must(find_model_shape("Qwen3-30B-A3B"));
  std::mt19937 random{1};
  constexpr int trials = 200;
  for (const int tokens : {1, 4, 30}) {
    double total = 0;
    for (int trial = 0; trial < trials; ++trial) {
      std::set<unsigned> touched;
      for (int token = 0; token < tokens; ++token) {
        std::set<unsigned> chosen;
        while (std::ssize(chosen) < model.experts.active)
          chosen.insert(random() % model.experts.count);
        touched.merge(chosen);
      }
      total += static_cast<double>(touched.size());
    }
    CHECK(experts_touched(model, tokens) == doctest::Approx(total / trials).epsilon(0.02));
  }
}

TEST_CASE("each kind of parallelism has its known effect") {
  const auto llama = [](parallel_layout layout, const step_work& work) {
    return must(roofline_of("Llama-3.1-70B-FP8", "h200", layout)).step_seconds(work);
  };
  const auto one_stream = work_of(1, 1000);
  CHECK(llama({.tensor = 4}, one_stream) < llama({}, one_stream) / 2);
  // Stages do nothing for one stream, but share a batch.
  CHECK(llama({.pipeline = 4}, one_stream) > llama({}, one_stream));
  CHECK(llama({.pipeline = 4}, work_of(256, 4000)) ==
        doctest::Approx(llama({}, work_of(64, 4000))).scale(0).epsilon(0.01));
  // A lone prompt pays for filling them: 4 parts take 7 turns of a stage.
  const auto prompt = work_of(0, 0, 1, 8192);
  CHECK(llama({.pipeline = 4}, prompt) / llama({}, prompt) == doctest::Approx(7.0 / 16).scale(0).epsilon(0.1));
  // 80 layers in 32 stages leave some with 3.
  CHECK(llama({.pipeline = 32}, work_of(2048, 4000)) > 1.19 * llama({}, work_of(64, 4000)));
  // Nor can groups share one prompt.
  CHECK(llama({.data = 4}, work_of(0, 0, 1, 2000)) == llama({}, work_of(0, 0, 1, 2000)));
  CHECK(llama({.data = 4}, work_of(0, 0, 4, 2000)) == llama({}, work_of(0, 0, 1, 2000)));

  const auto wide = must(roofline_of("DeepSeek-R1", "h100", {.expert = 16, .data = 16}));
  CHECK(std::cmp_less_equal(timing_of(wide).context_length, wide.kv_tokens() / 16));

  // Every GPU of a group keeps all of its latent KV.
  CHECK(must(roofline_of("DeepSeek-R1", "b200", {.expert = 8, .data = 8})).kv_tokens() >
        5 * must(roofline_of("DeepSeek-R1", "b200", {.tensor = 8})).kv_tokens());
}

TEST_CASE("a collective is slower once it leaves the NVLink domain") {
  for (const auto layout : {parallel_layout{.tensor = 32}, {.expert = 32, .data = 32}, {.tensor = 8, .pipeline = 4}}) {
    const auto rack = must(roofline_of("DeepSeek-R1", "gb200", layout));
    auto hosts = rack.replica();
    hosts.gpu.nvlink_domain = 8;
    CHECK(must(roofline::make(hosts)).step_seconds(work_of(1024, 1000)) > rack.step_seconds(work_of(1024, 1000)));
    hosts.gpu.nvlink_domain = 32;
    CHECK(must(roofline::make(hosts)).step_seconds(work_of(1024, 1000)) == rack.step_seconds(work_of(1024, 1000)));
  }
}

TEST_CASE("a sliding window spares its layers the older positions") {
  const auto windowed = must(roofline_of("gpt-oss-120b", "h200"));
  auto replica = windowed.replica();
  replica.model.windowed_layers = 0;
  const auto full = must(roofline::make(replica));
  CHECK(windowed.step_seconds(work_of(8, 100)) == full.step_seconds(work_of(8, 100)));
  CHECK(windowed.step_seconds(work_of(8, 100'128)) == doctest::Approx(full.step_seconds(work_of(8, 50'128))).scale(0));
}

TEST_CASE("the roofline predicts models and GPUs that its fit has not seen, and ships the fit to all") {
  const auto folder = shared_path("data/gpu-profiles");
  if (!folder)
    return;
  const auto runs = must(read_runs(*folder));
  CHECK(runs.size() == 952);
  const auto held_out = held_out_errors(runs);
  CHECK(held_out.size() == 7);
  for (const auto& [pair, errors] : held_out)
    CHECK_MESSAGE(error_quantile(errors, 0.5) <= 0.15, pair);

  const auto fitted = fit_efficiencies(runs);
  for (const auto term : {&efficiencies::memory, &efficiencies::quantized_compute, &efficiencies::link,
                          &efficiencies::kernel_seconds, &efficiencies::hop_seconds, &efficiencies::stream_seconds})
    CHECK(efficiencies{}.*term / fitted.*term == doctest::Approx(1).scale(0).epsilon(0.02));
}

}  // namespace dynamo::test
