#include "graph/sim/simulator.hpp"

#include <algorithm>
#include <cmath>
#include <random>
#include <utility>

#include "actors/direct_edges.hpp"
#include "engine/timing/slo.hpp"
#include "graph/file/wording.hpp"
#include "graph/sim/trace_player.hpp"

namespace dynamo::sim {
namespace {

constexpr double most_requests = 1e8;
constexpr double longest_seconds = 10 * 365 * 86400.0;
constexpr std::size_t timeline_points = 300;  // Up to twice as many.
constexpr double finest_timeline_seconds = 0.01;

absl::Status check_run(const trace& load, const run_options& options) {
  if (load.requests.empty())
    return invalid("the trace has no requests");
  if (!(options.speedup > 0) || !std::isfinite(options.speedup) || options.copies == 0)
    return invalid("the speed-up and the number of copies must be above zero");
  if (const double count = static_cast<double>(load.requests.size()) * options.copies; count > most_requests)
    return invalid("the run would have {:.0f} requests, and the limit is {:.0f}", count, most_requests);
  if (load.requests.back().arrival / options.speedup > longest_seconds)
    return invalid("at a speed-up of {} the run would last more than ten years", options.speedup);
  return absl::OkStatus();
}

absl::StatusOr<timing_table> time_workers(const pb::GraphSpec& graph) {
  timing_table timings;
  for (const auto& node : graph.nodes()) {
    if (is_external(node.worker().engine()))
      return invalid(
          "{}: an external engine cannot be simulated; describe it with 'engine: sim' and a gpu or a profile",
          node.name());
    if (node.role() == pb::EMBEDDER)
      return invalid("{}: an encode node that embeds texts cannot be simulated", node.name());
    if (!runs_model(node.role()))
      continue;
    auto timing = timing_of(node.worker(), std::ranges::find(graph.models(), node.model(), &pb::Model::key)->folder(),
                            node.role());
    if (!timing.ok())
      return make_error(timing.status().code(), "{}: {}", node.name(), message_of(timing.status()));
    timings[node.name()] = *std::move(timing);
  }
  return timings;
}

/// A model's unloaded prefill time is that of the quickest of its nodes that a router leads to.
destination destination_of(const pb::Model& model, const pb::GraphSpec& graph, const timing_table& timings) {
  constexpr double usual_prompt = 4096;
  const auto spec_of = [&](const std::string& name) {
    return std::ranges::find(graph.nodes(), name, &pb::NodeSpec::name);
  };
  destination found{model.key()};
  for (const auto& edge : direct_edges(graph)) {
    if (spec_of(edge.from())->role() != pb::ROUTER || spec_of(edge.to())->model() != model.key())
      continue;
    const auto& timing = timings.at(edge.to());
    if (found.timing == nullptr ||
        timing.unloaded_prefill_seconds(usual_prompt) < found.timing->unloaded_prefill_seconds(usual_prompt))
      found.timing = &timing;
  }
  DYNAMO_ASSERT(found.timing != nullptr);
  const auto encoder = std::ranges::find_if(graph.nodes(), [&](const pb::NodeSpec& node) {
    return node.role() == pb::ENCODE && node.model() == model.key();
  });
  found.tower = encoder == graph.nodes().end() ? found.timing : &timings.at(encoder->name());
  return found;
}

absl::StatusOr<std::vector<destination>> find_destinations(const trace& load, const pb::GraphSpec& graph,
                                                           const timing_table& timings) {
  std::vector<destination> found;
  for (const auto& name : load.models) {
    const auto model = std::ranges::find(graph.models(), name, &pb::Model::name);
    if (model == graph.models().end() && load.models.size() > 1)
      return invalid("the trace has requests for several models, and the graph does not serve {}",
                     graph_file::quote(name));
    found.push_back(destination_of(model == graph.models().end() ? graph.models(0) : *model, graph, timings));
  }
  if (found.empty())
    found.push_back(destination_of(graph.models(0), graph, timings));
  return found;
}

/// Samples the graph at a period that doubles whenever there are too many points.
class timeline_recorder {
public:
  timeline_recorder(virtual_clock& clock, const gateway_node& gateway, run_result& result, double expected_seconds)
      : clock_{clock},
        gateway_{gateway},
        result_{result},
        period_{from_seconds(std::max(expected_seconds / timeline_points, finest_timeline_seconds))} {}

