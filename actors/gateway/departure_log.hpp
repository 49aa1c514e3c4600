#pragma once

#include <cstdint>
#include <deque>
#include <optional>

#include "actors/topology.hpp"

namespace dynamo {

/// The replicas that have lately left a gateway's view, and whether a sequence has been blamed for it.
class departure_log {
public:
  void record(const topology& before, const topology& now);
  void add(replica_id id, bool died);

  /// Marks the present, for `died_since`.
  std::uint64_t position() const { return count_; }

  /// Nothing if the replica has not left since then, even for a moment. False if it was draining.
  std::optional<bool> died_since(replica_id id, std::uint64_t position) const;

  /// Whether a death counts against a sequence. A replica that dies while it works on a prompt is likelier to have died
  /// of that than of a stream that was running, so once it has a `suspect` it counts against no stream.
  bool blames(replica_id dead, bool suspect);

private:
  struct departure {
    replica_id id = 0;
    bool died = false;
  };

  std::deque<departure> latest_;
  std::deque<replica_id> explained_;
  std::uint64_t count_ = 0;
};

}  // namespace dynamo
