#pragma once

#include <absl/container/flat_hash_map.h>

#include <map>
#include <vector>

#include "actors/gateway/dispatcher.hpp"
#include "actors/node.hpp"

namespace dynamo {

/// Owns a gateway's sequences: each one's prompt and, apart from it, the tokens delivered so far. That is all it takes
/// to resume one on another worker, under a new id so that stragglers of the old attempt are known for what they are.
class sequence_tracker {
public:
  /// How far a worker may run ahead of a reader that has paused.
  static constexpr int credit_window = 128;
  /// A sequence that has lost this many workers may be what kills them.
  static constexpr int max_attempts = 3;

  explicit sequence_tracker(node_context& context) : context_{context} {}

  void submit(pb::Sequence sequence, dispatcher::observer on_update);
  void cancel(sequence_id id);
  void set_paused(sequence_id id, bool paused);
  void fail_all(const absl::Status& cause);

  void on_update(replica_id from, pb::SequenceUpdate& update);
  void on_lost(sequence_id attempt);
  void on_topology();

private:
  struct tracked {
    pb::Sequence sequence;  // Under the submitter's id.
    dispatcher::observer on_update;
    bool paused = false;
    int attempts = 0;
    // Of the current attempt.
    sequence_id attempt = 0;
    std::vector<replica_id> path;  // Stages, then the router.
    replica_id worker = 0;         // Known from its first update on.
    int credit = 0;
  };

  std::vector<replica_id> choose_path() const;
  void start_attempt(tracked& entry);
  void cancel_attempt(const tracked& entry);
  void resume(tracked& entry);
  void top_up_credit(tracked& entry);
  void fail(tracked& entry, const absl::Status& cause);
  void forget(const tracked& entry);
  tracked* find_attempt(sequence_id attempt);

  node_context& context_;
  std::map<sequence_id, tracked> sequences_;
  absl::flat_hash_map<sequence_id, tracked*> by_attempt_;
  std::size_t paths_chosen_ = 0;  // Replicas of a stage or a router take turns.
};

}  // namespace dynamo
