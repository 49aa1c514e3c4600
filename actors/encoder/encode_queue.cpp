#include "actors/encoder/encode_queue.hpp"

#include <algorithm>
#include <iterator>
#include <tuple>

#include "base/units.hpp"

namespace dynamo {
namespace {

/// Room for embeddings that are being read, whatever the cache's size: the largest image that a known processor makes.
constexpr int spare_tokens = 16384;

/// Idle work never counts as the oldest.
constexpr auto seniority = [](const auto& claim) { return std::pair{!claim.rank.awaited, claim.since}; };

}  // namespace

absl::StatusOr<encode_queue> encode_queue::make(const vision_info& device, std::size_t cache_bytes, bool holds_values) {
  const std::size_t row_bytes = device.embedding_width * sizeof(float);
  const std::size_t spare_bytes = row_bytes * std::min(device.context_length, spare_tokens);
  DYNAMO_ASSIGN_OR_RETURN(auto cache, embedding_cache::make(cache_bytes, spare_bytes, holds_values));
  return encode_queue{std::move(cache), row_bytes};
}

std::uint64_t encode_queue::queued_tokens() const {
  std::uint64_t tokens = 0;
  for (const auto& [name, each] : jobs_)
    tokens += each.left_tokens;
  return tokens;
}

void encode_queue::describe(pb::EncoderLoad& load) const {
  load = counts_;
  load.set_cache_bytes(cache_.capacity());
  load.set_cached_bytes(cache_.stored_bytes());
  load.set_cached_images(cache_.entries());
  load.set_queued_images(jobs_.size());
  load.set_evictions(cache_.evictions());
}

void encode_queue::want(replica_id worker, const pb::EmbeddingWant& wanted, time_point now) {
  const want_id id{worker, wanted.id()};
  const auto& image = wanted.image();
  const auto name = fmt::format("{}:{}{}", wanted.cache_salt().size(), wanted.cache_salt(), image.key());
  const auto [entry, is_new] = wishes_.try_emplace(id, wish{.name = name,
                                                            .gateway = wanted.gateway(),
                                                            .rank = urgency::of(wanted.hints()),
                                                            .since = now - from_seconds(wanted.waited_ms() / 1000),
                                                            .suspect = wanted.suspect()});
  if (!is_new)
    return;
  if (cache_.acquire(name)) {
    entry->second.holds = true;
    counts_.set_hits(counts_.hits() + 1);
    news_.push_back({id, encode_news::kind::ready, /*was_cached=*/true});
    return;
  }
  if (const auto bytes = image.tokens() * row_bytes_; bytes > cache_.total_bytes()) {
    counts_.set_failures(counts_.failures() + 1);
    refuse(id, invalid("has embeddings of {}, and an encoder has room for {}; raise its embedding_cache",
                       format_bytes(bytes), format_bytes(cache_.total_bytes())));
    return;
  }
  auto& work = jobs_[name];
  if (work.task) {
    counts_.set_joins(counts_.joins() + 1);
  } else {
    work = {.task = std::make_shared<encode_task>(encode_task{.image = image}),
            .serial = ++last_serial_,
            .left_tokens = static_cast<int>(image.tokens()),
            .has_file = !cache_.holds_values()};
  }
  work.wanters.push_back(id);
  if (work.started)
    news_.push_back({id, encode_news::kind::started});
  may_ask_ = true;
}

void encode_queue::drop(const want_id& id) {
  const auto entry = wishes_.extract(id);
  if (!entry)
    return;
  std::erase_if(news_, [&](const encode_news& each) { return each.id == id; });
  const auto& gone = entry.mapped();
  if (gone.holds)
    cache_.release(gone.name);
  else if (const auto found = jobs_.find(gone.name); found != jobs_.end())
    std::erase(found->second.wanters, id);
  settle();
}

void encode_queue::refuse(const want_id& id, const absl::Status& cause) {
  if (const auto found = jobs_.find(wishes_.at(id).name); found != jobs_.end())
    std::erase(found->second.wanters, id);
  wishes_.erase(id);
  news_.push_back({.id = id, .what = encode_news::kind::refused, .cause = cause});
}

void encode_queue::drop_gateways(const std::function<bool(replica_id)>& has_gone) {
  for (auto& [name, each] : jobs_) {
    if (!each.has_file && each.source != 0 && has_gone(each.source))
      each.source = 0;
    for (const auto& id : std::vector{each.wanters})
      if (has_gone(wishes_.at(id).gateway))
        refuse(id, absl::UnavailableError("the encoder cannot reach the gateway that has the file"));
  }
  settle();
}

std::vector<encode_queue::claim> encode_queue::in_order() {
  std::vector<claim> claims;
  for (auto& [name, each] : jobs_) {
    if (each.wanters.empty())
      continue;
    const auto& first = wishes_.at(each.wanters.front());
    auto& best = claims.emplace_back(claim{&each, first.rank, first.since});
    for (const auto& id : each.wanters) {
      const auto& other = wishes_.at(id);
      best = {&each, std::max(best.rank, other.rank), std::min(best.since, other.since), best.suspect || other.suspect};
    }
  }
  std::ranges::sort(claims, [](const claim& a, const claim& b) {
    return a.rank != b.rank ? a.rank > b.rank : std::tie(a.since, a.work->serial) < std::tie(b.since, b.work->serial);
  });
  return claims;
}

std::vector<encode_queue::file_ask> encode_queue::take_asks() {
  std::vector<file_ask> asks;
  if (!std::exchange(may_ask_, false) || !cache_.holds_values())
    return asks;
  const auto claims = in_order();
  // The oldest is owed a turn now and then, however many are more urgent.
  const auto oldest = std::ranges::min_element(claims, {}, seniority);
  std::map<replica_id, int> ahead;
  for (const auto& each : claims) {
    auto& work = *each.work;
    const auto gateway = wishes_.at(work.wanters.front()).gateway;
    if ((++ahead[gateway] <= files_ahead || &each == &*oldest) && work.source == 0) {
      work.source = gateway;
      asks.push_back({gateway, work.task->image.key()});
    }
  }
  return asks;
}

void encode_queue::on_file(replica_id gateway, const std::string& key, std::string content) {
  const auto file = std::make_shared<const std::string>(std::move(content));
  for (auto& [name, each] : jobs_) {
    if (each.has_file || each.source != gateway || each.task->image.key() != key)
      continue;
    if (!file->empty()) {
      each.task->file = file;
      each.has_file = true;
      continue;
    }
    // One that came after the question is refused too, and asks again.
    each.source = 0;
    for (const auto& id : std::vector{each.wanters})
      if (wishes_.at(id).gateway == gateway)
        refuse(id, absl::UnavailableError("the gateway no longer has the file"));
  }
  settle();
}

std::vector<std::shared_ptr<encode_task>> encode_queue::plan_launch(int most_tokens, time_point now) {
  // What waits for room has it as soon as a reader is done or its lease lapses, and neither needs a launch.
  if (std::ranges::any_of(jobs_,
                          [](const auto& each) { return each.second.in_launch || each.second.left_tokens == 0; }))
    return {};
  auto claims = in_order();
  std::erase_if(claims, [](const claim& each) { return !each.work->has_file; });
  if (claims.empty())
    return {};
  const auto oldest = std::ranges::min_element(claims, {}, seniority);
  const bool passes_oldest = oldest->rank.awaited && oldest->rank < claims.front().rank;
  const bool is_owed = passes_oldest && turns_.favours_oldest(now - oldest->since);
  turns_.note_turn(passes_oldest && !is_owed);
  if (is_owed)
    std::rotate(claims.begin(), oldest, std::next(oldest));

  std::vector<std::shared_ptr<encode_task>> tasks;
  std::int64_t tokens = 0;
  for (const auto& each : claims) {
    // A less urgent image would only make the launch longer for those before it.
    if (!tasks.empty() &&
        (tokens >= most_tokens || each.suspect || claims.front().suspect || each.rank != claims.front().rank))
      break;
    auto& work = *each.work;
    tokens += work.left_tokens;
    work.in_launch = true;
    tasks.push_back(work.task);
    if (!std::exchange(work.started, true))
      for (const auto& id : work.wanters)
        news_.push_back({id, encode_news::kind::started});
  }
  return tasks;
}

void encode_queue::complete_launch(double seconds) {
  counts_.set_encode_seconds(counts_.encode_seconds() + seconds);
  for (auto next = jobs_.begin(); next != jobs_.end();) {
    const auto current = next++;
    auto& work = current->second;
    if (!std::exchange(work.in_launch, false))
      continue;
    if (const auto& task = *work.task; task.status.ok()) {
      const int left = static_cast<int>(task.image.tokens()) - task.done_tokens;
      counts_.set_encoded_tokens(counts_.encoded_tokens() + std::exchange(work.left_tokens, left) - left);
      counts_.set_encoded_images(counts_.encoded_images() + (left == 0 ? 1 : 0));
      continue;
    }
    counts_.set_failures(counts_.failures() + 1);
    for (const auto& id : std::vector{work.wanters})
      refuse(id, absl::InvalidArgumentError(work.task->status.message()));
    jobs_.erase(current);
  }
  settle();
}

bool encode_queue::store(const std::string& name, job& finished) {
  if (!cache_.insert(name, finished.task->image.tokens() * row_bytes_, finished.task->embeddings))
    return false;
  for (const auto& id : finished.wanters) {
    wishes_.at(id).holds = cache_.acquire(name);
    news_.push_back({id, encode_news::kind::ready, /*was_cached=*/id != finished.wanters.front()});
  }
  cache_.release(name);
  return true;
}

/// Stores what is finished, as far as there is room, and ends what nobody wants.
void encode_queue::settle() {
  may_ask_ = true;
  for (auto next = jobs_.begin(); next != jobs_.end();) {
    auto& [name, work] = *next;
    const bool is_over = !work.in_launch && ((work.left_tokens == 0 && store(name, work)) || work.wanters.empty());
    next = is_over ? jobs_.erase(next) : std::next(next);
  }
}

bool encode_queue::is_ready(const want_id& id) const {
  const auto found = wishes_.find(id);
  return found != wishes_.end() && found->second.holds;
}

}  // namespace dynamo
