#include "media/fetcher.hpp"

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>
#include <thread>

#include "media/fetching/download.hpp"

namespace dynamo::media {

class fetcher::loop {
public:
  using clock = std::chrono::steady_clock;

  struct job {
    std::string url;
    fetch_options options;
    completion done;
    clock::time_point deadline;
    std::shared_ptr<const std::atomic<bool>> abandoned;
    std::unique_ptr<download> transfer;  ///< Null until it has its turn.
    bool has_queued = false;
  };

  loop() {
    [[maybe_unused]] static const auto initialised = curl_global_init(CURL_GLOBAL_DEFAULT);
    multi_.reset(curl_multi_init());
    DYNAMO_ASSERT(multi_ != nullptr);
    curl_multi_setopt(multi_.get(), CURLMOPT_PIPELINING, CURLPIPE_NOTHING);
    thread_ = std::thread{[this] { run(); }};
  }

  void add(job next) {
    const std::lock_guard lock{mutex_};
    arrived_.push_back(std::move(next));
    wake();
  }

  void wake() { curl_multi_wakeup(multi_.get()); }

  /// Not left to the destructor, which the last ticket may run on any thread.
  void stop() {
    stopping_ = true;
    wake();
    thread_.join();
  }

private:
  using position = std::list<job>::iterator;

  void run() {
    while (!stopping_) {
      take_arrivals();
      const auto patience = review_jobs();
      curl_multi_poll(multi_.get(), nullptr, 0, static_cast<int>(patience.count()), nullptr);
      int running = 0;
      curl_multi_perform(multi_.get(), &running);
      collect_results();
    }
    take_arrivals();
    while (!jobs_.empty())
      drop(jobs_.begin());
  }

  void take_arrivals() {
    const std::lock_guard lock{mutex_};
    jobs_.splice(jobs_.end(), arrived_);
  }

  /// Ends those that are unwanted or late and starts those that have room. Returns the time to the next deadline.
  std::chrono::milliseconds review_jobs() {
    const auto now = clock::now();
    auto next = now + std::chrono::minutes{1};
    // Those under way come first in the list, so the room that they leave is taken in the same pass.
    for (auto rest = jobs_.begin(); rest != jobs_.end();) {
      const auto at = rest++;
      next = std::min(next, std::max(at->deadline, now));
      if (*at->abandoned)
        drop(at);
      else if (at->deadline <= now && at->has_queued)
        complete(at, absl::ResourceExhaustedError(
                         "an image has timed out waiting behind other downloads; try again shortly"));
      else if (at->deadline <= now)
        complete(at, invalid("cannot be fetched: it timed out after {} ms", at->options.timeout.count()));
      else if (at->transfer == nullptr && transfers_ < max_connections)
        start(at);
      else if (at->transfer == nullptr)
        at->has_queued = true;
    }
    return std::chrono::ceil<std::chrono::milliseconds>(next - now);
  }

  void start(position at) {
    auto transfer = download::make(at->url, at->options);
    if (!transfer.ok())
      return complete(at, transfer.status());
    at->transfer = *std::move(transfer);
    ++transfers_;
    curl_multi_add_handle(multi_.get(), at->transfer->handle());
  }

  void collect_results() {
    int left = 0;
    while (const auto* message = curl_multi_info_read(multi_.get(), &left)) {
      CURL* handle = message->easy_handle;
      const auto code = message->data.result;
      const auto at = std::ranges::find_if(
          jobs_, [&](const job& each) { return each.transfer != nullptr && each.transfer->handle() == handle; });
      curl_multi_remove_handle(multi_.get(), handle);
      if (auto result = at->transfer->finish(code))
        complete(at, *std::move(result));
      else
        curl_multi_add_handle(multi_.get(), handle);
    }
  }

  void complete(position at, absl::StatusOr<std::string> result) {
    if (!*at->abandoned && !stopping_)
      at->done(std::move(result));
    drop(at);
  }

  void drop(position at) {
    if (at->transfer != nullptr) {
      curl_multi_remove_handle(multi_.get(), at->transfer->handle());
      --transfers_;
    }
    jobs_.erase(at);
  }

  std::unique_ptr<CURLM, CURLMcode (*)(CURLM*)> multi_{nullptr, curl_multi_cleanup};
  std::mutex mutex_;
  std::list<job> arrived_;  // Guarded by the mutex.
  std::list<job> jobs_;     // In the order of their arrival.
  int transfers_ = 0;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

fetcher::fetcher() : loop_{std::make_shared<loop>()} {}

fetcher::~fetcher() {
  loop_->stop();
}

fetcher::ticket fetcher::fetch(std::string url, fetch_options options, completion done) {
  const auto abandoned = std::make_shared<std::atomic<bool>>(false);
  // Anything longer would overflow the clock.
  const auto deadline =
      loop::clock::now() + std::min<std::chrono::milliseconds>(options.timeout, std::chrono::years{1});
  loop_->add({std::move(url), std::move(options), std::move(done), deadline, abandoned});
  return {abandoned.get(), [abandoned, owner = std::weak_ptr{loop_}](void* /*flag*/) {
            *abandoned = true;
            if (const auto running = owner.lock())
              running->wake();
          }};
}

}  // namespace dynamo::media
