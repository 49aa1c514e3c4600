#include "actors/router/placer.hpp"

#include <array>

#include "actors/worker_status.hpp"
#include "support/environment.hpp"
#include "support/sequences.hpp"

namespace dynamo::test {
namespace {

constexpr int block_size = 16;
constexpr int prompt_blocks = 100;

/// A placer whose workers, numbered from 1, say only what a test has them say. Every job has the same prompt.
class cluster {
public:
  explicit cluster(int workers, const std::string& policy = "cost")
      : placer_{policy_of(policy), [] { return time_point{}; }} {
    for (int id = 1; id <= workers + 1; ++id) {
      auto& replica = *members_.add_replicas();
      replica.set_id(id);
      replica.set_role(id <= workers ? pb::DECODE : pb::ROUTER);
      replica.set_state(pb::Replica::READY);
      replica.set_max_batch(4);
      replica.set_peer_pull(true);
      replica.mutable_kv_format()->set_block_size(block_size);
      replica.mutable_load()->set_total_blocks(10000);
    }
    for (const auto& [from, to] : {std::pair{"ROUTER", "DECODE"}, {"ROUTER", "PREFILL"}, {"PREFILL", "DECODE"}}) {
      auto& edge = *members_.add_edges();
      edge.set_from(from);
      edge.set_to(to);
    }
    change(1, [](pb::Replica&) {});
    for (int id = 1; id <= workers; ++id)
      report(id, [](pb::WorkerStatus& status) { status.mutable_backlog()->set_free_blocks(10000); });
  }

  void change(replica_id id, const std::function<void(pb::Replica&)>& edit) {
    edit(*members_.mutable_replicas(static_cast<int>(id) - 1));
    for (auto& replica : *members_.mutable_replicas())
      replica.set_node(pb::Role_Name(replica.role()));
    placer_.on_topology(topology{members_}, members_.replicas_size());
  }

  /// Before a `change`.
  void drop_edge_around_prefill() { members_.mutable_edges()->DeleteSubrange(0, 1); }

  /// Sends the worker's last status again, with changes.
  void report(replica_id id, const std::function<void(pb::WorkerStatus&)>& edit) {
    auto& status = statuses_[id];
    edit(status);
    status.mutable_blocks()->set_number(status.blocks().number() + (status.blocks().events().empty() ? 0 : 1));
    placer_.workers().on_status(id, status, now_ += std::chrono::seconds{1});
    status.mutable_blocks()->clear_events();
    status.mutable_blocks()->clear_snapshot();
  }

  void store(replica_id id, pb::Tier tier, int first, int end, const std::string& salt = {}) {
    const auto tokens = counting(end * block_size);
    block_run run{.stored = true};
    auto hash = root_hash("", salt);
    for (int block = 0; block < end; ++block) {
      hash = child_hash(hash, std::span{tokens}.subspan(1UL * block * block_size, block_size));
      if (block >= first)
        run.hashes.push_back(hash);
    }
    report(id, [&](pb::WorkerStatus& status) { *status.mutable_blocks()->add_events() = to_proto(run, tier); });
  }

  void set_streams(replica_id id, int streams, double leaving = 0) {
    report(id, [&](pb::WorkerStatus& status) {
      auto& load = *status.mutable_backlog();
      load.set_sequences(streams);
      load.set_streams(streams);
      load.set_blocks(10 * streams);
      load.set_leaving(leaving);
    });
  }

  pb::Job job(replica_id pinned = 0, double priority = 0) {
    pb::Job result;
    auto& sequence = *result.mutable_sequence() = make_sequence(++last_id_, counting(prompt_blocks * block_size + 1));
    sequence.set_explain_routing(true);
    sequence.set_pinned_decode_worker(pinned);
    sequence.mutable_hints()->set_priority(priority);
    return result;
  }

  absl::StatusOr<placement> place(const pb::Job& job, std::uint64_t passes = 0) {
    return placer_.place(job, job.sequence().id(), passes);
  }

  /// Leaves nothing booked.
  placement ask(const pb::Job& job) {
    auto placed = must(place(job));
    for (const auto worker : {placed.prefill, placed.decode})
      placer_.workers().release(worker, job.sequence().id());
    return placed;
  }
  placement ask(replica_id pinned = 0) { return ask(job(pinned)); }

