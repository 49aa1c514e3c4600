#include "graph/profile/lone_worker.hpp"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "actors/topology.hpp"
#include "graph/api/access.hpp"
#include "graph/file/validate.hpp"
#include "graph/profile/tower_timing.hpp"
#include "graph/supervisor/reconciler.hpp"
#include "graph/supervisor/worker_assembly.hpp"

namespace dynamo::profiling {
namespace {

using graph_file::description;
using graph_file::is_among;
using graph_file::quote;
using graph_file::resolved_graph;

constexpr auto worker_name = "worker";

/// A real worker's profile may be the very file that is yet to be written.
void forget_profiles(description& written) {
  for (auto& node : written.nodes)
    if (const auto* engine = node.find("engine"); engine == nullptr || engine->text != "sim")
      std::erase_if(node.settings, [](const auto& each) { return each.key == "profile"; });
}

absl::StatusOr<std::size_t> choose_node(const description& written, const resolved_graph& graph,
                                        const std::string& name) {
  auto first = std::ranges::find(graph.nodes, pb::DECODE, [](const auto& node) { return node.spec.role(); });
  if (first == graph.nodes.end())
    first = std::ranges::find_if(graph.nodes, &graph_file::resolved_node::takes_jobs);
  auto index = written.index_of(name.empty() ? first->spec.name() : name);
  DYNAMO_RETURN_IF_ERROR(graph_file::located("--node", index.status()));
  if (is_external(graph.nodes[*index].spec.worker().engine()))
    return invalid("an external engine cannot be profiled, since its steps cannot be timed from outside");
  if (!graph.nodes[*index].runs_model())
    return invalid("--node: {} is a {} node, and only an encode, prefill or decode node has a profile", quote(name),
                   graph.nodes[*index].spec.kind());
  return index;
}

/// What the supervisor would give each rank of its first replica. 0 if it computes nothing here.
absl::StatusOr<std::uint32_t> threads_for(pb::GraphSpec graph, std::size_t index) {
  auto& node = *graph.mutable_nodes(static_cast<int>(index));
  node.set_replicas(std::max(node.replicas(), 1U));
  reconciler rehearsal{host_cores::detect(), random_id};
  DYNAMO_ASSIGN_OR_RETURN(const auto all, local_nodes(graph, {}));
  DYNAMO_RETURN_IF_ERROR(rehearsal.begin_trial(plan_host(graph, all)));
  const auto orders = rehearsal.step(std::chrono::steady_clock::now()).launch;
  const auto of_all_ranks =
      std::ranges::find(orders, node.name(), [](const pb::Launch& order) { return order.node().name(); })->threads();
  return computes(node) ? std::max<std::uint32_t>(of_all_ranks / local_ranks(node), 1) : 0;
}

/// Its made-up prompts must not displace what real ones have left in the tiers that outlast a worker.
description graph_around(graph_file::node_description worker, const pb::Model& model, std::uint32_t threads) {
  const auto place = worker.place;
  std::erase_if(worker.settings, [](const auto& each) {
    return is_among(each.key, {"replicas", "min_replicas", "max_replicas", "disk_cache", "object_cache"});
  });
  worker.name = worker_name;
  worker.set({"kind", "decode", place});
  // The stopwatch takes each token for a step.
  if (const auto* engine = worker.find("engine"); engine == nullptr || engine->text == "native")
    worker.set({"speculate", "false", place});
  if (threads > 0)
    worker.set({"threads", std::to_string(threads), place});
  graph_file::node_description gateway{"gateway", place, {{"kind", "gateway", place}, {"http", "false", place}}};
  for (const auto* key : {"snapshot", "snapshot_dir"})
    if (const auto* written = worker.find(key))
      gateway.set(*written);
  description alone{.place = place,
                    .nodes = {std::move(gateway), {"router", place, {{"kind", "router", place}}}, std::move(worker)},
                    .chains = {{fmt::format("gateway -> router -> {}", worker_name), place}}};
  if (!model.source().empty())
    alone.set_model(model.source(), place);
  return alone;
}

/// A second start, since the first may have downloaded the model and made the snapshots.
absl::StatusOr<double> time_start(server& running, const dispatcher& graph) {
  const auto await = [&](const auto& condition) -> absl::Status {
    for (;; std::this_thread::sleep_for(std::chrono::milliseconds{2})) {
      const topology seen{graph.topology()};
      if (!seen.proto().health().empty())
        return make_error(absl::StatusCode::kUnavailable, "the worker has failed: {}",
                          seen.proto().health(0).last_failure());
      if (condition(seen.with_role(pb::DECODE)))
        return absl::OkStatus();
    }
  };
  running.scale(worker_name, 0);
  DYNAMO_RETURN_IF_ERROR(await([](const auto& workers) { return workers.empty(); }));
  const auto launched = std::chrono::steady_clock::now();
  running.scale(worker_name, 1);
  DYNAMO_RETURN_IF_ERROR(
      await([](const auto& workers) { return !workers.empty() && workers.front()->state() == pb::Replica::READY; }));
  return to_seconds(std::chrono::steady_clock::now() - launched);
}

}  // namespace

absl::StatusOr<profiled_worker> profile_worker(description written, const std::string& node, double seconds,
                                               const std::function<void(double)>& progress) {
  forget_profiles(written);
  DYNAMO_ASSIGN_OR_RETURN(const auto graph, graph_file::validate(written));
  DYNAMO_ASSIGN_OR_RETURN(const auto index, choose_node(written, graph, node));
  DYNAMO_ASSIGN_OR_RETURN(const auto threads, threads_for(graph.spec(), index));
  const auto& chosen = graph.nodes[index];
  const auto& model = *std::ranges::find(graph.models, chosen.spec.model(), &pb::Model::key);

  const auto alone = graph_around(written.nodes[index], model, threads);
  server running{api_access::make_graph(alone)};
  DYNAMO_ASSIGN_OR_RETURN(const auto way_in, api_access::token_side_of(running));
  const topology members{way_in.graph->topology()};
  if (members.with_role(pb::DECODE).empty())
    return absl::UnavailableError("the worker has died");
  const auto& worker = *members.with_role(pb::DECODE).front();
  DYNAMO_ASSIGN_OR_RETURN(const auto lone, graph_file::validate(alone));
  const auto step = executor_options_for(lone.nodes.back().spec.worker());
  const survey_limits limits{.seconds = seconds,
                             .context_tokens = way_in.context_tokens,
                             .pool_tokens = pool_tokens(worker),
                             .block_size = step.block_size,
                             .max_batch = step.max_step_sequences,
                             .chunk_tokens = step.max_step_tokens - step.max_step_sequences};
  stopwatch watch{way_in.graph, worker.model(), limits.context_tokens};
  profiled_worker result{.node = chosen.spec.name()};
  DYNAMO_ASSIGN_OR_RETURN(result.measured, survey(watch, limits, progress));
  DYNAMO_ASSIGN_OR_RETURN(result.profile, fit_profile(result.measured.steps, result.measured.prompts));
  if (way_in.images) {
    DYNAMO_ASSIGN_OR_RETURN(result.profile.image_token_seconds,
                            time_tower(*way_in.graph, worker.model(), *way_in.images));
  }
  DYNAMO_ASSIGN_OR_RETURN(result.profile.start_seconds, time_start(running, *way_in.graph));
  result.profile.description = fmt::format("{} on the {} engine", model.name(), chosen.key("engine").content.text);
  result.profile.threads = threads;
  if (threads > 0)
    result.profile.description += fmt::format(" with {} thread{}", threads, threads == 1 ? "" : "s");
  return result;
}

}  // namespace dynamo::profiling
