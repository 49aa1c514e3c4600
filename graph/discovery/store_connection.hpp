#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/types.hpp"
#include "transport/web/client.hpp"

namespace dynamo {

/// HTTP to etcd or Kubernetes: one call at a time, beside one streamed answer. One thread drives it, and any may call
/// `wake` and `interrupt`.
class store_connection {
public:
  store_connection(web::tls_files tls, std::chrono::milliseconds timeout);

  /// The answer, whatever its HTTP status.
  absl::StatusOr<web::reply> call(web::request what);

  /// Replaces the stream. It advances during `call` and `wait`.
  void open_stream(web::request what);
  void close_stream() { stream_ = {}; }

  /// The whole lines that have arrived since the last call. After the last of them, why the stream ended.
  absl::StatusOr<std::vector<std::string>> take_lines();

  /// Returns by the deadline, or sooner after `wake` or news on the stream.
  void wait(time_point deadline);
  void wake();

  /// Returns at the deadline, unless it is interrupted.
  void pause(time_point deadline);

  /// Makes `call` and `wait` return at once, now and from now on.
  void interrupt();
  bool interrupted() const { return interrupted_; }

private:
  struct bell;

  /// Handles replies until `is_done`, an interruption or the deadline.
  void run_until(const std::function<bool()>& is_done, time_point deadline);

  web::tls_files tls_;
  std::chrono::milliseconds timeout_;
  std::shared_ptr<bell> bell_;
  web::client client_;
  web::call stream_;
  std::string received_;
  std::optional<absl::Status> stream_end_;
  std::atomic<bool> woken_ = false;
  std::atomic<bool> interrupted_ = false;
};

}  // namespace dynamo
