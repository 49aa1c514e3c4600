#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "base/status.hpp"
#include "base/types.hpp"

namespace dynamo {

/// HTTP to etcd's JSON gateway: one call at a time, beside one streamed answer. It uses no proxy. One thread drives it,
/// and any may call `wake` and `interrupt`.
class etcd_connection {
public:
  /// `certificates` is the folder for https.
  etcd_connection(std::string certificates, std::chrono::milliseconds timeout);
  etcd_connection(const etcd_connection&) = delete;
  etcd_connection& operator=(const etcd_connection&) = delete;
  ~etcd_connection();

  /// The body of the answer, whatever its HTTP status.
  absl::StatusOr<std::string> post(const std::string& url, const std::string& body);

  /// Replaces the stream. It advances during `post` and `wait`.
  void open_stream(const std::string& url, const std::string& body);
  void close_stream();

  /// The whole lines that have arrived since the last call. After the last of them, why the stream ended.
  absl::StatusOr<std::vector<std::string>> take_lines();

  /// Returns by the deadline, or sooner after `wake` or news on the stream.
  void wait(time_point deadline);
  void wake();

  /// Makes `post` and `wait` return at once, now and from now on.
  void interrupt();
  bool interrupted() const { return interrupted_; }

private:
  struct transfer;

  std::unique_ptr<transfer> start(const std::string& url, const std::string& body);
  void advance();

  std::string certificates_;
  std::chrono::milliseconds timeout_;
  std::unique_ptr<void, void (*)(void*)> multi_;
  std::unique_ptr<transfer> stream_;
  std::atomic<bool> woken_ = false;
  std::atomic<bool> interrupted_ = false;
};

}  // namespace dynamo
