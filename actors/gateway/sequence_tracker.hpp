#pragma once

#include <absl/container/flat_hash_map.h>

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "actors/gateway/departure_log.hpp"
#include "actors/gateway/dispatcher.hpp"
#include "actors/gateway/image_shelf.hpp"
#include "actors/gateway/service_view.hpp"
#include "actors/gateway/traffic_meter.hpp"
#include "actors/node.hpp"

namespace dynamo {

/// Owns a gateway's sequences: each one's prompt and, apart from it, the tokens delivered so far. That is all it takes
/// to resume one on another worker, under a new id so that stragglers of the old attempt are known for what they are.
class sequence_tracker {
public:
  /// How far a worker may run ahead of a reader that has paused.
  static constexpr int credit_window = 128;

  /// Idle work that has found no turn in this time is dropped.
  static constexpr std::chrono::seconds idle_lifetime{30};

  explicit sequence_tracker(node_context& context);

  void configure(const pb::GatewaySettings& settings);

  /// The choices of a request come one after another and take one path. Only the first can be refused for a full queue.
  void submit(pb::Sequence sequence, dispatcher::observer on_update, bool is_first,
              std::span<const std::shared_ptr<const std::string>> image_files = {});
  /// A sequence that was refused for want of a place is load all the same.
  void count_refused(const pb::Sequence& sequence) { traffic_.on_arrival(sequence); }
  void cancel(sequence_id id);
  void set_paused(sequence_id id, bool paused);
  void fail_all(const absl::Status& cause);
  /// Fails the idle sequences that are with a replica that `leaves`, or whose model has no ready path.
  void drop_idle(const std::function<bool(replica_id)>& leaves);

  void on_update(replica_id from, pb::SequenceUpdate& update);
  void on_assigned(const pb::Assigned& assigned);
  void on_lost(const pb::Lost& lost);
  void on_image_wanted(replica_id from, const std::string& key);
  /// Only now is the replica known to have its end of a new link. What reached it by other ways before may have been
  /// answered on the old one.
  void on_first_report(const pb::Replica& sender);
  /// Sends again the unassigned sequences that went to `hop` by way of a stage, since it may not have had them or been
  /// able to answer.
  void on_doubt(replica_id hop);
  void on_topology(std::shared_ptr<const service_view> view);

  /// Of the replicas that drain, those without which some sequence would have to start again or wait.
  std::set<replica_id> needed(std::span<const pb::Replica* const> draining) const;

private:
  struct attempt {
    sequence_id id = 0;  // 0 between attempts.
    time_point started;
    std::uint64_t departures_before = 0;
    std::vector<replica_id> path;  // Stages, then the router.
    replica_id prefill = 0;
    replica_id decode = 0;  // Known once it is assigned or heard from.
    bool heard = false;     // From then on only the decode worker matters.
  };

  struct tracked {
    pb::Sequence sequence;  // Under the submitter's id.
    dispatcher::observer on_update;
    time_point submitted;
    std::uint64_t serial = 0;
    std::size_t turn = 0;
    bool has_place = false;
    bool resumed = false;
    bool paused = false;
    bool held = false;  // It waits for a path.
    attempt current;
    replica_id kv_source = 0;
    std::vector<replica_id> avoid;
    std::set<replica_id> deaths;  // Those that it may have caused.
    bool suspect = false;         // The last of them came while its prompt was being computed.
    int setbacks = 0;             // In a row, with no progress between.
    time_point first_setback;
    std::uint64_t timer = 0;  // Only the latest of its timers counts.
    int credit = 0;
    int new_failovers = 0;  // These two are for its next update.
    int new_moves = 0;
    traffic_meter::timing times;
  };

  bool drop_if_idle(tracked& entry, const absl::Status& cause);
  void recover(tracked& entry, const topology& before);
  void start_attempt(tracked& entry);
  void hold(tracked& entry);
  void give_up(tracked& entry, bool timed_out);
  void start_after(tracked& entry, time_point::duration delay);
  void cancel_attempt(const tracked& entry);
  void end_attempt(tracked& entry);
  void retry(tracked& entry, std::span<const replica_id> avoid, bool died);
  void await_last_chance(tracked& entry);
  void leave_last_chances(const tracked& entry);
  void top_up_credit(tracked& entry);
  void deliver(tracked& entry, pb::SequenceUpdate& update);
  void fail(tracked& entry, const absl::Status& cause);
  void forget(const tracked& entry);
  tracked* find_attempt(sequence_id id);

  node_context& context_;
  traffic_meter traffic_;
  std::size_t max_attempts_ = 0;
  std::chrono::milliseconds failover_timeout_{};
  pb::Slo slo_;
  std::shared_ptr<const service_view> view_ = std::make_shared<const service_view>();
  std::map<sequence_id, tracked> sequences_;
  absl::flat_hash_map<sequence_id, tracked*> by_attempt_;
  image_shelf images_;
  departure_log departures_;
  // Suspects on their last attempt go one at a time, or a prompt that came with a deadly one would share its fate.
  std::deque<tracked*> last_chances_;
  std::uint64_t submissions_ = 0;
  std::size_t requests_ = 0;
};

}  // namespace dynamo
