#include "actors/actor_host.hpp"

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>
#include <spdlog/spdlog.h>

#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/allowed_unsafe_message_type.hpp>
#include <caf/io/middleman.hpp>
#include <caf/meta/load_callback.hpp>
#include <caf/scoped_actor.hpp>
#include <caf/send.hpp>
#include <caf/typed_event_based_actor.hpp>
#include <concepts>
#include <mutex>
#include <utility>
#include <vector>

#include "transport/error.hpp"

namespace dynamo {

namespace pb {

/// How CAF serialises any Protobuf message.
template <class Inspector, std::derived_from<google::protobuf::MessageLite> Message>
typename Inspector::result_type inspect(Inspector& visit, Message& message) {
  std::string bytes;
  if constexpr (Inspector::reads_state) {
    bytes = message.SerializeAsString();
    return visit(bytes);
  } else {
    return visit(bytes, caf::meta::load_callback([&]() -> caf::error {
                   return message.ParseFromString(bytes) ? caf::error{} : caf::sec::invalid_argument;
                 }));
  }
}

}  // namespace pb

struct local_task {
  std::function<void()> run;
};

}  // namespace dynamo

CAF_ALLOW_UNSAFE_MESSAGE_TYPE(dynamo::local_task)

namespace dynamo {
namespace {

constexpr auto loopback = "127.0.0.1";

/// An actor as its peers see it.
template <class Message>
using peer_actor = caf::typed_actor<
    // Its envelope from messages.proto.
    caf::reacts_to<Message>,
    // The id and handle of a peer that has connected to it.
    caf::reacts_to<caf::join_atom, replica_id, caf::strong_actor_ptr>>;

template <class Message>
using local_actor = typename peer_actor<Message>::template extend<caf::reacts_to<local_task>>;

/// For the messages that every kind of actor takes.
template <class... Content>
void send_to_any(const caf::strong_actor_ptr& to, Content&&... content) {
  caf::anon_send(caf::actor_cast<caf::actor>(to), std::forward<Content>(content)...);
}

/// What lies between an actor's mailbox and its node.
class shell final : public node_context {
public:
  shell(replica_id id, actor_host::event_sink events) : id_{id}, events_{std::move(events)} {}

  replica_id id() const override { return id_; }
  time_point now() const override { return std::chrono::steady_clock::now(); }
  sequence_id fresh_id() override { return random_id(); }
  const topology& members() const override { return members_; }

  void send(replica_id to, pb::ToGateway message) override { send_envelope(to, std::move(message)); }
  void send(replica_id to, pb::ToRouter message) override { send_envelope(to, std::move(message)); }
  void send(replica_id to, pb::ToWorker message) override { send_envelope(to, std::move(message)); }

  void post(std::function<void()> task) override {
    const std::lock_guard lock{mutex_};
    if (self_)
      send_to_any(self_, local_task{std::move(task)});
  }

  void post_after(time_point::duration delay, std::function<void()> task) override { delay_(delay, std::move(task)); }

  void report_ready() override {
    pb::ToSupervisor event;
    event.set_ready(true);
    events_(std::move(event));
  }

  void report_drained() override {
    pb::ToSupervisor event;
    event.set_drained(true);
    events_(std::move(event));
  }

  void report_failure(const absl::Status& cause) override {
    pb::ToSupervisor event;
    *event.mutable_failed() = to_proto(cause);
    events_(std::move(event));
  }

  /// Sets the actor that `post` reaches, and returns the one before.
  caf::strong_actor_ptr bind(caf::strong_actor_ptr self) {
    const std::lock_guard lock{mutex_};
    return std::exchange(self_, std::move(self));
  }

  template <class Message>
  typename local_actor<Message>::behavior_type behavior(typename local_actor<Message>::pointer self,
                                                        node<Message>& logic) {
    on_topology_ = [&logic] { logic.on_topology(); };
    delay_ = [self](time_point::duration delay, std::function<void()> task) {
      self->delayed_anon_send(self, delay, local_task{std::move(task)});
    };
    self->set_exception_handler([this](std::exception_ptr& thrown) -> caf::error {
      report_failure(describe(thrown));
      return caf::sec::runtime_error;
    });
    return {
        [this, &logic](Message& message) { deliver(logic, message); },
        [this](caf::join_atom, replica_id sender, caf::strong_actor_ptr& handle) { meet(sender, std::move(handle)); },
        [](local_task& task) { task.run(); },
    };
  }

