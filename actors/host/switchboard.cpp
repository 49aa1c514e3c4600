#include "actors/host/switchboard.hpp"

#include <fcntl.h>
#include <spdlog/spdlog.h>
#include <sys/socket.h>

#include <utility>

namespace dynamo::host {
namespace {

/// How long a replica that is told to stop may take over its mailbox before it leaves all the same.
constexpr std::chrono::seconds retirement_timeout{1};

/// How long peers get to read our last parcels.
constexpr std::chrono::milliseconds parting_timeout{500};

time_point clock_now() {
  return std::chrono::steady_clock::now();
}

}  // namespace

switchboard::switchboard(const pb::Process& self, runtime& actors)
    : actors_{actors},
      table_{self},
      roster_{table_.roster()},
      self_{actors.spawn_switchboard([this](const std::string& parcel, std::shared_ptr<remote_board> sender) {
        receive(parcel, std::move(sender));
      })},
      connector_{self.id(),
                 {.make_wire = [&actors](int socket, bool accepted) { return actors.make_wire(socket, accepted); },
                  .greeted =
                      [this](connection made) {
                        change([this, shared = std::make_shared<connection>(std::move(made))] { open(*shared); });
                      },
                  .dial_failed =
                      [this](link_id link, std::string cause) {
                        change([this, link, cause = std::move(cause)] { table_.broken(link, cause, clock_now()); });
                      }}} {}

void switchboard::adopt(std::shared_ptr<shell> replica) {
  change([this, replica = std::move(replica)] {
    DYNAMO_ASSERT(!replicas_.contains(replica->id()));
    replicas_[replica->id()] = {.context = replica, .actor = replica->actor()};
    table_.start_local(replica->id());
  });
}

void switchboard::update(pb::Directory directory) {
  change([this, directory = std::move(directory)]() mutable {
    table_.set_directory(std::move(directory), clock_now());
    for (const auto id : table_.unlisted_locals())
      retire(id);
  });
}

void switchboard::stop(replica_id id) {
  change([this, id] { retire(id); });
}

void switchboard::probe(task answer) {
  self_->post([this, answer = std::move(answer)] {
    settle();
    const std::shared_ptr<void> last_one_answers{nullptr, [answer](void*) { answer(); }};
    for (const auto& [id, replica] : replicas_)
      if (!replica.retiring)
        replica.actor->post([last_one_answers] {});
  });
}

bool switchboard::close(time_point deadline) {
  connector_.stop();
  const auto closed = closed_.get_future();
  change([this] {
    phase_ = phase::retiring;
    table_.set_ending();
    for (const auto& [id, replica] : replicas_)
      retire(id);
  });
  if (closed.wait_until(deadline) != std::future_status::ready)
    return false;
  self_->close();
  return true;
}

void switchboard::change(task work, time_point::duration delay) {
  task call = [this, work = std::move(work)] { apply(work); };
  if (delay > time_point::duration::zero())
    self_->post_after(delay, std::move(call));
  else
    self_->post(std::move(call));
}

void switchboard::apply(const task& work) {
  if (phase_ == phase::closed)
    return;
  work();
  if (!std::exchange(unsettled_, true))
    self_->post([this] { settle(); });
}

void switchboard::retire(replica_id id) {
  const auto found = replicas_.find(id);
  if (found == replicas_.end() || std::exchange(found->second.retiring, true))
    return;
  // It stays a member until then, so that all it has sent is ahead of the news that it has left.
  found->second.context->retire([this, id] { change([this, id] { remove(id); }); });
  change([this, id] { remove(id); }, retirement_timeout);
}

void switchboard::remove(replica_id id) {
  replicas_.erase(id);
  table_.stop_local(id);
}

void switchboard::open(connection& made) {
  const auto link = made.theirs.link();
  if (!table_.greeted(made.theirs, made.dialled, clock_now()))
    return;
  unique_fd second{::fcntl(made.socket.get(), F_DUPFD_CLOEXEC, 0)};
  if (!second) {
    table_.broken(link, "this process has too many open files", clock_now());
    return;
  }
  unsettled_ = true;
  settle();  // Cuts the link that this one replaces, before CAF has both.
  links_[link].socket = std::move(second);
  if (made.dialled)
    actors_.join(link, std::move(made.socket), std::move(made.bytes),
                 [this, link](std::shared_ptr<remote_board> board) { attach(link, std::move(board), true); });
  else
    actors_.serve(link, std::move(made.socket), std::move(made.bytes));
}

void switchboard::attach(link_id link, std::shared_ptr<remote_board> board, bool dialled) {
  const auto found = links_.find(link);
  if (found == links_.end())
    return;
  if (!board) {
    break_link(link, "the connection ended after the hellos");
    return;
  }
  board->monitor([this, link] { break_link(link, "the connection ended or fell silent"); });
  if (dialled)
    board->introduce(roster_parcel(link));
  else
    board->send(roster_parcel(link));
  found->second.board = std::move(board);
}

void switchboard::break_link(link_id link, const std::string& cause) {
  apply([&] { table_.broken(link, cause, clock_now()); });
}

void switchboard::cut(link_id link) {
  if (const auto gone = links_.extract(link))
    ::shutdown(gone.mapped().socket.get(), SHUT_RDWR);
}

void switchboard::receive(const std::string& bytes, std::shared_ptr<remote_board> sender) {
  // The replicas must have seen all that came before: a sender's arrival, or the end of its last link.
  settle();
  pb::Parcel parcel;
  const bool parsed = parcel.ParseFromString(bytes);  // Even if it fails, it has read the link, which comes first.
  const auto link = parcel.link();
  if (sender && links_.contains(link) && !links_.at(link).board)
    attach(link, std::move(sender), false);
  if (!links_.contains(link) || !links_.at(link).board)
    return;
  switch (parsed ? parcel.body_case() : pb::Parcel::BODY_NOT_SET) {
    case pb::Parcel::kToGateway:
      forward(parcel, std::move(*parcel.mutable_to_gateway()));
      break;
    case pb::Parcel::kToRouter:
      forward(parcel, std::move(*parcel.mutable_to_router()));
      break;
    case pb::Parcel::kToWorker:
      forward(parcel, std::move(*parcel.mutable_to_worker()));
      break;
    case pb::Parcel::kRoster:
      apply([&] { table_.set_roster(link, parcel.roster(), clock_now()); });
      break;
    case pb::Parcel::kGoodbye:
      apply([&] { table_.parted(link, clock_now()); });
      break;
    case pb::Parcel::BODY_NOT_SET:
      // Replicas recover from a broken link, but not from a gap in one.
      break_link(link, "it sent a message that cannot be read");
      break;
  }
}

void switchboard::forward(const pb::Parcel& parcel, envelope message) {
  const auto from = std::visit([](const auto& typed) { return typed.header().from(); }, message);
  const auto found = replicas_.find(parcel.to());
  if (found == replicas_.end() || !table_.carries(parcel.link(), from))
    return;
  if (!found->second.actor->deliver(0, std::move(message)))
    spdlog::warn("a message from replica {} is dropped: replica {} takes another kind", from, parcel.to());
}

std::string switchboard::roster_parcel(link_id link) const {
  pb::Parcel parcel;
  parcel.set_link(link);
  *parcel.mutable_roster() = roster_;
  return parcel.SerializeAsString();
}

void switchboard::settle() {
  if (!std::exchange(unsettled_, false) || phase_ == phase::closed)
    return;
  const auto now = clock_now();
  auto todo = table_.take_actions(now);
  for (const auto link : todo.cuts)
    cut(link);
  // Peers must know a replica before they get its first message, which its first topology may set off.
  send_roster();
  show_topology(now);
  for (auto& order : todo.dials)
    connector_.dial(std::move(order));
  if (const auto next = table_.next_deadline(now); next < alarm_ || alarm_ <= now) {
    alarm_ = next;
    if (next != time_point::max())
      change([] {}, next - now);
  }
  proceed_with_closing();
}

void switchboard::send_roster() {
  auto current = table_.roster();
  if (current.SerializeAsString() == roster_.SerializeAsString())
    return;
  roster_ = std::move(current);
  connector_.set_nodes(node_names(roster_));
  for (const auto& [id, link] : links_)
    if (link.board)
      link.board->send(roster_parcel(id));
}

void switchboard::show_topology(time_point now) {
  auto merged = table_.merge(now);
  auto content = merged.members.SerializeAsString();
  if (content == shown_)
    return;
  shown_ = std::move(content);
  merged.members.set_version(++version_);
  const auto next = std::make_shared<view>(view{.members = topology{std::move(merged.members)}});
  for (const auto& [id, link] : merged.links)
    next->routes[id] = {.remote = links_.at(link).board, .link = link};
  for (const auto& record : roster_.replicas())
    next->routes[record.id()] = {.local = replicas_.at(record.id()).actor};
  for (const auto& record : roster_.replicas())
    replicas_.at(record.id()).context->show(next);
}

void switchboard::proceed_with_closing() {
  if (phase_ == phase::retiring && replicas_.empty()) {
    phase_ = phase::parting;
    pb::Parcel goodbye;
    goodbye.set_goodbye(true);
    for (const auto& [id, link] : links_) {
      goodbye.set_link(id);
      if (link.board)
        link.board->send(goodbye.SerializeAsString());
      else
        break_link(id, "this process is stopping");
    }
    change([this] { finish(); }, parting_timeout);
  }
  if (phase_ == phase::parting && links_.empty())
    finish();
}

void switchboard::finish() {
  while (!links_.empty())
    cut(links_.begin()->first);
  phase_ = phase::closed;
  closed_.set_value();
}

}  // namespace dynamo::host
