// The encode stage in a graph file, in the simulator and under the planner.
#include "../file/sample.hpp"
#include "engine/sim/sim_vision.hpp"
#include "graph/sim/simulator.hpp"
#include "graph/sim/summary.hpp"
#include "graph/sim/synthetic.hpp"
#include "graph/sim/trace_file.hpp"
#include "support/captured_log.hpp"

namespace dynamo::test {
namespace {

/// An encoder takes 0.1 s over an image of 100 tokens, and a worker 0.01 s.
std::string epd_graph(std::string_view encode, std::string_view more = {}) {
  return fmt::format(
      "version: 1\nedges: [gateway -> router -> encode -> decode]\nnodes:\n"
      "  gateway: {{kind: gateway}}\n  router: {{kind: router}}\n"
      "  encode: {{kind: encode, engine: sim, sim_encode_rate: 1000, sim_start: 5s, {}}}\n"
      "  decode: {{kind: decode, engine: sim, sim_step: 10ms, sim_prefill_rate: 10000, max_replicas: 8}}\n{}",
      encode, more);
}

sim::trace picture_load(std::uint32_t requests, double rate, std::uint32_t pool = 0) {
  return must(sim::synthesize({.requests = requests,
                               .rate = rate,
                               .input_tokens = 50,
                               .output_tokens = 5,
                               .images = 1,
                               .image_tokens = 100,
                               .image_pool = pool}));
}

double median_ttft(const sim::run_result& run) {
  std::vector<float> times;
  times.reserve(run.requests.size());
  for (const auto& request : run.requests)
    times.push_back(request.ttft);
  std::ranges::sort(times);
  return times[times.size() / 2];
}

TEST_CASE("an encode node's mistakes are named") {
  const auto refusal = [](const std::string& from, const std::string& to) {
    auto text = epd_graph("");
    return spec_of(text.replace(text.find(from), from.size(), to)).status();
  };
  CHECK(fails_with(refusal("-> encode -> decode", "-> decode, router -> encode"), "needs an edge to a decode node"));
  CHECK(fails_with(refusal("router -> encode", "encode -> router"), "router"));
  CHECK(
      fails_with(refusal("engine: sim, sim_encode_rate: 1000, sim_start: 5s", "engine: echo"), "has no vision tower"));
  CHECK(fails_with(refusal("sim_start: 5s", "kv_cache: 1GiB"), "kv_cache"));
  CHECK(fails_with(refusal("sim_start: 5s", "sim_model: Qwen3-32B"), "need the same sim_model"));
}

TEST_CASE("a simulated image takes its encoder's time, unless it is cached") {
  const captured_log log;
  const auto graph = must(spec_of(epd_graph("")));
  const auto fresh = must(sim::simulate(graph, picture_load(40, 0.5)));
  CHECK(median_ttft(fresh) == doctest::Approx(0.1 + 0.01 + 0.015).scale(0).epsilon(0.15));
  CHECK(fresh.pools.size() == 2);
  CHECK(median_ttft(must(sim::simulate(graph, picture_load(40, 0.5, 3)))) < 0.04);
  CHECK(median_ttft(must(sim::simulate(must(spec_of(epd_graph("embedding_cache: 0"))), picture_load(40, 0.5, 3)))) >
        0.1);
}

TEST_CASE("a simulated tower that has tiles lets streams go on between them") {
  std::vector<time_point::duration> launches;
  const auto tower = make_sim_vision({.image_token_seconds = 1e-3, .tile_tokens = 64},
                                     [&](auto delay, const auto&) { launches.push_back(delay); });
  const auto task = std::make_shared<encode_task>();
  task->image.set_tokens(3 * 64);
  for (const int most_tokens : {1, 1000})
    tower->launch({task}, most_tokens, {});
  CHECK(task->is_over());
  CHECK(to_seconds(launches.at(0)) == doctest::Approx(0.064));
  CHECK(to_seconds(launches.at(1)) == doctest::Approx(0.128));
}

TEST_CASE("a conversation's later turns find its earlier images in the KV cache") {
  const captured_log log;
  const auto load = must(sim::synthesize({.requests = 200,
                                          .rate = 2,
                                          .input_tokens = 20,
                                          .turns = 4,
                                          .turn_seconds = 5,
                                          .images = 1,
                                          .image_tokens = 200}));
  CHECK(sim::summarize(must(sim::simulate(must(spec_of(epd_graph(""))), load)).requests).hit_rate > 0.3);
}

TEST_CASE("simulated encoders are killed and hang, and no request fails") {
  const captured_log log;
  const auto run = must(sim::simulate(must(spec_of(epd_graph("replicas: 3"))), picture_load(600, 10),
                                      {.kill_every = 8, .hang_every = 20}));
  CHECK(std::ranges::count(run.faults, "encode", &sim::injected_fault::node) >= 3);
  CHECK(run.errors.empty());
}

TEST_CASE("the planner sizes an encode pool by the images that miss the cache, and lets it sleep under text") {
  const captured_log log;
  const auto graph = must(spec_of(epd_graph("min_replicas: 0, max_replicas: 12",
                                            "  planner: {kind: planner, interval: 2s, scale_down_delay: 10s, "
                                            "idle_delay: 20s}\n")));
  auto load = picture_load(1500, 25);
  const auto append = [&](sim::trace more, bool has_images = true) {
    for (const double start = load.requests.back().arrival; auto& request : more.requests) {
      request.arrival += start;
      request.images.resize(has_images ? 1 : 0);
      load.requests.push_back(request);
    }
    return load.requests.back().arrival;
  };
  const double fresh_end = load.requests.back().arrival;
  const double repeats_end = append(picture_load(3000, 25, 5));
  const double text_end = append(picture_load(80, 2), false);
  append(picture_load(1, 1));
  const auto run = must(sim::simulate(graph, load));
  const auto encoders_at = [&](double seconds) {
    return std::ranges::lower_bound(run.timeline, seconds - 2, {}, &sim::timeline_point::seconds)->pools.at(0).ready;
  };
  CHECK(run.errors.empty());
  CHECK(encoders_at(fresh_end) >= 3);
  CHECK(encoders_at(fresh_end) <= 5);
  CHECK(encoders_at(repeats_end) == 1);
  CHECK(encoders_at(text_end) == 0);
  CHECK(run.requests.back().ttft == doctest::Approx(6).scale(0).epsilon(0.2));
  CHECK(std::ranges::count(run.decisions, "decode", [](const auto& each) { return each.what.node; }) == 0);
}

TEST_CASE("a recording's images are read, and another trace's field of that name is not") {
  const scratch_folder folder;
  const auto read = [&](std::string_view images, std::string_view version = R"("trace_version":1,)") {
    return sim::read_trace(
        folder.write("trace", fmt::format(R"({{{}"timestamp":0,"input_length":50,"output_length":1,"images":{}}})"
                                          "\n",
                                          version, images)));
  };
  const auto images = must(read(R"([{"id":7,"tokens":10,"at":5},{"id":8,"tokens":35,"at":15}])")).requests.at(0).images;
  REQUIRE(images.size() == 2);
  CHECK(std::tuple{images[1].id, images[1].tokens, images[1].at} == std::tuple{8, 35, 15});
  CHECK(must(read(R"(["cat.png"])", "")).requests.at(0).images.empty());
  for (const auto* wrong : {"3", "[3]", R"([{"id":7,"tokens":-1,"at":0}])", R"([{"id":7,"at":0}])"})
    CHECK(fails_with(read(wrong).status(), ":1: images must be a list"));
  for (const auto* wrong : {R"([{"id":7,"tokens":46,"at":5}])", R"([{"id":7,"tokens":0,"at":5}])",
                            R"([{"id":7,"tokens":9,"at":5},{"id":7,"tokens":9,"at":13}])"})
    CHECK(fails_with(read(wrong).status(), "within the prompt's 50"));
}

}  // namespace
}  // namespace dynamo::test