  void meet(replica_id id, caf::strong_actor_ptr handle) {
    auto& met = peers_[id];
    met.handle = std::move(handle);
    for (const auto& send_held : std::exchange(met.held, {}))
      send_held(met.handle);
  }

  void set_members(const pb::Topology& members) {
    const auto before = std::exchange(members_, topology{members});
    for (const auto& replica : before.proto().replicas())
      if (!members_.has(replica.id()))
        peers_.erase(replica.id());
    on_topology_();
    for (const auto& deliver_early : std::exchange(early_, {}))
      deliver_early();
  }

  /// Drops the handles, which must not outlive their actor system. The actor has ended.
  void forget_peers() {
    peers_.clear();
    early_.clear();
  }

private:
  struct peer {
    caf::strong_actor_ptr handle;
    std::vector<std::function<void(const caf::strong_actor_ptr&)>> held;  // Until it has connected to us.
  };

  static absl::Status describe(const std::exception_ptr& thrown) {
    try {
      std::rethrow_exception(thrown);
    } catch (const std::exception& error) {
      return absl::InternalError(error.what());
    } catch (...) {
      return absl::InternalError("an unknown exception");
    }
  }

  template <class Message>
  void deliver(node<Message>& logic, Message& message) {
    if (message.header().topology_version() > members_.proto().version())
      early_.emplace_back([this, &logic, held = std::move(message)]() mutable { deliver(logic, held); });
    else
      logic.receive(message);
  }

  template <class Message>
  void send_envelope(replica_id to, Message message) {
    message.mutable_header()->set_from(id_);
    message.mutable_header()->set_topology_version(members_.proto().version());
    auto send_to = [envelope = std::move(message)](const caf::strong_actor_ptr& handle) mutable {
      caf::anon_send(caf::actor_cast<peer_actor<Message>>(handle), std::move(envelope));
    };
    if (const auto found = peers_.find(to); found != peers_.end() && found->second.handle)
      send_to(found->second.handle);
    else if (members_.has(to))
      peers_[to].held.emplace_back(std::move(send_to));
  }

  replica_id id_;
  actor_host::event_sink events_;
  std::mutex mutex_;
  caf::strong_actor_ptr self_;

  // The rest belongs to the actor.
  topology members_;
  absl::flat_hash_map<replica_id, peer> peers_;
  std::vector<std::function<void()>> early_;  // Messages that are ahead of our topology.
  std::function<void()> on_topology_;
  std::function<void(time_point::duration, std::function<void()>)> delay_;
};

struct system_config : caf::actor_system_config {
  system_config(bool networked, std::size_t blocking_replicas) {
    // The default policy polls for work, which takes a quarter of a core from the forward pass.
    set("scheduler.policy", caf::atom("sharing"));
    // Not detached actors: CAF waits for ever at shutdown if a message in flight still names one.
    set("scheduler.max-threads", 2 + blocking_replicas);
    add_message_type<pb::ToGateway>("dynamo.ToGateway");
    add_message_type<pb::ToRouter>("dynamo.ToRouter");
    add_message_type<pb::ToWorker>("dynamo.ToWorker");
    if (networked) {
      load<caf::io::middleman>();
      set("middleman.workers", std::size_t{0});  // Our messages are small: a thread for parsing them only adds delay.
    }
  }
};

}  // namespace

struct actor_host::state {
  struct replica {
    std::shared_ptr<shell> context;
    any_node logic;
    caf::strong_actor_ptr actor;
    absl::flat_hash_set<replica_id> met;
    bool listed = false;  // A topology has named it.
  };

  state(bool is_networked, std::size_t blocking_replicas)
      : networked{is_networked}, config{is_networked, blocking_replicas}, system{config} {}

