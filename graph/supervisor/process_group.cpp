#include "graph/supervisor/process_group.hpp"

#include <algorithm>
#include <utility>

#include "graph/supervisor/host_plan.hpp"

namespace dynamo {
namespace {

pb::Launch order_for(const pb::Launch& whole, int member, int members) {
  auto order = whole;
  if (members == 1)
    return order;
  order.set_rank(whole.rank() + member);
  const auto threads = static_cast<int>(whole.threads());
  order.set_threads(std::max(threads / members, 1));
  order.set_may_spin(whole.may_spin() && threads >= members);
  if (threads >= members && !whole.cores().empty()) {
    const int cpus = whole.cores_size() / threads * (threads / members);  // A thread may have a core's siblings too.
    const auto first = whole.cores().begin() + std::ptrdiff_t{member} * cpus;
    order.mutable_cores()->Assign(first, first + cpus);
  }
  order.clear_gpus();
  if (!whole.gpus().empty())
    order.add_gpus(whole.gpus(member));
  return order;
}

}  // namespace

absl::StatusOr<process_group> process_group::start(const pb::Launch& order, const observer& watcher, time_point now) {
  process_group group;
  group.first_rank_ = order.rank();
  group.timeout_ = std::chrono::milliseconds{order.node().heartbeat_timeout_ms()};
  for (int member = 0, members = local_ranks(order.node()); member < members; ++member) {
    const child_process::observer own{std::bind_front(watcher.on_event, member),
                                      std::bind_front(watcher.on_exit, member)};
    DYNAMO_ASSIGN_OR_RETURN(auto process, child_process::start(order_for(order, member, members), own));
    group.members_.push_back({std::move(process), {group.timeout_, now}});
  }
  return group;
}

bool process_group::on_exit(int member) {
  members_[member].has_exited = true;
  return std::ranges::all_of(members_, &member_process::has_exited);
}

std::optional<pb::Roster> process_group::on_card(int member, const pb::RankCard& card) {
  members_[member].card = card;
  pb::Roster roster;
  for (const auto& each : members_) {
    if (!each.card)
      return std::nullopt;
    *roster.add_cards() = *each.card;
  }
  return roster;
}

void process_group::send_roster(const pb::Roster& roster) const {
  pb::ToChild order;
  *order.mutable_roster() = roster;
  for (const auto& each : members_)
    each.process->send(order);
}

void process_group::end(time_point kill_at) {
  kill_at_ = kill_at;
  for (const auto& each : members_)
    each.process->ask_to_exit();
}

void process_group::await_exit(time_point deadline) const {
  for (const auto& each : members_)
    each.process->await_exit(deadline);
}

absl::Status process_group::check_pulses(time_point now) {
  if (kill_at_) {
    if (*kill_at_ > now)
      return absl::OkStatus();
    for (const auto& each : members_)
      each.process->kill();
    kill_at_ = time_point::max();
    return absl::OkStatus();
  }
  absl::Status status;
  for (auto& each : members_) {
    const auto verdict = each.pulse.tick(now);
    if (verdict == heartbeat::verdict::ping)
      each.process->ping();
    else if (verdict == heartbeat::verdict::frozen)
      status.Update(make_error(absl::StatusCode::kDeadlineExceeded,
                               "its process {} was silent for the heartbeat_timeout of {}ms, and is killed",
                               each.process->pid(), timeout_.count()));
  }
  return status;
}

time_point process_group::next_check() const {
  auto next = time_point::max();
  for (const auto& each : members_)
    next = std::min(next, each.pulse.due());
  return kill_at_.value_or(next);
}

}  // namespace dynamo
