#include "actors/host/actor_host.hpp"

#include <spdlog/spdlog.h>

#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "actors/host/shell.hpp"
#include "actors/host/switchboard.hpp"
#include "transport/protocol.hpp"

namespace dynamo {
namespace {

constexpr std::chrono::seconds patience{3};

pb::Process new_process() {
  const auto since_epoch = std::chrono::system_clock::now().time_since_epoch();
  pb::Process process;
  process.set_id(random_id());
  process.set_protocol(protocol_version);
  process.set_born_us(std::chrono::duration_cast<std::chrono::microseconds>(since_epoch).count());
  return process;
}

}  // namespace

struct actor_host::state {
  state(const pb::Network& network, std::optional<host::credentials> tls)
      : actors{std::chrono::milliseconds{network.link_timeout_ms()}, std::move(tls)}, board{self, actors} {
    self.set_host(network.host().empty() ? "127.0.0.1" : network.host());
  }

  std::mutex mutex;
  pb::Process self = new_process();
  std::shared_ptr<host::lifeline> line = std::make_shared<host::lifeline>();
  host::runtime actors;
  host::switchboard board;
};

absl::StatusOr<std::unique_ptr<actor_host>> actor_host::create(const pb::Network& network) {
  std::optional<host::credentials> tls;
  if (!network.certificates().empty()) {
    DYNAMO_ASSIGN_OR_RETURN(tls, host::credentials::load(network.certificates()));
  }
  return std::unique_ptr<actor_host>{new actor_host{std::make_unique<state>(network, std::move(tls))}};
}

actor_host::actor_host(std::unique_ptr<state> parts) : state_{std::move(parts)} {}

actor_host::~actor_host() {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  state_->line->cut(deadline);
  const bool closed = state_->board.close(deadline);
  const auto left = state_->line->await_replicas(deadline);
  if (left.nodes > 0)
    spdlog::warn("{} of this process's replicas did not stop, and will be abandoned", left.nodes);
  if (closed && left.actors == 0) {
    state_->actors.await_actors();
    return;
  }
  // CAF would wait for ever for a handler that hangs. A static keeps it within reach of the leak checker.
  static std::mutex mutex;
  static auto* abandoned = std::make_unique<std::vector<std::unique_ptr<state>>>().release();
  const std::lock_guard lock{mutex};
  abandoned->push_back(std::move(state_));
}

absl::Status actor_host::listen() {
  const std::lock_guard lock{state_->mutex};
  if (state_->self.port() != 0)
    return absl::OkStatus();
  DYNAMO_ASSIGN_OR_RETURN(const auto bound, state_->board.listen(state_->self.host()));
  state_->self.set_host(bound.host);
  state_->self.set_port(bound.port);
  return absl::OkStatus();
}

pb::Process actor_host::describe() const {
  const std::lock_guard lock{state_->mutex};
  return state_->self;
}

absl::Status actor_host::start(replica_id id, const node_factory& make, event_sink events) {
  return start_later(id, std::move(events))(make);
}

actor_host::starter actor_host::start_later(replica_id id, event_sink events) {
  return [id, events = std::move(events), line = state_->line, parts = state_.get()](const node_factory& make) {
    const auto context = std::make_shared<host::shell>(id, events, line);
    auto logic = make(context);
    auto status = logic.ok() ? absl::UnavailableError("the process is stopping") : logic.status();
    if (logic.ok()) {
      line->call([&] {
        context->bind(*std::move(logic), parts->actors);
        parts->board.adopt(context);
        status = absl::OkStatus();
      });
    }
    if (!status.ok())
      context->discard();
    return status;
  };
}

void actor_host::update(const pb::Directory& directory) {
  state_->board.update(directory);
}

void actor_host::stop(replica_id id) {
  state_->board.stop(id);
}

void actor_host::probe(std::function<void()> answer) {
  state_->board.probe([line = state_->line, answer = std::move(answer)] { line->call(answer); });
}

}  // namespace dynamo
