#pragma once

#include <chrono>
#include <map>
#include <optional>
#include <string>

#include "actors/topology.hpp"
#include "transport/proto/weights.pb.h"

namespace dynamo {

/// A worker that can be asked for weights or is looking for its own, whether it is a member yet or only expected.
const pb::Replica* find_weights_partner(const topology& members, replica_id id);

/// Whether the replica is looking for its weights, and will download them if no peer has them.
bool may_download(const pb::Replica& replica);

/// Decides where a worker that starts gets its weights: from which peer, or from storage, and when to wait for one that
/// will have them soon.
class weights_search {
public:
  /// Hosts that start together see each other within this, so that only one of them downloads.
  static constexpr std::chrono::seconds download_delay{1};
  /// How long a worker with no access to the files waits, with no peer in sight, for one to appear.
  static constexpr std::chrono::seconds patience{5};
  /// For how long after its start a worker that can download waits for those that tell it nothing of their weights.
  static constexpr std::chrono::seconds keyless_wait{15};
  /// The same for a worker whose start would fail. Verifying a large snapshot can keep a peer silent for minutes.
  static constexpr std::chrono::seconds last_keyless_wait{300};
  static constexpr std::chrono::milliseconds busy_pause{100};

  struct step {
    enum class kind : std::uint8_t { wait, ask, load };

    kind what = kind::wait;
    replica_id peer = 0;
    pb::WeightsKey key;        ///< The peer's.
    bool passed_over = false;  ///< A peer has weights for the model that are not the ones wanted here.
  };

  weights_search(replica_id self, std::string model, pb::WeightsKey wanted, time_point now);

  step next(const topology& members, time_point now);

  /// A peer that is only busy is asked again. No other is.
  void on_failed(replica_id peer, bool busy, time_point now);

private:
  bool fits(const pb::WeightsKey& theirs) const;
  bool goes_first(replica_id other, const pb::WeightsKey& theirs) const;

  replica_id self_;
  std::string model_;
  pb::WeightsKey wanted_;
  time_point began_;
  time_point last_hope_;
  std::map<replica_id, time_point> shunned_until_;
};

}  // namespace dynamo
