#include "actors/planner/pool.hpp"

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "actors/direct_edges.hpp"
#include "actors/image_traffic.hpp"
#include "actors/worker_status.hpp"
#include "engine/scheduler/pacing.hpp"

namespace dynamo {
namespace {

constexpr std::size_t starts_remembered = 5;
constexpr double cost_memory_seconds = 20;

constexpr std::array terms{&step_costs::step, &step_costs::stream, &step_costs::stream_context,
                           &step_costs::prompt_token, &step_costs::prompt_context};

/// The mean of the middle half. The terms of one fit make up for each other's errors, so they are kept together.
step_costs typical_of(std::vector<step_costs> fits) {
  std::ranges::sort(fits, {}, [](const step_costs& costs) {
    return costs.of({.streams = 16, .stream_context = 16384, .prompt_tokens = 128, .prompt_context = 65536});
  });
  const auto outliers = (fits.size() + 1) / 4;
  const auto middle = std::span{fits}.subspan(outliers, fits.size() - 2 * outliers);
  step_costs mean;
  for (const auto& fit : middle)
    for (const auto term : terms)
      mean.*term += fit.*term / static_cast<double>(middle.size());
  return mean;
}

bool follows_router(const pb::GraphSpec& graph, const std::string& node) {
  return std::ranges::any_of(direct_edges(graph), [&](const pb::Edge& edge) {
    const auto from = std::ranges::find(graph.nodes(), edge.from(), &pb::NodeSpec::name);
    return edge.to() == node && from != graph.nodes().end() && from->role() == pb::ROUTER;
  });
}

pool_kind kind_of(pb::Role role) {
  if (role == pb::ENCODE)
    return pool_kind::encode;
  return role == pb::PREFILL ? pool_kind::prefill : pool_kind::decode;
}

}  // namespace

std::string pool_spec::traffic() const {
  return kind == pool_kind::encode ? image_traffic_key(model) : model;
}

std::vector<pool_spec> pools_of(const pb::GraphSpec& graph) {
  std::vector<pool_spec> pools;
  for (const auto& node : graph.nodes()) {
    if (!runs_model(node.role()))
      continue;
    const auto& worker = node.worker();
    const auto& parallel = worker.parallel();
    auto& pool = pools.emplace_back(pool_spec{
        .node = node.name(),
        .model = node.model(),
        .kind = kind_of(node.role()),
        .takes_prompts = node.role() == pb::ENCODE || follows_router(graph, node.name()),
        .gpus = std::max(parallel.tensor(), 1U) * std::max(parallel.pipeline(), 1U) * std::max(parallel.data(), 1U),
        .min_replicas = node.min_replicas(),
        .max_batch = static_cast<double>(worker.max_batch()),
        .chunk_tokens = static_cast<double>(largest_chunk(worker))});
    if (node.max_replicas() > 0)
      pool.max_replicas = node.max_replicas();
  }
  return pools;
}

void pool_watch::on_topology(const topology& members, time_point now) {
  auto known = std::exchange(workers_, {});
  const auto launched = std::exchange(launched_, {});
  ready_ = 0;
  for (const auto* replicas : {&members.proto().replicas(), &members.proto().expected()}) {
    for (const auto& replica : *replicas) {
      if (replica.node() != spec_.node || replica.id() == 0)
        continue;
      const auto launch = launched.find(replica.id());
      if (replica.state() == pb::Replica::STARTING) {
        if (launch != launched.end())
          launched_.insert(*launch);
        else
          launched_[replica.id()] = has_seen_topology_ ? std::optional{now} : std::nullopt;
        continue;
      }
      if (launch != launched.end() && launch->second)
        starts_.push_back(to_seconds(now - *launch->second));
      workers_[replica.id()] = known[replica.id()];
      ready_ += replica.state() == pb::Replica::READY ? 1 : 0;
      if (pool_tokens(replica) > 0)
        kv_tokens_ = static_cast<double>(pool_tokens(replica));
    }
  }
  while (starts_.size() > starts_remembered)
    starts_.pop_front();
  has_seen_topology_ = true;
}

void pool_watch::on_status(replica_id worker, const pb::WorkerStatus& status) {
  const auto found = workers_.find(worker);
  if (found == workers_.end())
    return;
  const auto& costs = status.costs();
  found->second.on_hand = from_proto(status.backlog()).work;
  found->second.has_prompts = costs.has_prompts();
  if (costs.has_steps())
    found->second.costs = step_costs{.step = costs.step(),
                                     .stream = costs.stream(),
                                     .stream_context = costs.stream_context(),
                                     .prompt_token = costs.prompt_token(),
                                     .prompt_context = costs.prompt_context()};
}

void pool_watch::settle() {
  // A fit that has met no prompt only guesses at their cost.
  if (spec_.takes_prompts && !knows_prompts_)
    knows_prompts_ = std::ranges::any_of(workers_, [](const auto& entry) { return entry.second.has_prompts; });
  std::vector<step_costs> fits;
  for (const auto& [id, worker] : workers_)
    if (worker.costs && (worker.has_prompts || !knows_prompts_))
      fits.push_back(*worker.costs);
  if (fits.empty())
    return;
  const auto typical = typical_of(std::move(fits));
  auto costs = costs_.value_or(typical);
  // The first fits rest on few steps, so they are soon forgotten.
  samples_ = std::min(samples_ + 0.25, cost_memory_seconds);
  for (const auto term : terms)
    costs.*term += (typical.*term - costs.*term) / std::max(samples_, 1.0);
  costs_ = costs;
}

/// The longest, since a worker that only changes its role is ready at once.
double pool_watch::start_seconds() const {
  return starts_.empty() ? guessed_start_seconds : std::ranges::max(starts_);
}

double pool_watch::room_for(double stream_tokens) const {
  return std::max(std::min(spec_.max_batch, kv_tokens_ / std::max(stream_tokens, 1.0)), 1.0);
}

double pool_watch::share_with_prompts() const {
  const auto has_prompts = [](const auto& entry) { return entry.second.on_hand.prompt_tokens > 0; };
  return ready_ == 0 ? 1 : static_cast<double>(std::ranges::count_if(workers_, has_prompts)) / ready_;
}

step_work pool_watch::on_hand() const {
  backlog sum;
  for (const auto& [id, worker] : workers_)
    sum += {.work = worker.on_hand};
  return sum.work;
}

}  // namespace dynamo
