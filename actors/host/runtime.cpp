#include "actors/host/runtime.hpp"

#include <algorithm>
#include <array>
#include <caf/actor_system.hpp>
#include <caf/actor_system_config.hpp>
#include <caf/allowed_unsafe_message_type.hpp>
#include <caf/io/basp_broker.hpp>
#include <caf/io/middleman.hpp>
#include <caf/openssl/manager.hpp>
#include <caf/send.hpp>
#include <caf/typed_event_based_actor.hpp>
#include <cstring>
#include <set>
#include <utility>

#include "actors/host/caf_wire.hpp"
#include "actors/host/scheduling.hpp"

namespace dynamo::host {

struct local_task {
  task run;
};

/// An envelope on its way to an actor in this process. It is moved, never serialised.
template <class Message>
struct letter {
  std::uint64_t version = 0;
  Message message;
};

}  // namespace dynamo::host

CAF_ALLOW_UNSAFE_MESSAGE_TYPE(dynamo::host::local_task)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(dynamo::host::letter<dynamo::pb::ToGateway>)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(dynamo::host::letter<dynamo::pb::ToRouter>)
CAF_ALLOW_UNSAFE_MESSAGE_TYPE(dynamo::host::letter<dynamo::pb::ToWorker>)

namespace dynamo::host {
namespace {

constexpr std::size_t scheduler_threads = 3;

/// The same everywhere, since each end times the other out by its own setting.
constexpr std::chrono::milliseconds heartbeat_interval{100};

/// The broker files published actors by port, and ours is the only one.
constexpr std::uint16_t nominal_port = 1;

template <class Message>
using replica_actor = caf::typed_actor<caf::reacts_to<letter<Message>>, caf::reacts_to<local_task>>;

/// Takes a serialised pb::Parcel. If CAF parsed it, one that is malformed would be lost without a sign.
using public_board = caf::typed_actor<caf::reacts_to<std::string>>;
using board_actor = public_board::extend<caf::reacts_to<local_task>>;

/// CAF names a process by its pid and its host's MAC addresses, which containers can share, and takes two of one name
/// for the same. Modules start in the order of their ids, so this one's name replaces the middleman's before any is
/// used.
class random_name final : public caf::actor_system::module {
public:
  explicit random_name(caf::actor_system& system) : system_{system} {}

  void init(caf::actor_system_config& /*config*/) override {
    caf::node_id::default_data::host_id_type bytes{};
    const std::array ids{random_id(), random_id()};
    std::memcpy(bytes.data(), ids.data(), sizeof ids);
    const_cast<caf::node_id&>(system_.node()) = caf::make_node_id(::getpid(), bytes);
  }

  void start() override {}
  void stop() override {}
  id_t id() const override { return network_manager; }
  void* subtype_ptr() override { return this; }

private:
  caf::actor_system& system_;
};

struct system_config : caf::actor_system_config {
  system_config(std::chrono::milliseconds link_timeout, const std::optional<credentials>& tls) {
    module_factories.emplace_back(
        [](caf::actor_system& system) { return new caf::scheduler::coordinator<relay_policy>{system}; });
    set("scheduler.max-throughput", relay_policy::most_messages);
    set("scheduler.max-threads", scheduler_threads);
    load<caf::io::middleman>();
    module_factories.emplace_back([](caf::actor_system& system) { return new random_name{system}; });
    set("middleman.workers", std::size_t{0});      // Our messages are small: a thread for parsing them only adds delay.
    set("middleman.attach-utility-actors", true);  // They would block only to dial, and we do that.
    if (link_timeout.count() > 0) {
      set("middleman.heartbeat-interval", caf::timespan{heartbeat_interval});
      set("middleman.connection-timeout", caf::timespan{std::max(link_timeout, 3 * heartbeat_interval)});
    }
    if (tls) {
      load<caf::openssl::manager>();
      openssl_cafile = tls->authority_path();
      openssl_certificate = tls->certificate_path();
      openssl_key = tls->key_path();
    }
  }
};

template <class Interface>
class actor_mailbox : public Interface {
public:
  explicit actor_mailbox(caf::actor actor) : actor_{std::move(actor)} {}