  const backlog& load(replica_id id) { return placer_.workers().views()[placer_.workers().slot_of(id)].load; }

private:
  static std::unique_ptr<routing_policy> policy_of(const std::string& name) {
    pb::RouterSettings settings;
    settings.set_policy(name);
    settings.set_overlap_weight(1);
    return must(make_routing_policy(settings, 1));
  }

  pb::Topology members_;
  placer placer_;
  std::map<replica_id, pb::WorkerStatus> statuses_;
  time_point now_;
  sequence_id last_id_ = 0;
};

/// Device, host, disk and peer.
using sources = std::array<std::uint32_t, 4>;

sources sources_of(const placement& placed, int place) {
  const auto& each = placed.routing.candidates(place);
  return {each.overlap_blocks(), each.host_blocks(), each.disk_blocks(), each.peer_blocks()};
}

double cost_of(const placement& placed, int place) {
  return placed.routing.candidates(place).cost();
}

void stop_pulling(pb::Replica& worker) {
  worker.set_peer_pull(false);
}

}  // namespace

TEST_CASE("a candidate shows its blocks by tier, and a snapshot replaces those of all tiers") {
  cluster graph{2};
  graph.store(1, pb::DEVICE, 0, 10);
  graph.store(1, pb::HOST, 5, 30);
  graph.store(1, pb::DISK, 20, 60);
  graph.store(2, pb::OBJECT, 0, 100);
  const auto placed = graph.ask();
  CHECK(sources_of(placed, 0) == sources{10, 20, 30, 0});
  CHECK(sources_of(placed, 1) == sources{0, 0, 0, 60});
  graph.report(1, [](pb::WorkerStatus& status) { status.mutable_blocks()->set_snapshot(true); });
  graph.store(1, pb::DISK, 0, 7);
  CHECK(sources_of(graph.ask(), 0) == sources{0, 0, 7, 0});
}

TEST_CASE("policies that look at the cache prefer a device to a host, a host to a disk, and that to nothing") {
  for (const std::string policy : {"cost", "dynamo", "product"}) {
    CAPTURE(policy);
    cluster graph{4, policy};
    graph.store(2, pb::DISK, 0, 100);
    graph.store(3, pb::HOST, 0, 100);
    graph.store(4, pb::DEVICE, 0, 100);
    graph.change(1, stop_pulling);
    const auto placed = graph.ask();
    for (int place = 1; place < 4; ++place)
      CHECK(cost_of(placed, place) < cost_of(placed, place - 1));
    if (policy == "dynamo") {
      CHECK(cost_of(placed, 0) - cost_of(placed, 1) == 25);
      CHECK(cost_of(placed, 0) - cost_of(placed, 2) == 75);
    }
  }
}

TEST_CASE("a prefill worker in the decode worker's NVLink domain wins, unless another is far cheaper") {
  cluster graph{3};
  graph.drop_edge_around_prefill();
  for (const replica_id id : {1, 2, 3}) {
    graph.change(id, [id](pb::Replica& worker) {
      worker.set_role(id < 3 ? pb::PREFILL : pb::DECODE);
      stop_pulling(worker);
      auto& label = *worker.add_labels();
      label.set_name("nvlink");
      label.set_value(id == 1 ? "far" : "near");
    });
  }
  const auto prefill_worker = [&] {
    auto job = graph.job();
    job.mutable_sequence()->set_pinned_decode_worker(3);
    return graph.ask(job).prefill;
  };
  graph.store(1, pb::DEVICE, 0, 20);
  CHECK(prefill_worker() == 2);
  graph.store(1, pb::DEVICE, 20, 95);
  CHECK(prefill_worker() == 1);
}

TEST_CASE("a tier is priced and booked as measured, and never above computing") {
  cluster graph{2};
  graph.change(2, stop_pulling);
  graph.store(1, pb::DISK, 0, 100);
  const auto measure = [&](double seconds) {
    graph.report(1, [&](pb::WorkerStatus& status) { status.mutable_costs()->set_disk_token(seconds); });
    return graph.ask();
  };
  const auto fast = measure(1e-5);
  CHECK(cost_of(measure(2e-5), 0) - cost_of(fast, 0) == doctest::Approx{1600 * 1e-5});
  must(graph.place(graph.job(1)));
  CHECK(graph.load(1).work.prompt_tokens == 1);

  cluster slow{2};
  slow.change(2, stop_pulling);
  slow.store(1, pb::DISK, 0, 100);
  slow.report(1, [](pb::WorkerStatus& status) { status.mutable_costs()->set_disk_token(1); });
  const auto placed = slow.ask();
  CHECK(cost_of(placed, 0) == cost_of(placed, 1));
  must(slow.place(slow.job(1)));
  CHECK(slow.load(1).work.prompt_tokens == 1601);
}

TEST_CASE("under every policy a worker is told of a peer that holds enough more") {
  for (const std::string policy : {"cost", "dynamo", "product", "least-loaded", "round-robin", "random"}) {
    CAPTURE(policy);
    cluster graph{2, policy};
    graph.store(1, pb::DEVICE, 0, 10);
    graph.store(2, pb::HOST, 0, 13);
    CHECK(graph.ask(1).peer == 0);
    graph.store(2, pb::DISK, 13, 14);
    const auto placed = graph.ask(1);
    CHECK(placed.peer == 2);
    CHECK(placed.peer_blocks == 14);
    CHECK(graph.ask(2).peer == 0);
    graph.change(1, stop_pulling);
    CHECK(graph.ask(1).peer == 0);
  }
}

TEST_CASE("a lender has the same model and KV format, in any role, and is not one to avoid") {
  cluster graph{3};
  graph.store(2, pb::DEVICE, 0, 90);
  graph.store(3, pb::DEVICE, 0, 50);
  graph.change(2, [](pb::Replica& worker) {
    worker.set_role(pb::PREFILL);
    worker.set_state(pb::Replica::DRAINING);
    worker.set_peer_pull(false);
  });
  CHECK(graph.ask(1).peer == 2);
  auto job = graph.job(1);
  job.add_avoid(2);
  CHECK(graph.ask(job).peer == 3);
  graph.change(2, [](pb::Replica& worker) { worker.mutable_kv_format()->set_dtype("other"); });
  CHECK(graph.ask(1).peer == 3);
  graph.change(3, [](pb::Replica& worker) { worker.set_model("other"); });
  CHECK(graph.ask(1).peer == 0);
}

TEST_CASE("it is the prefill worker that pulls, even from its decode worker") {
  cluster graph{2};
  graph.change(1, [](pb::Replica& worker) { worker.set_role(pb::PREFILL); });
  graph.store(2, pb::DEVICE, 0, 50);
  auto job = graph.job();
  job.mutable_sequence()->set_pinned_prefill_worker(1);
  const auto placed = must(graph.place(job));
  CHECK(placed.peer == 2);
  CHECK(graph.load(1).work.prompt_tokens == 50 * block_size + 1);
}

TEST_CASE("lenders with nearer tiers are preferred, equals take turns, and a prompt under way is not lent") {
  cluster graph{5};
  must(graph.place(graph.job(5)));
  CHECK(graph.ask(1).peer == 0);
  graph.store(2, pb::DISK, 0, 52);
  CHECK(graph.ask(1).peer == 2);
  graph.store(3, pb::HOST, 0, 50);
  CHECK(graph.ask(1).peer == 3);
  graph.store(4, pb::DEVICE, 0, 50);
  graph.store(5, pb::DEVICE, 0, 50);
  for (const replica_id expected : {4, 5, 4, 5})
    CHECK(graph.ask(1).peer == expected);
}

TEST_CASE("the cost keeps a prompt on its holder until that is busy, and longer if a copy would evict") {
  cluster graph{2};
  graph.store(1, pb::DEVICE, 0, 100);
  graph.store(2, pb::DEVICE, 0, 100, "another prompt");
  const auto queue_on_holder = [&](int tokens) {
    graph.report(1, [&](pb::WorkerStatus& status) { status.mutable_backlog()->set_prompt_tokens(tokens); });
  };
  for (int i = 0; i < 3; ++i)
    CHECK(graph.ask().decode == 1);
  queue_on_holder(300);
  CHECK(graph.ask().peer == 1);
  graph.report(2, [](pb::WorkerStatus& status) { status.mutable_backlog()->set_free_blocks(0); });
  CHECK(graph.ask().decode == 1);
  queue_on_holder(1200);
  CHECK(graph.ask().peer == 1);
  graph.report(2, [](pb::WorkerStatus& status) { status.mutable_costs()->set_peer_token(1); });
  CHECK(graph.ask().decode == 1);
}

TEST_CASE("a salt keeps a prefix from other tenants in every tier, and no peer is named for it") {
  for (const auto tier : {pb::DEVICE, pb::HOST, pb::DISK}) {
    cluster graph{2};
    graph.store(1, tier, 0, 100, "tenant");
    for (const std::string salt : {"", "other", "tenant"}) {
      CAPTURE(salt);
      const auto ask = [&](replica_id worker) {
        auto job = graph.job(worker);
        job.mutable_sequence()->set_cache_salt(salt);
        return graph.ask(job);
      };
      sources expected{};
      expected.at(tier) = salt == "tenant" ? 100 : 0;
      CHECK(sources_of(ask(1), 0) == expected);
      CHECK(ask(2).peer == (salt == "tenant" ? 1 : 0));
    }
  }
}

TEST_CASE("an urgent job goes to a worker that is full of less urgent work, up to twice its batch") {
  cluster graph{1};
  for (int i = 0; i < 4; ++i)
    must(graph.place(graph.job()));
  CHECK(absl::IsResourceExhausted(graph.place(graph.job()).status()));
  for (int i = 0; i < 4; ++i)
    CHECK(graph.place(graph.job(0, 1)).ok());
  CHECK(absl::IsResourceExhausted(graph.place(graph.job(0, 1)).status()));
  CHECK(absl::IsResourceExhausted(graph.place(graph.job(0, 2)).status()));
}

TEST_CASE("an urgent job takes the blocks of less urgent work, and out of turn only of older work") {
  cluster graph{1};
  graph.change(1, [](pb::Replica& worker) { worker.mutable_load()->set_total_blocks(120); });
  graph.job();
  auto running = graph.job();
  running.mutable_sequence()->set_cache_salt("apart");
  must(graph.place(running));
  const auto later = graph.job();
  CHECK_FALSE(graph.place(later).ok());
  CHECK_FALSE(graph.place(graph.job(0, 1), 1).ok());
  CHECK(graph.place(graph.job(0, 1), later.sequence().id()).ok());
}

TEST_CASE("less urgent prompts do not drive an urgent job from its cache") {
  cluster graph{2};
  graph.store(1, pb::DEVICE, 0, 100);
  graph.change(2, stop_pulling);
  for (const std::string salt : {"a", "b", "c"}) {
    auto flood = graph.job(1);
    flood.mutable_sequence()->set_cache_salt(salt);
    flood.mutable_sequence()->mutable_stop()->set_max_tokens(1);
    must(graph.place(flood));
  }
  const auto ask = [&](double priority) {
    auto job = graph.job(0, priority);
    job.mutable_sequence()->mutable_stop()->set_max_tokens(10);
    return graph.ask(job).decode;
  };
  CHECK(ask(0) == 2);
  CHECK(ask(1) == 1);
}

TEST_CASE("an idle job goes where the next turn would, or nowhere, and is no load") {
  cluster graph{2};
  graph.store(1, pb::DEVICE, 0, 100);
  graph.change(1, [](pb::Replica& worker) { worker.set_max_batch(1); });
  graph.change(2, stop_pulling);
  auto job = graph.job();
  job.mutable_sequence()->mutable_hints()->set_idle(true);
  CHECK(must(graph.place(job)).decode == 1);
  CHECK(graph.load(1).sequences == 0);
  graph.set_streams(1, 1);
  CHECK(absl::IsResourceExhausted(graph.place(job).status()));
}

TEST_CASE("a long expected output leaves a cache for a worker of its own, and a short one stays") {
  cluster graph{2};
  graph.store(1, pb::DEVICE, 0, 100);
  graph.change(2, stop_pulling);
  graph.set_streams(1, 3);
  for (const int tokens : {5, 5000}) {
    auto job = graph.job();
    job.mutable_sequence()->mutable_hints()->set_expected_output(tokens);
    CHECK(graph.ask(job).decode == (tokens == 5 ? 1 : 2));
  }
}

TEST_CASE("streams that are near their expected end count for less") {
  for (const std::string policy : {"cost", "dynamo"}) {
    cluster graph{2, policy};
    graph.set_streams(1, 2);
    graph.set_streams(2, 3);
    CHECK(graph.ask().decode == 1);
    graph.set_streams(2, 3, 2.7);
    auto job = graph.job();
    job.mutable_sequence()->mutable_hints()->set_expected_output(5000);
    CHECK(graph.ask(job).decode == 2);
  }
}

}  // namespace dynamo::test
