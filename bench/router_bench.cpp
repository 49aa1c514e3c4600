/// Times the shipped routing decision over 1,000 workers whose caches fill from a trace.
#include <fmt/format.h>

#include <deque>

#include "actors/router/placer.hpp"
#include "actors/worker_status.hpp"
#include "measure.hpp"
#include "trace.hpp"

namespace dynamo::bench {
namespace {

constexpr replica_id worker_count = 1000;
constexpr replica_id router_id = worker_count + 1;
constexpr std::size_t cache_blocks = 8192;
constexpr std::size_t requests_in_flight = 4000;

struct setup {
  std::string policy = "cost";
  replica_id prefill_workers = 0;
  std::vector<std::size_t> tier_blocks{cache_blocks};  ///< The device's, then the host's and the disk's.
};

topology make_cluster(replica_id prefill_workers) {
  pb::Topology members;
  for (replica_id id = 1; id <= router_id; ++id) {
    auto& replica = *members.add_replicas();
    replica.set_id(id);
    replica.set_role(id <= prefill_workers ? pb::PREFILL : pb::DECODE);
    if (id == router_id)
      replica.set_role(pb::ROUTER);
    replica.set_node(pb::Role_Name(replica.role()));
    replica.set_state(pb::Replica::READY);
    replica.set_max_batch(64);
    replica.set_peer_pull(true);
    replica.mutable_kv_format()->set_block_size(block_tokens);
    replica.mutable_load()->set_total_blocks(8 * cache_blocks);
  }
  for (const auto& [from, to] : {std::pair{"ROUTER", "DECODE"}, {"ROUTER", "PREFILL"}, {"PREFILL", "DECODE"}}) {
    auto& edge = *members.add_edges();
    edge.set_from(from);
    edge.set_to(to);
  }
  return topology{std::move(members)};
}

/// Stands for a worker: it computes a prompt at once, and holds the sequence while later ones come.
struct worker {
  std::vector<std::pair<std::size_t, lru_cache>> tiers;  // With their sizes.
  backlog load;
  std::uint64_t batches = 0;

  pb::WorkerStatus status() const {
    pb::WorkerStatus result;
    *result.mutable_backlog() = to_proto(load);
    result.mutable_blocks()->set_number(batches);
    return result;
  }

  pb::WorkerStatus compute(sequence_id id, std::span<const block_hash> chain) {
    ++batches;
    auto result = status();
    result.add_arrived(id);
    for (std::size_t level = 0; level < tiers.size(); ++level) {
      auto& [size, cache] = tiers[level];
      const auto tier = static_cast<pb::Tier>(level);
      const auto kept = chain.first(std::min(chain.size(), size));
      auto change = cache.use(kept);
      *result.mutable_blocks()->add_events() = to_proto(block_run{false, std::move(change.evicted)}, tier);
      const auto stored = kept.subspan(change.hits);
      *result.mutable_blocks()->add_events() = to_proto(block_run{true, {stored.begin(), stored.end()}}, tier);
    }
    return result;
  }

  void hold(int tokens, int sign) {
    load += {.sequences = sign,
             .blocks = sign * tokens / static_cast<int>(block_tokens),
             .work = {.streams = 1.0 * sign, .stream_context = 1.0 * sign * tokens}};
  }
};

absl::Status run(const sim::trace& trace, const setup& chosen) {
  const auto& [policy_name, prefill_workers, tier_blocks] = chosen;
  pb::RouterSettings settings;
  settings.set_policy(policy_name);
  settings.set_overlap_weight(1);
  DYNAMO_ASSIGN_OR_RETURN(auto policy, make_routing_policy(settings, 1));
  const auto now = [] { return std::chrono::steady_clock::now(); };
  placer router{std::move(policy), now};
  router.on_topology(make_cluster(prefill_workers), router_id);
  auto& table = router.workers();
  std::vector<worker> workers(worker_count + 1);
  for (replica_id id = 1; id <= worker_count; ++id) {
    for (const auto size : tier_blocks)
      workers[id].tiers.emplace_back(size, lru_cache{size});
    table.on_status(id, workers[id].status(), now());
  }

  latencies decisions;
  latencies hashing;
  latencies both;
  std::deque<std::tuple<sequence_id, replica_id, int>> running;
  std::size_t blocks = 0;
  std::size_t hits = 0;
  std::size_t pulls = 0;
  sequence_id id = 0;
  for (const auto& request : trace.requests) {
    const auto prompt = prompt_of(trace, id);
    pb::Job job;
    job.mutable_sequence()->set_id(++id);
    job.mutable_sequence()->mutable_prompt()->Assign(prompt.begin(), prompt.end());
    job.mutable_sequence()->mutable_stop()->set_max_tokens(request.output_tokens);
    const auto started = now();
    DYNAMO_ASSIGN_OR_RETURN(const auto placed, router.place(job));
    const double taken_ms = to_milliseconds(now() - started);
    both.add(1000 * taken_ms);
    hashing.add(1000 * placed.routing.hashing_ms());
    decisions.add(1000 * (taken_ms - placed.routing.hashing_ms()));
    blocks += placed.routing.prompt_blocks();
    hits += placed.routing.overlap_blocks();
    pulls += placed.peer != 0 ? 1 : 0;

    const auto chain = chain_of(root_hash("", ""), prompt);
    workers[placed.decode].hold(static_cast<int>(prompt.size()), +1);
    for (const auto each : {placed.prefill, placed.decode}) {
      if (each != 0)
        table.on_status(each, workers[each].compute(id, chain), now());
      table.note_prefilled(each, id);
    }
    table.release(placed.prefill, id);
    running.emplace_back(id, placed.decode, prompt.size());
    if (running.size() > requests_in_flight) {
      const auto [ended, where, tokens] = running.front();
      running.pop_front();
      workers[where].hold(tokens, -1);
      table.on_status(where, workers[where].status(), now());
      table.release(where, ended);
    }
  }
  fmt::print("{}, {} decode and {} prefill workers{}: {:.1f}% of blocks on the device, {} pulls, {} blocks indexed\n",
             policy_name, worker_count - prefill_workers, prefill_workers,
             tier_blocks.size() > 1 ? " with host and disk tiers" : "",
             100.0 * static_cast<double>(hits) / static_cast<double>(blocks), pulls, table.index().size());
  fmt::print("  decision  {}\n  hashing   {}\n  together  {}\n", decisions.summary(), hashing.summary(),
             both.summary());
  return absl::OkStatus();
}

absl::Status run_all(const sim::trace& trace) {
  for (const auto* policy : {"cost", "dynamo", "product", "round-robin"})
    DYNAMO_RETURN_IF_ERROR(run(trace, {.policy = policy}));
  DYNAMO_RETURN_IF_ERROR(run(trace, {.prefill_workers = 200}));
  return run(trace, {.tier_blocks = {cache_blocks / 8, cache_blocks / 2, cache_blocks}});
}

}  // namespace
}  // namespace dynamo::bench

int main(int argc, char** argv) {
  return dynamo::bench::run_on_trace(argc, argv, dynamo::bench::run_all);
}
