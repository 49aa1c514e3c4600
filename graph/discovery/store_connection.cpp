#include "graph/discovery/store_connection.hpp"

#include <absl/strings/str_split.h>

#include <condition_variable>
#include <mutex>
#include <utility>

#include "base/units.hpp"

namespace dynamo {

using std::chrono::steady_clock;

struct store_connection::bell {
  void ring(std::function<void()> work = {}) {
    const std::lock_guard lock{mutex};
    if (work)
      task = std::move(work);
    has_rung = true;
    rung.notify_one();
  }

  std::mutex mutex;
  std::condition_variable rung;
  std::function<void()> task;
  bool has_rung = false;
};

store_connection::store_connection(web::tls_files tls, std::chrono::milliseconds timeout)
    : tls_{std::move(tls)},
      timeout_{timeout},
      bell_{std::make_shared<bell>()},
      client_{[ours = bell_](std::function<void()> task) { ours->ring(std::move(task)); }} {}

void store_connection::run_until(const std::function<bool()>& is_done, time_point deadline) {
  while (!interrupted_ && !is_done()) {
    std::unique_lock lock{bell_->mutex};
    if (!bell_->rung.wait_until(lock, deadline, [this] { return std::exchange(bell_->has_rung, false); }))
      return;
    const auto task = std::exchange(bell_->task, nullptr);
    lock.unlock();
    if (task)
      task();
  }
}

absl::StatusOr<web::reply> store_connection::call(web::request what) {
  what.tls = tls_;
  std::optional<web::reply> answer;
  const auto running = client_.fetch(std::move(what), [&](web::reply& whole) { answer = std::move(whole); });
  run_until([&] { return answer.has_value(); }, steady_clock::now() + timeout_);
  if (!answer)
    return interrupted_ ? absl::CancelledError("interrupted")
                        : make_error(absl::StatusCode::kUnavailable, "no answer within {:g} s", to_seconds(timeout_));
  DYNAMO_RETURN_IF_ERROR(answer->outcome);
  return *std::move(answer);
}

void store_connection::open_stream(web::request what) {
  what.tls = tls_;
  received_.clear();
  stream_end_.reset();
  const auto most = what.max_bytes;
  stream_ = client_.stream(std::move(what), [this, most](const web::reply& piece) {
    received_ += piece.body;
    if (received_.size() > most) {
      stream_end_ = absl::UnavailableError("the answer is larger than " + format_bytes(most));
      close_stream();
    } else if (piece.is_last) {
      stream_end_ = piece.outcome.ok() ? absl::UnavailableError("the watch ended") : piece.outcome;
    }
  });
}

absl::StatusOr<std::vector<std::string>> store_connection::take_lines() {
  const auto end = received_.rfind('\n');
  if (end == std::string::npos && stream_end_)
    return *stream_end_;
  if (end == std::string::npos)
    return std::vector<std::string>{};
  std::vector<std::string> lines = absl::StrSplit(received_.substr(0, end), '\n', absl::SkipWhitespace{});
  received_.erase(0, end + 1);
  return lines;
}

void store_connection::wait(time_point deadline) {
  run_until([this] { return stream_end_ || received_.find('\n') != std::string::npos || woken_.exchange(false); },
            deadline);
}

void store_connection::pause(time_point deadline) {
  run_until([] { return false; }, deadline);
}

void store_connection::wake() {
  woken_ = true;
  bell_->ring();
}

void store_connection::interrupt() {
  interrupted_ = true;
  bell_->ring();
}

}  // namespace dynamo
