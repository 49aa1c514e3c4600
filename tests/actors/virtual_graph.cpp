#include "virtual_graph.hpp"

#include <algorithm>
#include <cstring>

#include "actors/router/router.hpp"
#include "engine/echo_executor.hpp"
#include "support/environment.hpp"
#include "transport/error.hpp"

namespace dynamo::test {

using namespace std::chrono_literals;

struct virtual_graph::replica {
  pb::Replica record;
  topology members;
  std::shared_ptr<context> world;
  any_node logic;
  std::span<std::byte> memory;
  bool frozen = false;
  bool dead = false;
};

class virtual_graph::context final : public node_context {
public:
  context(virtual_graph& graph, replica& self) : graph_{graph}, self_{self} {}

  replica_id id() const override { return self_.record.id(); }
  time_point now() const override { return graph_.now_; }
  sequence_id fresh_id() override { return ++graph_.last_id_; }
  const topology& members() const override { return self_.members; }
  void send(replica_id to, pb::ToGateway message) override { enqueue(to, std::move(message)); }
  void send(replica_id to, pb::ToRouter message) override { enqueue(to, std::move(message)); }
  void send(replica_id to, pb::ToWorker message) override { enqueue(to, std::move(message)); }
  void post(std::function<void()> task) override { graph_.queues_[{id(), id()}].emplace_back(0, std::move(task)); }
  void post_after(time_point::duration delay, std::function<void()> task) override {
    graph_.timers_.emplace(now() + delay, [this, task] { post(task); });
  }
  void report_ready() override { self_.record.set_state(pb::Replica::READY); }
  void report_drained() override { graph_.kill(id()); }
  void report_failure(const absl::Status& cause) override { graph_.failures[id()] = cause; }

private:
  template <class Message>
  void enqueue(replica_id to, Message message) {
    if (!members().has(to))
      return;
    message.mutable_header()->set_from(id());
    const auto receiver = std::get<std::shared_ptr<node<Message>>>(graph_.replicas_.at(to)->logic);
    graph_.queues_[{to, id()}].emplace_back(members().proto().version(),
                                            [receiver, message]() mutable { receiver->receive(message); });
  }

  virtual_graph& graph_;
  replica& self_;
};

class virtual_graph::transport final : public bulk_transport {
public:
  transport(virtual_graph& graph, replica_id owner) : graph_{graph}, owner_{owner} {}

