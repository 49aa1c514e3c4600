#include "actors/gateway/frontend/image_loader.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "actors/gateway/frontend/image_prover.hpp"
#include "base/units.hpp"
#include "media/fetcher.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo {
namespace {

using shared_bytes = std::shared_ptr<const std::string>;

absl::Status shutting_down() {
  return absl::UnavailableError("the server is shutting down");
}

/// Counts strings for as long as they live, which may be longer than it does.
class byte_budget {
public:
  absl::StatusOr<shared_bytes> hold(std::string bytes, std::uint64_t limit) const {
    bytes.shrink_to_fit();
    auto held = std::make_shared<const holding>(std::move(bytes), used_);
    if (*used_ > limit)
      return make_error(absl::StatusCode::kResourceExhausted,
                        "the images of running requests fill the limit of {}; try again shortly", format_bytes(limit));
    return shared_bytes{held, &held->bytes};
  }

private:
  using counter = std::shared_ptr<std::atomic<std::uint64_t>>;

  struct holding {
    holding(std::string content, counter total) : bytes{std::move(content)}, used{std::move(total)} {
      *used += bytes.size();
    }
    holding(const holding&) = delete;
    holding& operator=(const holding&) = delete;
    ~holding() { *used -= bytes.size(); }

    std::string bytes;
    counter used;
  };

  counter used_ = std::make_shared<std::atomic<std::uint64_t>>(0);
};

/// One distinct URL of a request.
struct item {
  std::string field;  // Of its first use.
  shared_bytes url;   // Until there is a file, or one is being made of it.
  media::fetcher::ticket fetch;
  loaded_image image;
};

struct job {
  std::vector<item> items;
  std::vector<std::size_t> item_of_source;
  std::size_t unproved = 0;
  media::fetch_options fetching;
  std::uint64_t max_pixels = 0;
  std::uint64_t byte_limit = 0;
  image_loader::completion done;
};

struct task {
  std::uint64_t job = 0;
  std::size_t item = 0;
};

/// Adds the key of the setting that has refused an image, which media/ does not know.
absl::Status with_key(const absl::Status& cause) {
  static constexpr auto keys = std::to_array<std::pair<std::string_view, std::string_view>>({
      {"pixels, more than the limit", "max_image_pixels"},
      {"is larger than the limit", "max_image_bytes"},
      {"timed out", "image_fetch_timeout"},
      {"not among the allowed hosts", "image_hosts"},
  });
  const auto message = message_of(cause);
  for (const auto& [words, key] : keys)
    if (message.find(words) != std::string::npos && !message.ends_with(" a side"))
      return invalid("{} (the gateway's {})", message, key);
  return cause;
}

}  // namespace

/// Jobs are told and destroyed only once the lock is free, because a completion may own its ticket.
class image_loader::state {
public:
  explicit state(const loader_limits& limits) : limits_{limits} {}

  absl::StatusOr<std::uint64_t> add(std::vector<image_source> sources, const pb::ImageSettings& settings,
                                    completion done) {
    DYNAMO_ASSIGN_OR_RETURN(auto made, job_of(std::move(sources), settings));
    made.done = std::move(done);
    const std::scoped_lock lock{mutex_};
    if (stopped_)
      return shutting_down();
    if (jobs_.size() >= limits_.requests)
      return make_error(absl::StatusCode::kResourceExhausted,
                        "the limit of {} requests are waiting for their images; try again shortly", limits_.requests);
    while (threads_.size() < limits_.threads)
      threads_.emplace_back([this] { run(); });
    const auto id = ++last_id_;
    for (std::size_t i = 0; i < made.items.size(); ++i) {
      if (auto& each = made.items[i]; media::is_data_url(*each.url))
        to_prove_.push_back({id, i});
      else
        each.fetch = fetch(*each.url, made.fetching, {id, i});
    }
    jobs_.emplace(id, std::move(made));
    changed_.notify_all();
    return id;
  }

  void abandon(std::uint64_t id) {
    std::unique_lock lock{mutex_};
    if (jobs_.contains(id))
      take(id, lock);
  }

  void stop() {
    std::unique_lock lock{mutex_};
    stopped_ = true;
    const auto jobs = std::exchange(jobs_, {});
    const auto threads = std::exchange(threads_, {});
    const auto fetcher = std::move(fetcher_);
    lock.unlock();
    changed_.notify_all();
    for (const auto& [id, each] : jobs)
      each.done(shutting_down());
  }

private:
  absl::StatusOr<job> job_of(std::vector<image_source> sources, const pb::ImageSettings& settings) const {
    job made{.fetching = {settings.max_bytes(),
                          std::chrono::milliseconds{settings.fetch_timeout_ms()},
                          {settings.allowed_hosts().begin(), settings.allowed_hosts().end()}},
             .max_pixels = settings.max_pixels(),
             // A file lies beside its base64 for a moment.
             .byte_limit = std::max(limits_.bytes, 3 * settings.max_bytes() * settings.max_images())};
    std::map<std::string_view, std::size_t> by_url;
    for (auto& source : sources) {
      auto known = by_url.find(source.url);
      if (known == by_url.end()) {
        DYNAMO_ASSIGN_OR_RETURN(auto url, budget_.hold(std::move(source.url), made.byte_limit));
        known = by_url.emplace(*url, made.items.size()).first;
        made.items.push_back({std::move(source.field), std::move(url)});
      }
      made.item_of_source.push_back(known->second);
    }
    made.unproved = made.items.size();
    return made;
  }