  template <class Message>
  absl::StatusOr<std::uint16_t> spawn(replica& added, node<Message>& logic) {
    // Given no arguments for the body, CAF dereferences a null pointer to them.
    const auto body = [&logic](typename local_actor<Message>::pointer self, const std::shared_ptr<shell>& context) {
      return context->behavior(self, logic);
    };
    const peer_actor<Message> actor = system.spawn(body, added.context);
    added.actor = caf::actor_cast<caf::strong_actor_ptr>(actor);
    added.context->bind(added.actor);
    if (!networked)
      return 0;
    const auto port = system.middleman().publish(actor, 0, loopback);
    if (!port)
      return make_error(absl::StatusCode::kInternal, "cannot listen on loopback: {}", system.render(port.error()));
    return *port;
  }

  template <class Message>
  caf::strong_actor_ptr dial_as(const pb::Replica& peer) {
    const auto actor = system.middleman().remote_actor<peer_actor<Message>>(loopback, peer.port());
    if (actor)
      return caf::actor_cast<caf::strong_actor_ptr>(*actor);
    spdlog::debug("cannot reach {} {}: {}", peer.node(), peer.id(), system.render(actor.error()));
    return nullptr;
  }

  caf::strong_actor_ptr dial(const pb::Replica& peer) {
    if (peer.role() == pb::GATEWAY)
      return dial_as<pb::ToGateway>(peer);
    return is_worker(peer.role()) ? dial_as<pb::ToWorker>(peer) : dial_as<pb::ToRouter>(peer);
  }

  /// Introduces `local` and its new peers to each other. Between two processes only the one with the lower pid dials,
  /// because CAF keeps one connection for a pair and the two ends could each keep a different one.
  void connect(replica& local, const pb::Replica& me, const topology& members) {
    absl::erase_if(local.met, [&](replica_id id) { return !members.has(id); });
    for (const auto& peer : members.proto().replicas()) {
      const bool unrelated =
          is_worker(me.role()) && is_worker(peer.role()) && !members.has_edge(me, peer) && !members.has_edge(peer, me);
      if (unrelated || peer.pid() < me.pid() || local.met.contains(peer.id()))
        continue;
      const auto here = replicas.find(peer.id());
      const auto handle = here != replicas.end() ? here->second.actor : dial(peer);
      if (!handle)
        continue;
      local.met.insert(peer.id());
      send_to_any(local.actor, caf::join_atom::value, peer.id(), handle);
      send_to_any(handle, caf::join_atom::value, me.id(), local.actor);
    }
  }

  /// The node may be destroyed after this, since nothing calls it any more.
  void stop(replica& leaving) {
    const auto actor = caf::actor_cast<caf::actor>(leaving.context->bind(nullptr));
    const caf::scoped_actor waiter{system};
    waiter->send_exit(actor, caf::exit_reason::user_shutdown);
    waiter->wait_for(actor);
    leaving.context->forget_peers();
  }

  bool networked;
  system_config config;
  caf::actor_system system;
  std::mutex mutex;
  absl::flat_hash_map<replica_id, replica> replicas;
};

actor_host::actor_host(bool networked, std::size_t blocking_replicas)
    : state_{std::make_unique<state>(networked, blocking_replicas)} {}

actor_host::~actor_host() {
  for (auto& [id, replica] : state_->replicas)
    state_->stop(replica);
}

absl::StatusOr<std::uint16_t> actor_host::start(replica_id id, const node_factory& make, event_sink events) {
  auto context = std::make_shared<shell>(id, std::move(events));
  DYNAMO_ASSIGN_OR_RETURN(auto logic, make(context));
  const std::lock_guard lock{state_->mutex};
  auto& added = state_->replicas[id] = {.context = std::move(context), .logic = std::move(logic)};
  return std::visit([&](const auto& typed) { return state_->spawn(added, *typed); }, added.logic);
}

void actor_host::update(const pb::Topology& members) {
  const topology view{members};
  const std::lock_guard lock{state_->mutex};
  for (auto next = state_->replicas.begin(); next != state_->replicas.end();) {
    const auto entry = next++;
    auto& local = entry->second;
    if (const auto* me = view.find(entry->first)) {
      local.listed = true;
      state_->connect(local, *me, view);
      local.context->post([context = local.context, members] { context->set_members(members); });
    } else if (local.listed) {
      state_->stop(local);
      state_->replicas.erase(entry);
    }
  }
}

}  // namespace dynamo
