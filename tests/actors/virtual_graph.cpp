#include "virtual_graph.hpp"

#include <algorithm>
#include <cstring>

#include "actors/encoder/encoder_node.hpp"
#include "actors/router/router.hpp"
#include "actors/sleeping_pool.hpp"
#include "actors/stage/stage_node.hpp"
#include "actors/worker/worker.hpp"
#include "engine/echo_executor.hpp"
#include "engine/sim/sim_engine.hpp"
#include "support/environment.hpp"
#include "transport/error.hpp"
#include "virtual_images.hpp"

namespace dynamo::test {

using namespace std::chrono_literals;

struct virtual_graph::replica {
  pb::Replica record;
  std::map<replica_id, std::pair<pb::Replica, int>> peers;  // With the epoch of the link as it knows it.
  std::map<replica_id, int> breaks_pending;
  topology members;
  std::shared_ptr<context> world;
  any_node logic;
  std::vector<std::span<std::byte>> memory;
  bool frozen = false;
  bool dead = false;

  std::byte* at(std::size_t offset) const {
    auto range = memory.begin();
    for (; offset >= range->size(); ++range)
      offset -= range->size();
    return &(*range)[offset];
  }
};

class virtual_graph::context final : public node_context {
public:
  context(virtual_graph& graph, replica& self) : graph_{graph}, self_{self} {}

  replica_id id() const override { return self_.record.id(); }
  time_point now() const override { return graph_.now_; }
  sequence_id fresh_id() override { return ++graph_.last_id_; }
  const topology& members() const override { return self_.members; }
  void send(replica_id to, pb::ToGateway message) override { enqueue(to, std::move(message)); }
  void send(replica_id to, pb::ToRouter message) override {
    if (graph_.on_status && message.has_status())
      graph_.on_status(*message.mutable_status());
    enqueue(to, std::move(message));
  }
  void send(replica_id to, pb::ToWorker message) override { enqueue(to, std::move(message)); }
  void post(std::function<void()> task) override { graph_.queues_[{id(), id()}].push_back(std::move(task)); }
  void post_after(time_point::duration delay, std::function<void()> task) override {
    graph_.timers_.emplace(now() + delay, [this, task] { post(task); });
  }
  void report_ready() override {
    if (self_.record.state() == pb::Replica::STARTING)
      graph_.set_state(id(), pb::Replica::READY);
  }
  void report_drained() override { graph_.kill(id()); }
  void report_failure(const absl::Status& cause) override { graph_.failures[id()] = cause; }

private:
  template <class Message>
  void enqueue(replica_id to, Message message) {
    const auto peer = self_.peers.find(to);
    if (peer == self_.peers.end() || peer->second.second != graph_.link_of(id(), to).epoch)
      return;
    message.mutable_header()->set_from(id());
    const auto receiver = std::get<std::shared_ptr<node<Message>>>(graph_.replicas_.at(to)->logic);
    graph_.queues_[{to, id()}].emplace_back([receiver, message]() mutable { receiver->receive(message); });
  }

  virtual_graph& graph_;
  replica& self_;
};

class virtual_graph::transport final : public bulk_transport {
public:
  transport(virtual_graph& graph, replica_id owner) : graph_{graph}, owner_{owner} {}