  /// Unlocks, like the next two.
  job take(std::uint64_t id, std::unique_lock<std::mutex>& lock) {
    auto taken = std::move(jobs_.extract(id).mapped());
    std::erase_if(to_prove_, [id](const task& each) { return each.job == id; });
    lock.unlock();
    return taken;
  }

  void fail(task failed, const absl::Status& cause, std::unique_lock<std::mutex>& lock) {
    const auto ended = take(failed.job, lock);
    ended.done(absl::IsResourceExhausted(cause) ? cause : blame_image(ended.items[failed.item].field, with_key(cause)));
  }

  void finish(std::uint64_t id, std::unique_lock<std::mutex>& lock) {
    const auto ended = take(id, lock);
    std::vector<loaded_image> images;
    images.reserve(ended.item_of_source.size());
    for (const auto index : ended.item_of_source)
      images.push_back(ended.items[index].image);
    ended.done(std::move(images));
  }

  media::fetcher::ticket fetch(const std::string& url, const media::fetch_options& options, task wanted) {
    if (!fetcher_)
      fetcher_ = std::make_unique<media::fetcher>();
    return fetcher_->fetch(url, options,
                           [this, wanted](absl::StatusOr<std::string> body) { on_fetched(wanted, std::move(body)); });
  }

  void on_fetched(task done, absl::StatusOr<std::string> body) {
    std::unique_lock lock{mutex_};
    const auto owner = jobs_.find(done.job);
    if (owner == jobs_.end())
      return;
    auto file = hold(std::move(body), owner->second.byte_limit);
    if (!file.ok()) {
      fail(done, file.status(), lock);
      return;
    }
    auto& fetched = owner->second.items[done.item];
    fetched.url = nullptr;
    fetched.image.file = *std::move(file);
    to_prove_.push_back(done);
    changed_.notify_one();
  }

  absl::StatusOr<shared_bytes> hold(absl::StatusOr<std::string> file, std::uint64_t limit) const {
    DYNAMO_RETURN_IF_ERROR(file.status());
    return budget_.hold(*std::move(file), limit);
  }

  void run() {
    while (true) {
      std::unique_lock lock{mutex_};
      changed_.wait(lock, [this] { return stopped_ || !to_prove_.empty(); });
      if (stopped_)
        return;
      const auto next = to_prove_.front();
      to_prove_.pop_front();
      // Requests take turns, so that one with many large files does not hold up the rest.
      std::ranges::stable_partition(to_prove_, [&](const task& each) { return each.job != next.job; });
      auto image = prove(next, lock);
      const auto owner = jobs_.find(next.job);
      if (owner == jobs_.end())
        continue;
      if (!image.ok()) {
        fail(next, image.status(), lock);
        continue;
      }
      owner->second.items[next.item].image = *std::move(image);
      if (--owner->second.unproved == 0)
        finish(next.job, lock);
    }
  }

  /// Works without the lock, and the job may end meanwhile.
  absl::StatusOr<loaded_image> prove(task next, std::unique_lock<std::mutex>& lock) {
    auto& owner = jobs_.at(next.job);
    auto& input = owner.items[next.item];
    auto work = [this, url = std::move(input.url), image = std::move(input.image), max_pixels = owner.max_pixels,
                 max_bytes = owner.fetching.max_bytes,
                 byte_limit = owner.byte_limit]() mutable -> absl::StatusOr<loaded_image> {
      if (url) {
        DYNAMO_ASSIGN_OR_RETURN(image.file, hold(media::read_data_url(*url, max_bytes), byte_limit));
        url = nullptr;
      }
      DYNAMO_ASSIGN_OR_RETURN(image.size, prover_.prove(*image.file, max_pixels));
      return std::move(image);
    };
    lock.unlock();
    absl::StatusOr<loaded_image> result;
    try {
      result = work();
    } catch (const std::bad_alloc&) {
      result = absl::ResourceExhaustedError("there is no memory to decode an image in; try again shortly");
    }
    lock.lock();
    return result;
  }

  const loader_limits limits_;
  const byte_budget budget_{};
  image_prover prover_;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool stopped_ = false;
  std::uint64_t last_id_ = 0;
  std::map<std::uint64_t, job> jobs_;
  std::deque<task> to_prove_;
  std::unique_ptr<media::fetcher> fetcher_;
  std::vector<std::jthread> threads_;
};

image_loader::image_loader(const loader_limits& limits) : state_{std::make_shared<state>(limits)} {}

image_loader::~image_loader() {
  stop();
}

absl::StatusOr<image_loader::ticket> image_loader::load(std::vector<image_source> sources,
                                                        const pb::ImageSettings& settings, completion done) {
  DYNAMO_ASSERT(!sources.empty());
  DYNAMO_ASSIGN_OR_RETURN(const auto id, state_->add(std::move(sources), settings, std::move(done)));
  return ticket{state_.get(), [loader = std::weak_ptr{state_}, id](void* /*unowned*/) {
                  if (const auto alive = loader.lock())
                    alive->abandon(id);
                }};
}

void image_loader::stop() {
  state_->stop();
}

}  // namespace dynamo
