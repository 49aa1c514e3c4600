#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "base/types.hpp"
#include "base/unique_fd.hpp"
#include "transport/web/message.hpp"

namespace dynamo::web {

/// Where the loop leaves the replies for one reader.
struct inbox {
  std::function<void()> wake;  ///< Called once for all that arrives until `replies` is taken.
  std::mutex mutex;
  std::map<std::uint64_t, reply> replies;
  bool is_woken = false;
};

/// One thread that runs all of a process's exchanges through libcurl and epoll. It uses no proxy and follows no
/// redirect. Thread-safe.
class event_loop {
public:
  /// It lives for as long as somebody holds it.
  static std::shared_ptr<event_loop> shared();

  event_loop();
  event_loop(const event_loop&) = delete;
  event_loop& operator=(const event_loop&) = delete;
  ~event_loop();

  /// Returns the number under which the reply arrives, in pieces if `streams`.
  std::uint64_t start(request what, bool streams, std::shared_ptr<inbox> to);
  void cancel(std::uint64_t number);

private:
  struct transfer;

  void run();
  /// False when it is to stop.
  bool take_orders();
  void collect_ended();
  void deliver();

  unique_fd epoll_;
  unique_fd bell_;
  std::unique_ptr<void, void (*)(void*)> multi_;

  std::mutex mutex_;  // Guards the next four.
  std::uint64_t numbers_ = 0;
  std::vector<std::unique_ptr<transfer>> started_;
  std::vector<std::uint64_t> cancelled_;
  bool is_stopping_ = false;

  // The thread's own.
  std::map<std::uint64_t, std::unique_ptr<transfer>> running_;
  std::vector<std::uint64_t> have_news_;
  time_point timer_ = time_point::max();

  std::thread thread_;
};

}  // namespace dynamo::web
