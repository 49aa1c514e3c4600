#pragma once

#include <chrono>
#include <memory>
#include <string>

#include "actors/gateway/scaler.hpp"
#include "base/status.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo {

class frontend_set;

/// The gateway's HTTP API, on threads of its own. Its methods are thread-safe.
class http_gateway {
public:
  /// Binds at once. Until `attach`, /live answers and the other routes give 503.
  static absl::StatusOr<std::unique_ptr<http_gateway>> listen(const pb::GatewaySettings& options, scaler scale,
                                                              count_reader wanted);

  http_gateway(const http_gateway&) = delete;
  http_gateway& operator=(const http_gateway&) = delete;
  ~http_gateway();

  /// Opens the API, or switches it to other models and settings.
  void attach(std::shared_ptr<const frontend_set> frontends);

  /// "http://127.0.0.1:8000", with the port that was bound.
  std::string url() const;

  /// Sends what is queued for at most `flush_time` or a second, cancels what still runs, closes every connection and
  /// joins the threads. After it, nothing here calls the dispatcher. The destructor calls it too.
  void stop(std::chrono::milliseconds flush_time = {});

private:
  struct state;
  explicit http_gateway(std::unique_ptr<state> parts);
  std::unique_ptr<state> state_;
};

}  // namespace dynamo
