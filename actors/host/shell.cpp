#include "actors/host/shell.hpp"

#include <thread>

#include "transport/error.hpp"
#include "transport/proto/link.pb.h"

namespace dynamo::host {
namespace {

void pack(pb::Parcel& parcel, pb::ToGateway& message) {
  *parcel.mutable_to_gateway() = std::move(message);
}

void pack(pb::Parcel& parcel, pb::ToRouter& message) {
  *parcel.mutable_to_router() = std::move(message);
}

void pack(pb::Parcel& parcel, pb::ToWorker& message) {
  *parcel.mutable_to_worker() = std::move(message);
}

template <class Message>
bool is_about_weights(const Message& message) {
  if constexpr (std::is_same_v<Message, pb::ToWorker>)
    return message.has_weights_ask() || message.has_weights_offer() || message.has_weights_done();
  else
    return false;
}

}  // namespace

template <class Call>
void shell::guarded(const Call& call) {
  if (halted_)
    return;
  try {
    call();
  } catch (const std::exception& error) {
    halted_ = true;
    report_failure(absl::InternalError(error.what()));
  } catch (...) {
    halted_ = true;
    report_failure(absl::InternalError("an unknown exception"));
  }
}

void shell::bind(any_node logic, runtime& actors) {
  logic_ = std::move(logic);
  line_->count({.actors = 1, .nodes = 1});
  const std::lock_guard lock{mutex_};
  being_made_ = false;
  actor_ = actors.spawn_replica(logic_.index(), [self = shared_from_this()](std::uint64_t version, envelope message) {
    self->receive(version, std::move(message));
  });
  for (auto& [delay, work] : std::exchange(early_tasks_, {}))
    enqueue(delay, std::move(work));
}

void shell::discard() {
  decltype(early_tasks_) dropped;
  const std::lock_guard lock{mutex_};
  being_made_ = false;
  dropped.swap(early_tasks_);
}

std::shared_ptr<replica_mailbox> shell::actor() const {
  const std::lock_guard lock{mutex_};
  return actor_;
}

void shell::show(std::shared_ptr<const view> next) {
  post([this, next = std::move(next)] {
    view_ = next;
    members_ = next->members;
    std::visit([](const auto& logic) { logic->on_topology(); }, logic_);
    for (auto& [version, message] : std::exchange(held_, {}))
      receive(version, std::move(message));
  });
}

void shell::retire(task done) {
  actor()->post([this, done = std::move(done)] {
    halted_ = true;
    view_.reset();
    held_.clear();
    {
      const std::lock_guard lock{mutex_};
      std::exchange(actor_, nullptr)->close();
    }
    done();
    line_->count({.actors = -1});
    // A node's destructor waits for its threads, and one of those may hang.
    std::thread{[logic = std::move(logic_), line = line_]() mutable {
      logic = {};
      line->count({.nodes = -1});
    }}.detach();
  });
}

void shell::post_after(time_point::duration delay, task work) {
  const std::lock_guard lock{mutex_};
  if (actor_)
    enqueue(delay, std::move(work));
  else if (being_made_)
    early_tasks_.emplace_back(delay, std::move(work));
}

void shell::enqueue(time_point::duration delay, task work) {
  // The actor keeps this shell alive.
  task call = [this, work = std::move(work)] { guarded(work); };
  if (delay > time_point::duration::zero())
    actor_->post_after(delay, std::move(call));
  else
    actor_->post(std::move(call));
}

void shell::dispatch(replica_id to, envelope message) {
  if (!view_)
    return;
  const auto found = view_->routes.find(to);
  if (found == view_->routes.end())
    return;
  const auto& way = found->second;
  std::visit([this](auto& typed) { typed.mutable_header()->set_from(id_); }, message);
  if (way.local) {
    way.local->deliver(members_.proto().version(), std::move(message));
    return;
  }
  pb::Parcel parcel;
  parcel.set_link(way.link);
  parcel.set_to(to);
  std::visit([&](auto& typed) { pack(parcel, typed); }, message);
  way.remote->send(parcel.SerializeAsString());
}

void shell::receive(std::uint64_t version, envelope message) {
  guarded([&] {
    if (version > members_.proto().version()) {
      held_.emplace_back(version, std::move(message));
      return;
    }
    const auto hand_over = [this]<class Message>(Message& typed) {
      const auto from = typed.header().from();
      // An unfinished worker has a route, but is no member.
      if (members_.has(from) || (is_about_weights(typed) && view_ && view_->routes.contains(from)))
        std::get<std::shared_ptr<node<Message>>>(logic_)->receive(typed);
    };
    std::visit(hand_over, message);
  });
}

void shell::report_ready() {
  pb::ToSupervisor event;
  event.set_ready(true);
  report(std::move(event));
}

void shell::report_drained() {
  pb::ToSupervisor event;
  event.set_drained(true);
  report(std::move(event));
}

void shell::report_failure(const absl::Status& cause) {
  pb::ToSupervisor event;
  *event.mutable_failed() = to_proto(cause);
  report(std::move(event));
}

void shell::report(pb::ToSupervisor event) {
  line_->call([&] { events_(std::move(event)); });
}

}  // namespace dynamo::host