  void post(task work) override { caf::anon_send(actor_, local_task{std::move(work)}); }

  void post_after(time_point::duration delay, task work) override {
    auto& clock = actor_->home_system().clock();
    clock.schedule_message(clock.now() + delay, caf::actor_cast<caf::strong_actor_ptr>(actor_),
                           caf::make_mailbox_element(nullptr, caf::make_message_id(), {}, local_task{std::move(work)}));
  }

  void close() override { caf::anon_send_exit(actor_, caf::exit_reason::user_shutdown); }

protected:
  caf::actor actor_;
};

template <class Message>
class typed_mailbox final : public actor_mailbox<replica_mailbox> {
public:
  static std::shared_ptr<replica_mailbox> spawn(caf::actor_system& system, runtime::envelope_handler handler) {
    // Given no arguments for the body, CAF dereferences a null pointer to them.
    const auto body = [](const runtime::envelope_handler& receive) -> typename replica_actor<Message>::behavior_type {
      return {
          [receive](letter<Message>& arrived) { receive(arrived.version, std::move(arrived.message)); },
          [](local_task& work) { work.run(); },
      };
    };
    return std::make_shared<typed_mailbox>(caf::actor_cast<caf::actor>(system.spawn(body, std::move(handler))));
  }

  using actor_mailbox::actor_mailbox;

  bool deliver(std::uint64_t version, envelope message) override {
    auto* typed = std::get_if<Message>(&message);
    if (typed != nullptr)
      caf::anon_send(caf::actor_cast<replica_actor<Message>>(actor_), letter<Message>{version, std::move(*typed)});
    return typed != nullptr;
  }
};

/// A thread that starts CAF or spawns an actor keeps a reference to its logger, for which CAF's destructor would wait
/// on any other thread.
struct logger_release {
  ~logger_release() { CAF_SET_LOGGER_SYS(nullptr); }
};

caf::actor broker_of(caf::actor_system& system) {
  return system.middleman().named_broker<caf::io::basp_broker>(caf::atom("BASP"));
}

class proxy_board final : public remote_board {
public:
  proxy_board(const caf::strong_actor_ptr& theirs, board_actor ours, caf::actor broker)
      : theirs_{caf::actor_cast<public_board>(theirs)}, ours_{std::move(ours)}, broker_{std::move(broker)} {}

  void send(std::string parcel) override { caf::anon_send(theirs_, std::move(parcel)); }

  void introduce(std::string parcel) override {
    theirs_->enqueue(caf::actor_cast<caf::strong_actor_ptr>(ours_), caf::make_message_id(),
                     caf::make_message(std::move(parcel)), nullptr);
  }

  // Not a down_msg: that names the actor, and the handles from two connections to one process compare equal.
  void monitor(task on_break) override {
    theirs_->attach_functor([ours = ours_, broker = broker_, node = theirs_.node(), on_break = std::move(on_break)] {
      caf::anon_send(ours, local_task{on_break});
      forget(broker, node);
    });
  }

private:
  /// The broker keeps a helper actor for every node that it has ever met.
  static void forget(const caf::actor& broker, const caf::node_id& node) {
    broker->home_system().middleman().backend().post([broker, node] {
      auto& helpers = caf::actor_cast<caf::io::basp_broker*>(broker)->spawn_servers;
      if (const auto found = helpers.find(node); found != helpers.end()) {
        caf::anon_send_exit(found->second, caf::exit_reason::kill);
        helpers.erase(found);
      }
    });
  }

  public_board theirs_;
  board_actor ours_;
  caf::actor broker_;
};

}  // namespace

struct runtime::state {
  state(std::chrono::milliseconds link_timeout, std::optional<credentials> files)
      : tls{std::move(files)}, config{link_timeout, tls}, system{config}, broker{broker_of(system)} {}

