#pragma once

#include <memory>
#include <mutex>
#include <thread>

#include "actors/gateway/http/connection.hpp"
#include "actors/gateway/http/responder.hpp"
#include "base/status.hpp"
#include "base/unique_fd.hpp"

namespace dynamo::http {

/// An HTTP/1.1 server in which waiting costs no thread. One thread does all the I/O through epoll; a few others run
/// the service for requests that have arrived in full.
class server {
public:
  /// `routes` must live until `stop` returns.
  static absl::StatusOr<std::unique_ptr<server>> start(unique_fd listening, const limits& bounds, service& routes);

  server(const server&) = delete;
  server& operator=(const server&) = delete;
  ~server();

  /// Gives the replies that are owed `flush_time` or a second, then closes every connection and joins the threads.
  /// Thread-safe.
  void stop(std::chrono::milliseconds flush_time = {});

private:
  class event_loop;
  explicit server(std::unique_ptr<event_loop> loop);

  std::unique_ptr<event_loop> loop_;
  std::thread thread_;
  std::once_flag stopped_;
};

}  // namespace dynamo::http
