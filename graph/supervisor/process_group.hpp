#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "graph/supervisor/child_process.hpp"
#include "graph/supervisor/heartbeat.hpp"

namespace dynamo {

/// The child processes of one replica on this host: one, or one for each of its ranks here. They end together.
class process_group {
public:
  /// Both run on any thread, and name a process by its place in the group.
  struct observer {
    std::function<void(int, pb::ToSupervisor)> on_event;
    std::function<void(int, absl::Status)> on_exit;
  };

  /// The order's rank is that of the first, and its cores are for them all.
  static absl::StatusOr<process_group> start(const pb::Launch& order, const observer& watcher, time_point now);

  child_process& first() const { return *members_.front().process; }

  /// Whether the first process runs the replica's actor.
  bool leads() const { return first_rank_ == 0; }

  void on_answer(int member) { members_[member].pulse.on_answer(); }

  /// True once all have.
  bool on_exit(int member);

  /// Returns the cards of all, once the last is in.
  std::optional<pb::Roster> on_card(int member, const pb::RankCard& card);
  void send_roster(const pb::Roster& roster) const;

  /// Asks them to exit, and kills them at that time.
  void end(time_point kill_at);
  bool is_ended() const { return kill_at_.has_value(); }
  void await_exit(time_point deadline) const;

  /// Pings those that are due. An error says that one is frozen.
  absl::Status check_pulses(time_point now);
  time_point next_check() const;

private:
  struct member_process {
    std::unique_ptr<child_process> process;
    heartbeat pulse;
    std::optional<pb::RankCard> card;
    bool has_exited = false;
  };

  std::vector<member_process> members_;
  std::uint32_t first_rank_ = 0;
  std::chrono::milliseconds timeout_{};
  std::optional<time_point> kill_at_;
};

}  // namespace dynamo
