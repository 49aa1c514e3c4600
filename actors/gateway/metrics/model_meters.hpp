#pragma once

#include <prometheus/histogram.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "actors/gateway/metrics/exposition.hpp"

namespace dynamo::metrics {

/// How a request has ended. The texts are literals, so that no client's text can become a label.
struct request_outcome {
  std::string_view endpoint;
  bool streams = false;
  std::string_view error_type;  ///< Empty for a success.

  auto operator<=>(const request_outcome&) const = default;
};

inline constexpr std::string_view cancelled_error = "cancelled";
inline constexpr std::string_view overload_error = "overload";

/// What has become of a speculative prefill.
enum class speculation : std::uint8_t { completed, no_gain, too_long, refused, overload, expired, dropped };
inline constexpr std::array speculation_names{"completed", "no_gain", "too_long", "refused",
                                              "overload",  "expired", "dropped"};

/// What one gateway has seen of the requests for one model. Thread-safe.
class model_meters {
public:
  explicit model_meters(std::string name);

  const std::string& name() const { return name_; }
  void count(const request_outcome& outcome);
  void count(speculation outcome) { ++speculations_[static_cast<std::size_t>(outcome)]; }

  /// The counts of requests by outcome.
  void expose_outcomes(exposition& out) const;
  /// All the rest.
  void expose_traffic(exposition& out) const;

  std::atomic<std::int64_t> active_requests = 0;
  std::atomic<std::int64_t> queued_requests = 0;
  std::atomic<std::uint64_t> output_tokens = 0;
  std::atomic<std::uint64_t> failovers_before_output = 0;
  std::atomic<std::uint64_t> failovers_in_output = 0;
  std::atomic<std::uint64_t> moves = 0;
  prometheus::Histogram request_seconds;
  prometheus::Histogram first_token_seconds;
  prometheus::Histogram inter_token_seconds;
  prometheus::Histogram input_sequence_tokens;
  prometheus::Histogram output_sequence_tokens;
  prometheus::Histogram cached_tokens;

private:
  const std::string name_;
  std::array<std::atomic<std::uint64_t>, speculation_names.size()> speculations_{};
  mutable std::mutex mutex_;
  std::map<request_outcome, std::uint64_t> outcomes_;
};

/// Bounds at 1, 2 and 5 times each power of ten from 10^`low`, up to 10^`high`.
prometheus::Histogram::BucketBoundaries decades(int low, int high);

}  // namespace dynamo::metrics
