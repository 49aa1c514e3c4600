/// The order in which sequences are served, in a router's queue and in a worker alike.
#pragma once

#include <chrono>
#include <compare>
#include <cstdint>

#include "base/types.hpp"
#include "transport/proto/sequence.pb.h"

namespace dynamo {

/// The greater goes first, and among equals the older.
struct urgency {
  bool awaited = true;  ///< False for idle work.
  std::uint32_t strict_priority = 0;
  double priority = 0;
  bool is_light = false;

  static urgency of(const pb::Hints& hints) {
    return {!hints.idle(), hints.strict_priority(), hints.priority(), hints.is_light()};
  }

  friend std::partial_ordering operator<=>(const urgency&, const urgency&) = default;
};

/// Keeps the urgent from starving the rest: once the oldest has waited long, every fifth turn is its own. Idle work
/// never counts as the oldest.
class turn_keeper {
public:
  static constexpr int most_passes = 4;
  static constexpr std::chrono::seconds patience{2};

  bool favours_oldest(time_point::duration waited) const { return passes_ >= most_passes && waited >= patience; }

  void note_turn(bool passed_oldest) { passes_ = passed_oldest ? passes_ + (passes_ < most_passes ? 1 : 0) : 0; }

private:
  int passes_ = 0;
};

}  // namespace dynamo
