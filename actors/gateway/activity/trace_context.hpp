#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace dynamo {

/// The trace that a request belongs to, with its ids in hex.
struct trace_context {
  std::string trace_id;
  std::string parent_id;  ///< Empty if the trace starts here.
  std::string state;
  bool is_sampled = true;

  /// From the headers of W3C Trace Context. Nothing if `traceparent` is malformed, which starts a new trace.
  static std::optional<trace_context> parse(std::string_view traceparent, std::string_view tracestate);
};

}  // namespace dynamo