  absl::StatusOr<pb::MemoryHandle> add_reader(replica_id /*reader*/) override { return pb::MemoryHandle{}; }
  void remove_reader(replica_id /*reader*/) override {}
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

virtual_graph::options virtual_graph::routed_by(const std::string& policy) {
  options chosen;
  chosen.gateway.set_max_sequences(4096);
  chosen.gateway.set_max_attempts(3);
  chosen.gateway.set_failover_timeout_ms(60000);
  chosen.router.set_policy(policy);
  chosen.router.set_overlap_weight(1);
  chosen.router.set_max_queue(4096);
  chosen.router.set_queue_timeout_ms(600000);
  return chosen;
}

virtual_graph::virtual_graph(unsigned seed, options chosen) : random{seed}, options_{std::move(chosen)} {
  add_gateway();
  add_router();
}

virtual_graph::~virtual_graph() = default;

virtual_graph::replica& virtual_graph::add(pb::Role role) {
  const replica_id id = replicas_.size() + 1;
  auto& added = *(replicas_[id] = std::make_unique<replica>());
  added.record.set_id(id);
  added.record.set_role(role);
  added.record.set_node(pb::Role_Name(role));
  added.world = std::make_shared<context>(*this, added);
  return added;
}

replica_id virtual_graph::join(replica& added) {
  const auto id = added.record.id();
  for (const auto& [other, each] : replicas_)
    if (other != id && !each->dead)
      set_linked(id, other, true);
  return id;
}

replica_id virtual_graph::add_gateway() {
  auto& added = add(pb::GATEWAY);
  added.logic = std::make_shared<gateway_node>(added.world, options_.gateway);
  return join(added);
}

replica_id virtual_graph::add_router() {
  auto& added = add(pb::ROUTER);
  added.logic =
      std::make_shared<router>(added.world, options_.router, must(make_routing_policy(options_.router, random())));
  return join(added);
}

replica_id virtual_graph::add_stage() {
  auto& added = add(pb::STAGE);
  added.logic = std::make_shared<stage_node>(
      added.world, [](auto&...) { return absl::OkStatus(); }, std::map<std::string, std::filesystem::path>{}, 0ms,
      [world = added.world](std::function<void()> task) { world->post(std::move(task)); });
  return join(added);
}

pb::WorkerSettings virtual_graph::pool_of(int blocks, int block_size) {
  pb::WorkerSettings settings;
  settings.set_engine(pb::ECHO);
  settings.set_kv_cache_bytes(1024UL * blocks * block_size);
  settings.set_kv_dtype("f16");
  settings.set_block_size(block_size);
  settings.set_prefill_chunk(8);
  settings.set_max_batch(8);
  settings.set_kv_lease_ms(lease.count());
  settings.set_step_timeout_ms(60000);
  return settings;
}

pb::WorkerSettings virtual_graph::sim_of(int blocks) {
  auto settings = pool_of(blocks);
  settings.set_engine(pb::SIM);
  settings.set_prefill_chunk(0);
  settings.mutable_sim()->set_step_ms(5);
  settings.mutable_sim()->set_prefill_rate(1000);
  settings.mutable_sim()->set_decode_rate(10000);
  settings.mutable_sim()->set_transfer_rate(1 << 30);
  return settings;
}

replica_id virtual_graph::add_worker(pb::Role role, const pb::WorkerSettings& settings, const std::string& model,
                                     const std::string& node) {
  auto& added = add(role);
  if (!node.empty())
    added.record.set_node(node);
  const auto wanted = worker::options_for(settings);
  const sim_timer timer = std::bind_front(&node_context::post_after, added.world.get());
  const bool simulated = settings.engine() == pb::SIM;
  const auto timing = simulated ? must(timing_of(settings, {})) : worker_timing{};
  worker_hardware hardware{.device =
                               must(simulated ? make_sim_executor(timing, wanted, timer) : make_echo_executor(wanted))};
  if (simulated) {
    hardware.tiers = must(make_sim_tiers(settings, timing, hardware.device->info().kv, timer));
    hardware.transports = std::make_unique<rank_transports>(make_sim_transport(timing, timer));
  } else {
    // Copies have a queue of their own, as if they came from a replica 0.
    hardware.tiers = tiers.make(settings.tiers(), *hardware.device, [this, id = added.record.id()](auto task) {
      queues_[{id, 0}].push_back(std::move(task));
    });
    hardware.transports = std::make_unique<rank_transports>(std::make_unique<transport>(*this, added.record.id()));
  }
  added.memory = {hardware.device->kv_memory(), hardware.tiers.host_memory()};
  if (takes_images) {
    hardware.device = std::make_unique<seeing_executor>(std::move(hardware.device));
    auto tower =
        settings.encodes() ? std::make_unique<scripted_tower>(hardware.device->info(), timer, encoded) : nullptr;
    hardware.images = must(image_hardware::make(std::move(tower), settings, /*holds_values=*/true,
                                                added.memory[0].size() + added.memory[1].size()));
    added.memory.push_back(hardware.images.landing.range());
  }
  const auto logic = std::make_shared<worker>(added.world, settings, std::move(hardware));
  logic->describe(added.record);
  added.record.set_model(model);
  added.logic = logic;
  return join(added);
}

replica_id virtual_graph::add_encoder(const pb::WorkerSettings& settings) {
  auto& added = add(pb::ENCODE);
  const auto model = must(make_echo_executor(worker::options_for(settings)));
  const sim_timer timer = std::bind_front(&node_context::post_after, added.world.get());
  const auto make_transport = [&](std::span<std::byte> memory) -> std::unique_ptr<bulk_transport> {
    added.memory = {memory};
    return std::make_unique<transport>(*this, added.record.id());
  };
  added.logic = must(make_encoder(added.world, settings,
                                  {std::make_unique<scripted_tower>(model->info(), timer, encoded), make_transport},
                                  added.record));
  return join(added);
}

void virtual_graph::start() {
  const auto add_edge = [this](const std::string& from, const std::string& to) {
    edges_.emplace_back().set_from(from);
    edges_.back().set_to(to);
  };
  const auto has = [this](pb::Role role) {
    return std::ranges::any_of(replicas_, [role](const auto& entry) { return entry.second->record.role() == role; });
  };
  add_edge("GATEWAY", has(pb::STAGE) ? "STAGE" : "ROUTER");
  if (has(pb::STAGE))
    add_edge("STAGE", "ROUTER");
  for (const auto& [id, each] : replicas_)
    if (each->record.node() != pb::Role_Name(each->record.role()))
      add_edge("ROUTER", each->record.node());
  const bool splits = has(pb::PREFILL);
  if (splits) {
    add_edge("ROUTER", "PREFILL");
    add_edge("PREFILL", "DECODE");
  }
  if (!splits || options_.conditional)
    add_edge("ROUTER", "DECODE");
  run_for(0ms);
  linking_ = false;
  refresh_all();
  run_for(0ms);
}

void virtual_graph::refresh(replica& self) const {
  pb::Topology members;
  members.set_linking(linking_);
  members.mutable_edges()->Assign(edges_.begin(), edges_.end());
  for (const auto& [id, each] : replicas_) {
    if (const auto peer = self.peers.find(id); peer != self.peers.end())
      *members.add_replicas() = peer->second.first;
    else if (each.get() == &self)
      *members.add_replicas() = self.record;
    else if (!each->dead && each->record.state() != pb::Replica::DRAINING)
      *members.add_expected() = each->record;
  }
  for (const auto role : expected_) {
    auto& awaited = *members.add_expected();
    awaited.set_node(pb::Role_Name(role));
    awaited.set_role(role);
  }
  if (sleeping_) {
    pb::NodeSpec pool;
    pool.set_name("DECODE");
    pool.set_role(pb::DECODE);
    *members.add_expected() = sleeping_pool(pool);
    members.add_expected()->set_role(pb::PLANNER);
  }
  self.members = topology{std::move(members)};
  std::visit([](const auto& logic) { logic->on_topology(); }, self.logic);
}

void virtual_graph::refresh_all() {
  for (const auto& [id, each] : replicas_)
    if (!each->dead)
      queues_[{id, id}].emplace_back([this, self = each.get()] { refresh(*self); });
}

void virtual_graph::send_record(replica_id to, replica_id from) {
  queues_[{to, from}].emplace_back([this, to, record = replicas_.at(from)->record, epoch = link_of(to, from).epoch] {
    auto& self = *replicas_.at(to);
    self.peers[record.id()] = {record, epoch};
    refresh(self);
  });
}

void virtual_graph::set_state(replica_id id, pb::Replica::State state) {
  auto& self = *replicas_.at(id);
  self.record.set_state(state);
  queues_[{id, id}].emplace_back([this, &self] { refresh(self); });
  for (const auto& [other, each] : replicas_)
    if (other != id && link_of(id, other).up)
      send_record(other, id);
}

void virtual_graph::set_linked(replica_id a, replica_id b, bool linked) {
  auto& between = link_of(a, b);
  if (between.up == linked || (linked && (is_dead(a) || is_dead(b))))
    return;
  between = {linked, between.epoch + 1};
  for (const auto& [to, from] : {std::pair{a, b}, {b, a}}) {
    if (linked) {
      send_record(to, from);
      continue;
    }
    auto& queue = queues_[{to, from}];
    // An earlier break that has yet to be noticed stays in the queue.
    auto& kept = replicas_.at(to)->breaks_pending[from];
    if (kept == 0)
      queue.resize(random() % (queue.size() + 1));
    ++kept;
    queue.emplace_back([this, self = replicas_.at(to).get(), gone = from] {
      --self->breaks_pending[gone];
      self->peers.erase(gone);
      refresh(*self);
    });
  }
}

void virtual_graph::set_expected(pb::Role role, bool expected) {
  if (expected)
    expected_.insert(role);
  else
    expected_.erase(role);
  refresh_all();
}

void virtual_graph::set_sleeping(bool sleeping) {
  sleeping_ = sleeping;
  refresh_all();
}

const outcome& virtual_graph::submit(sequence_id id, const std::vector<token_id>& prompt) {
  return submit(make_sequence(id, prompt, static_cast<int>(prompt.size()) + 1));
}

const outcome& virtual_graph::submit(pb::Sequence sequence, replica_id through) {
  const auto id = sequence.id();
  auto& result = outcomes_[id];
  const auto observe = [&result](const pb::SequenceUpdate& update) {
    CHECK(result.finish == pb::UNFINISHED);
    result.add(update);
  };
  std::vector<std::shared_ptr<const std::string>> files;
  for (const auto& image : sequence.images())
    files.push_back(std::make_shared<std::string>(image.key()));
  if (const auto status = gateway(through).submit({{std::move(sequence), observe, files}}); !status.ok())
    observe(failed_update(id, status));
  return result;
}

gateway_node& virtual_graph::gateway(replica_id id) {
  return dynamic_cast<gateway_node&>(*std::get<0>(replicas_.at(id)->logic));
}

pb::Load virtual_graph::load(replica_id id) {
  return topology{gateway().topology()}.find(id)->load();
}

bool virtual_graph::is_idle() {
  const auto members = gateway().topology();
  return std::all_of(members.replicas().begin(), members.replicas().end(), [](const pb::Replica& each) {
    return each.load().active_requests() == 0 && each.load().used_blocks() == 0;
  });
}

bool virtual_graph::is_dead(replica_id id) const {
  return replicas_.at(id)->dead;
}

void virtual_graph::kill(replica_id id) {
  replicas_.at(id)->dead = true;
  for (const auto& [other, each] : replicas_)
    set_linked(id, other, false);
  refresh_all();
}

void virtual_graph::drain(replica_id id) {
  set_state(id, pb::Replica::DRAINING);
}

void virtual_graph::switch_role(replica_id id) {
  auto& record = replicas_.at(id)->record;
  record.set_role(record.role() == pb::DECODE ? pb::PREFILL : pb::DECODE);
  record.set_node(pb::Role_Name(record.role()));
  set_state(id, record.state());
}

void virtual_graph::set_frozen(replica_id id, bool frozen) {
  replicas_.at(id)->frozen = frozen;
}

bool virtual_graph::can_run(replica_id id) const {
  return !replicas_.at(id)->frozen && !replicas_.at(id)->dead;
}

bool virtual_graph::step() {
  std::erase_if(queues_, [this](const auto& entry) { return entry.second.empty() || is_dead(entry.first.first); });
  std::vector<std::deque<std::function<void()>>*> queues;
  for (auto& entry : queues_)
    if (can_run(entry.first.first))
      queues.push_back(&entry.second);
  std::vector<std::list<pending_read>::iterator> reads;
  for (auto pending = reads_.begin(); pending != reads_.end() && !reads_stall; ++pending)
    if (can_run(pending->reader) && can_run(pending->source))
      reads.push_back(pending);
  if (queues.empty() && reads.empty())
    return false;

  if (const auto drawn = random() % (queues.size() + reads.size()); drawn < queues.size()) {
    const auto task = std::move(queues[drawn]->front());
    queues[drawn]->pop_front();
    task();
  } else {
    const auto pending = reads[drawn - queues.size()];
    for (const auto& copy : pending->copies) {
      std::memcpy(replicas_[pending->reader]->at(copy.to), replicas_[pending->source]->at(copy.from), copy.bytes);
      bytes_read += copy.bytes;
    }
    pending->done(absl::OkStatus());
    reads_.erase(pending);
  }
  return true;
}

void virtual_graph::fire_timer() {
  const auto timer = timers_.extract(timers_.begin());
  now_ = timer.key();
  timer.mapped()();
}

void virtual_graph::run_until(const std::function<bool()>& condition) {
  const auto deadline = now_ + 1h;
  while (!condition()) {
    if (step())
      continue;
    REQUIRE((!timers_.empty() && now_ < deadline));
    fire_timer();
  }
}

void virtual_graph::run_for(std::chrono::milliseconds duration) {
  const auto end = now_ + duration;
  while (true) {
    while (step()) {
    }
    if (timers_.empty() || timers_.begin()->first > end)
      break;
    fire_timer();
  }
  now_ = end;
}

}  // namespace dynamo::test