  void sample() {
    auto& points = result_.timeline;
    if (points.size() == 2 * timeline_points) {
      for (std::size_t index = 1; index < timeline_points; ++index)
        points[index] = std::move(points[2 * index]);
      points.resize(timeline_points);
      period_ *= 2;
    }
    points.push_back(point_of(gateway_.topology()));
    clock_.after(period_, [this] { sample(); });
  }

private:
  timeline_point point_of(const pb::Topology& members) const {
    timeline_point point{.seconds = clock_.seconds()};
    for (const auto& replica : members.replicas())
      point.queued_requests += replica.load().queued_requests();
    for (const auto& pool : result_.pools) {
      auto& seen = point.pools.emplace_back();
      double used = 0;
      double total = 0;
      for (const auto& replica : members.replicas()) {
        if (replica.node() != pool.node)
          continue;
        seen.ready += replica.state() == pb::Replica::READY ? 1 : 0;
        seen.starting += replica.state() == pb::Replica::STARTING ? 1 : 0;
        seen.draining += replica.state() == pb::Replica::DRAINING ? 1 : 0;
        seen.active_requests += replica.load().active_requests();
        used += replica.load().used_blocks();
        total += replica.load().total_blocks();
      }
      for (const auto& replica : members.expected())
        seen.starting += replica.node() == pool.node && replica.id() != 0 ? 1 : 0;
      seen.kv_usage = static_cast<float>(used / std::max(total, 1.0));
    }
    return point;
  }

  virtual_clock& clock_;
  const gateway_node& gateway_;
  run_result& result_;
  time_point::duration period_;
};

/// Breaks random workers at random times.
struct fault_injector {
  void await_next() {
    if (!(mean_seconds > 0))
      return;
    const double wait = std::exponential_distribution{1 / mean_seconds}(random);
    clock.after(from_seconds(std::min(wait, longest_seconds)), [this] {
      if (const auto node = cluster.break_worker(random(), hangs))
        result.faults.push_back({clock.seconds(), *node, hangs});
      await_next();
    });
  }

  virtual_clock& clock;
  virtual_cluster& cluster;
  run_result& result;
  double mean_seconds;
  bool hangs;
  std::mt19937_64 random;
};

}  // namespace

absl::StatusOr<run_result> simulate(const pb::GraphSpec& graph, const trace& load, const run_options& options) {
  DYNAMO_RETURN_IF_ERROR(check_run(load, options));
  DYNAMO_ASSIGN_OR_RETURN(const auto timings, time_workers(graph));
  DYNAMO_ASSIGN_OR_RETURN(auto destinations, find_destinations(load, graph, timings));
  run_result result{
      .slo = slo_or_default(std::ranges::find(graph.nodes(), pb::GATEWAY, &pb::NodeSpec::role)->gateway().slo())};
  for (const auto& node : graph.nodes())
    if (const auto timing = timings.find(node.name()); timing != timings.end())
      result.pools.push_back({node.name(), timing->second.gpus, timing->second.description, timing->second.is_a_guess});

  virtual_clock clock;
  virtual_cluster cluster{graph, timings, clock, options.seed, [&](const planner_decision& decision) {
                            result.decisions.push_back({clock.seconds(), decision});
                          }};
  DYNAMO_RETURN_IF_ERROR(cluster.start());
  timeline_recorder timeline{clock, *cluster.gateways().front(), result,
                             options.clients > 0 ? 0 : load.requests.back().arrival / options.speedup};
  fault_injector kills{clock, cluster, result, options.kill_every, false, std::mt19937_64{options.seed}};
  fault_injector hangs{clock, cluster, result, options.hang_every, true, std::mt19937_64{~options.seed}};
  trace_player player{load, std::move(destinations), options, clock, cluster, result};
  timeline.sample();
  kills.await_next();
  hangs.await_next();
  player.start();
  while (!player.is_done() && !player.is_stuck()) {
    cluster.advance();
    DYNAMO_RETURN_IF_ERROR(player.check_memory());
  }
  player.finish();
  result.seconds = clock.seconds();
  result.gpu_seconds = cluster.gpu_seconds();
  return result;
}

}  // namespace dynamo::sim
