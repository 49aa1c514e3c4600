#pragma once

#include <algorithm>
#include <limits>

#include "transport/proto/sequence.pb.h"

namespace dynamo {

/// What requests are judged by: the gateway's limits, or if it sets none, a first token within the larger of 2 s and
/// five times the unloaded time, and 50 ms a token.
inline pb::Slo slo_or_default(pb::Slo slo) {
  if (slo.ttft_ms() == 0 && slo.ttft_slowdown() == 0 && slo.itl_ms() == 0) {
    slo.set_ttft_ms(2000);
    slo.set_ttft_slowdown(5);
    slo.set_itl_ms(50);
  }
  return slo;
}

/// Seconds, for a prompt that an idle worker would answer in `unloaded_seconds`. Infinite if there is no limit.
inline double ttft_limit(const pb::Slo& slo, double unloaded_seconds) {
  const double limit = std::max(static_cast<double>(slo.ttft_ms()) / 1000, slo.ttft_slowdown() * unloaded_seconds);
  return limit > 0 ? limit : std::numeric_limits<double>::infinity();
}

inline double itl_limit(const pb::Slo& slo) {
  return slo.itl_ms() > 0 ? static_cast<double>(slo.itl_ms()) / 1000 : std::numeric_limits<double>::infinity();
}

}  // namespace dynamo