  const pb::MemoryHandle& handle() const override { return pb::MemoryHandle::default_instance(); }
  void add_peer(replica_id /*peer*/, const pb::MemoryHandle& /*memory*/) override {}
  void remove_peer(replica_id peer) override { abort_reads(peer); }
  void read(replica_id peer, std::vector<bulk_copy> copies, completion done) override {
    graph_.reads_.push_back({owner_, peer, std::move(copies), std::move(done)});
  }
  void abort_reads(replica_id peer) override {
    std::erase_if(graph_.reads_, [&](const pending_read& pending) {
      const bool aborted = pending.reader == owner_ && pending.source == peer;
      if (aborted)
        pending.done(absl::AbortedError("aborted"));
      return aborted;
    });
  }

private:
  virtual_graph& graph_;
  replica_id owner_;
};

virtual_graph::virtual_graph(unsigned seed, std::size_t max_sequences) : random{seed} {
  auto& front = add(gateway_id, pb::GATEWAY);
  front.logic = gateway_ = std::make_shared<gateway_node>(front.world, max_sequences);
  auto& middle = add(router_id, pb::ROUTER);
  middle.logic = std::make_shared<router>(middle.world, must(make_routing_policy("least-loaded")));
}

virtual_graph::~virtual_graph() = default;

virtual_graph::replica& virtual_graph::add(replica_id id, pb::Role role) {
  auto& added = *(replicas_[id] = std::make_unique<replica>());
  added.record.set_id(id);
  added.record.set_role(role);
  added.record.set_node(pb::Role_Name(role));
  added.world = std::make_shared<context>(*this, added);
  return added;
}

pb::WorkerSettings virtual_graph::pool_of(int blocks, int block_size) {
  pb::WorkerSettings settings;
  settings.set_kv_cache_bytes(1024UL * blocks * block_size);
  settings.set_block_size(block_size);
  settings.set_prefill_chunk(8);
  settings.set_max_batch(8);
  settings.set_kv_lease_ms(lease.count());
  return settings;
}

replica_id virtual_graph::add_worker(pb::Role role, const pb::WorkerSettings& settings) {
  const replica_id id = replicas_.size() + 1;
  auto& added = add(id, role);
  auto device = must(make_echo_executor(worker::options_for(settings)));
  added.memory = device->kv_memory();
  const auto logic =
      std::make_shared<worker>(added.world, settings, std::move(device), std::make_unique<transport>(*this, id));
  *added.record.mutable_kv_format() = logic->kv_format();
  *added.record.mutable_load() = logic->load();
  added.logic = logic;
  return id;
}

void virtual_graph::start() {
  std::vector<std::string> chain{"GATEWAY", "ROUTER", "DECODE"};
  if (std::ranges::any_of(replicas_, [](const auto& entry) { return entry.second->record.role() == pb::PREFILL; }))
    chain.insert(chain.end() - 1, "PREFILL");
  for (std::size_t i = 1; i < chain.size(); ++i) {
    auto& edge = *members_.add_edges();
    edge.set_from(chain[i - 1]);
    edge.set_to(chain[i]);
  }
  for (int round = 0; round < 2; ++round) {
    publish();
    run_for(0ms);
  }
}

void virtual_graph::publish() {
  members_.set_version(members_.version() + 1);
  members_.clear_replicas();
  for (const auto& [id, each] : replicas_)
    if (!each->dead)
      *members_.add_replicas() = each->record;
  for (const auto& [id, each] : replicas_)
    queues_[{id, 0}].emplace_back(0, [self = each.get(), members = members_] {
      self->members = topology{members};
      std::visit([](const auto& logic) { logic->on_topology(); }, self->logic);
    });
}

const outcome& virtual_graph::submit(sequence_id id, const std::vector<token_id>& prompt) {
  auto& result = outcomes_[id];
  const auto observe = [&result](const pb::SequenceUpdate& update) {
    CHECK(result.finish == pb::UNFINISHED);
    result.add(update);
  };
  if (const auto status = gateway_->submit({{make_sequence(id, prompt, static_cast<int>(prompt.size()) + 1), observe}});
      !status.ok())
    observe(failed_update(id, status));
  return result;
}

pb::Load virtual_graph::load(replica_id id) const {
  return topology{gateway_->topology()}.find(id)->load();
}

bool virtual_graph::is_idle() const {
  const auto members = gateway_->topology();
  return std::all_of(members.replicas().begin(), members.replicas().end(), [](const pb::Replica& each) {
    return each.load().active_requests() == 0 && each.load().used_blocks() == 0;
  });
}

void virtual_graph::kill(replica_id id) {
  replicas_.at(id)->dead = true;
  publish();
}

void virtual_graph::set_frozen(replica_id id, bool frozen) {
  replicas_.at(id)->frozen = frozen;
}

bool virtual_graph::can_run(replica_id id) const {
  return !replicas_.at(id)->frozen && !replicas_.at(id)->dead;
}

bool virtual_graph::step() {
  std::vector<std::function<void()>> due;
  for (auto& entry : queues_) {
    const auto to = entry.first.first;
    if (!entry.second.empty() && can_run(to) && entry.second.front().first <= replicas_[to]->members.proto().version())
      due.emplace_back([&queue = entry.second] {
        const auto task = std::move(queue.front().second);
        queue.pop_front();
        task();
      });
  }
  for (auto pending = reads_.begin(); pending != reads_.end() && !reads_stall; ++pending) {
    if (can_run(pending->reader) && can_run(pending->source))
      due.emplace_back([this, pending] {
        for (const auto& copy : pending->copies) {
          std::memcpy(&replicas_[pending->reader]->memory[copy.to], &replicas_[pending->source]->memory[copy.from],
                      copy.bytes);
          bytes_read += copy.bytes;
        }
        pending->done(absl::OkStatus());
        reads_.erase(pending);
      });
  }
  if (!due.empty())
    due[random() % due.size()]();
  return !due.empty();
}

void virtual_graph::run_until(const std::function<bool()>& condition) {
  while (!condition())
    REQUIRE(step());
}

void virtual_graph::run_for(std::chrono::milliseconds duration) {
  const auto end = now_ + duration;
  while (true) {
    while (step()) {
    }
    if (timers_.empty() || timers_.begin()->first > end)
      break;
    const auto timer = timers_.extract(timers_.begin());
    now_ = timer.key();
    timer.mapped()();
  }
  now_ = end;
}

}  // namespace dynamo::test
