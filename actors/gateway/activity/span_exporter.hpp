#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "actors/gateway/activity/request_record.hpp"
#include "transport/proto/graph.pb.h"
#include "transport/web/message.hpp"

namespace dynamo {

/// Sends traces to an OTLP collector, from a thread of its own. No request waits for the collector: what it does not
/// take is dropped. Thread-safe.
class span_exporter {
public:
  explicit span_exporter(const pb::TraceSettings& settings);

  /// A new trace, for the part of the requests without one that is sampled.
  std::optional<trace_context> start_trace() const;

  /// Unless its trace is not sampled.
  void add(std::shared_ptr<const request_record> record);

private:
  void run(const std::stop_token& stop);
  void warn(std::string_view cause);

  const double share_;
  web::request pattern_;
  std::string service_;
  time_point next_warning_;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::vector<std::shared_ptr<const request_record>> waiting_;
  bool has_dropped_ = false;
  std::jthread thread_;  // Last, so that it ends first. It sends what waits before that.
};

}  // namespace dynamo