  caf::io::scribe_ptr make_scribe(std::uint64_t link, unique_fd socket, std::unique_ptr<wire> bytes) {
    auto& loop = static_cast<caf::io::network::default_multiplexer&>(system.middleman().backend());
    return caf::make_counted<wire_scribe>(loop, link, std::move(socket), std::move(bytes));
  }

  std::shared_ptr<remote_board> wrap(const caf::strong_actor_ptr& theirs) const {
    return theirs ? std::make_shared<proxy_board>(theirs, board, broker) : nullptr;
  }

  std::optional<credentials> tls;
  system_config config;
  caf::actor_system system;
  caf::actor broker;
  board_actor board;
  board_actor::pointer board_self = nullptr;
};

runtime::runtime(std::chrono::milliseconds link_timeout, std::optional<credentials> tls)
    : state_{std::make_unique<state>(link_timeout, std::move(tls))} {
  const logger_release release;
}

runtime::~runtime() = default;

void runtime::await_actors() {
  state_->system.await_all_actors_done();
}

std::shared_ptr<replica_mailbox> runtime::spawn_replica(std::size_t kind, envelope_handler receive) {
  const logger_release release;
  if (kind == 0)
    return typed_mailbox<std::variant_alternative_t<0, envelope>>::spawn(state_->system, std::move(receive));
  if (kind == 1)
    return typed_mailbox<std::variant_alternative_t<1, envelope>>::spawn(state_->system, std::move(receive));
  return typed_mailbox<std::variant_alternative_t<2, envelope>>::spawn(state_->system, std::move(receive));
}

std::shared_ptr<mailbox> runtime::spawn_switchboard(parcel_handler receive) {
  const logger_release release;
  const auto body = [parts = state_.get()](board_actor::pointer self,
                                           const parcel_handler& handler) -> board_actor::behavior_type {
    parts->board_self = self;
    // By default a stray message is answered with an error, and an error ends the actor that gets it.
    self->set_default_handler(
        [](caf::scheduled_actor*, caf::message_view&) -> caf::result<caf::message> { return caf::message{}; });
    self->set_error_handler([](caf::error&) {});
    return {
        [parts, self, handler](const std::string& parcel) { handler(parcel, parts->wrap(self->current_sender())); },
        [](local_task& work) { work.run(); },
    };
  };
  state_->board = state_->system.spawn(body, std::move(receive));
  return std::make_shared<actor_mailbox<mailbox>>(caf::actor_cast<caf::actor>(state_->board));
}

absl::StatusOr<std::unique_ptr<wire>> runtime::make_wire(int socket, bool accepted) {
  if (state_->tls)
    return tls_wire::open(state_->system, socket, accepted);
  return make_plain_wire(socket);
}

void runtime::serve(std::uint64_t link, unique_fd socket, std::unique_ptr<wire> bytes) {
  caf::anon_send(state_->broker, caf::publish_atom::value,
                 state_->make_scribe(link, std::move(socket), std::move(bytes)), nominal_port,
                 caf::actor_cast<caf::strong_actor_ptr>(state_->board), state_->system.message_types<public_board>());
}

void runtime::join(std::uint64_t link, unique_fd socket, std::unique_ptr<wire> bytes,
                   std::function<void(std::shared_ptr<remote_board>)> done) {
  // The broker answers when the connection ends, if not before, and the switchboard ends one that takes too long.
  state_->board_self
      ->request(state_->broker, caf::infinite, caf::connect_atom::value,
                state_->make_scribe(link, std::move(socket), std::move(bytes)), nominal_port)
      .then([parts = state_.get(), done](const caf::node_id&, const caf::strong_actor_ptr& theirs,
                                         const std::set<std::string>&) { done(parts->wrap(theirs)); },
            [done](const caf::error&) { done(nullptr); });
}

}  // namespace dynamo::host
