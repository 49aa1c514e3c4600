#pragma once

#include <algorithm>
#include <array>
#include <chrono>
#include <optional>
#include <string>
#include <string_view>

#include "actors/gateway/frontend/text_request.hpp"

namespace dynamo {

/// How a request has gone. It holds none of the request's text.
struct request_record {
  struct phase {
    std::string_view name;
    double ms = 0;
  };

  std::string id;
  std::string model;
  std::string tenant;
  std::string_view endpoint;    ///< These two are literals.
  std::string_view error_type;  ///< Empty for a success.
  std::optional<trace_context> trace;
  std::chrono::system_clock::time_point arrival;
  request_usage usage;
  std::optional<double> first_token_ms;
  double total_ms = 0;
  pb::Prefill prefill;  ///< The first that came, with the last workers.
  std::uint32_t failovers = 0;
  std::uint32_t moves = 0;

  /// In their order. The last begins with the first token.
  std::array<phase, 5> phases() const {
    // A worker counts the wait for embeddings as time in its queue.
    return {{{"queue", prefill.routing().queue_ms() + std::max(prefill.wait_ms() - prefill.encoding().ms(), 0.0)},
             {"encode", prefill.encoding().ms()},
             {"prefill", prefill.compute_ms()},
             {"transfer", prefill.transfer_ms()},
             {"decode", total_ms - first_token_ms.value_or(total_ms)}}};
  }
};

}  // namespace dynamo
