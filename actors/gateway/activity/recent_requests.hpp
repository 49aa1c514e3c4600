#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>

#include "actors/gateway/activity/request_record.hpp"

namespace dynamo {

/// The last requests that a gateway has ended. Thread-safe.
class recent_requests {
public:
  using list = std::deque<std::shared_ptr<const request_record>>;

  void add(std::shared_ptr<const request_record> record) {
    const std::scoped_lock lock{mutex_};
    newest_first_.push_front(std::move(record));
    if (newest_first_.size() > kept)
      newest_first_.pop_back();
  }

  list read(time_point now) {
    watched_until_ = now + attention;
    const std::scoped_lock lock{mutex_};
    return newest_first_;
  }

  /// Whether somebody has lately read them, for whom routers should list what they have weighed.
  bool is_watched(time_point now) const { return now < watched_until_.load(); }

private:
  static constexpr std::size_t kept = 100;
  static constexpr std::chrono::seconds attention{10};

  std::mutex mutex_;
  list newest_first_;
  std::atomic<time_point> watched_until_;
};

}  // namespace dynamo
