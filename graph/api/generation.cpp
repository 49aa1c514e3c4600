#include <absl/strings/escaping.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <nlohmann/json.hpp>
#include <utility>

#include "actors/gateway/frontend/frontend.hpp"
#include "graph/api/access.hpp"

namespace dynamo {
namespace {

/// Unread chunks at which a generation pauses.
constexpr std::size_t max_unread = 256;

error_kind kind_of(const absl::Status& status) {
  switch (status.code()) {
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kOutOfRange:
      return error_kind::bad_request;
    case absl::StatusCode::kPermissionDenied:
      return error_kind::refused;
    case absl::StatusCode::kResourceExhausted:
      return error_kind::overloaded;
    case absl::StatusCode::kUnavailable:
      return error_kind::unavailable;
    default:
      return error_kind::failed;
  }
}

json part_of(const image& picture) {
  if (picture.url.empty() == picture.bytes.empty())
    throw error{error_kind::bad_request, "an image has a url or bytes, and not both"};
  auto url =
      picture.url.empty() ? "data:application/octet-stream;base64," + absl::Base64Escape(picture.bytes) : picture.url;
  return {{"type", "image_url"},
          {"image_url", {{"url", std::move(url)}, {"detail", picture.low_detail ? "low" : "auto"}}}};
}

chat_prompt chat_of(const request& what) {
  std::vector<json> parts(what.messages.size());
  for (const auto& picture : what.images) {
    const auto position = picture.position.value_or(parts.size() - 1);
    if (position >= parts.size())
      throw error{error_kind::bad_request, "an image belongs to a message that the request does not have"};
    parts[position].push_back(part_of(picture));
  }
  auto messages = json::array();
  for (const auto& [role, text] : what.messages) {
    auto& content = parts[messages.size()];
    if (content.is_null())
      content = text;
    else
      content.push_back({{"type", "text"}, {"text", text}});
    messages.push_back({{"role", role}, {"content", std::move(content)}});
  }
  return {.messages = std::make_shared<const json>(std::move(messages))};
}

text_request translate(const request& what) {
  if (!what.messages.empty() && !what.prompt.empty())
    throw error{error_kind::bad_request, "a request has messages or a prompt, not both"};
  text_request result{
      .input = std::vector<raw_prompt>{what.prompt},
      .temperature = what.temperature,
      .top_p = what.top_p,
      .top_k = what.top_k,
      .min_p = what.min_p,
      .frequency_penalty = what.frequency_penalty,
      .presence_penalty = what.presence_penalty,
      .repetition_penalty = what.repetition_penalty,
      .logit_bias = {what.logit_bias.begin(), what.logit_bias.end()},
      .seed = what.seed,
      .top_logprobs = what.logprobs ? std::optional<std::int64_t>{0} : std::nullopt,
      .max_tokens = what.max_tokens,
      .min_tokens = what.min_tokens,
      .stop = what.stop,
      .stop_token_ids = {what.stop_token_ids.begin(), what.stop_token_ids.end()},
      .ignore_eos = what.ignore_eos,
  };
  result.hints.set_priority(what.priority);
  result.hints.set_strict_priority(what.strict_priority);
  result.hints.set_expected_output(what.expected_output);
  result.hints.set_pin_ms(std::uint64_t{1000} * what.pin_seconds);
  if (!what.messages.empty() || !what.images.empty())
    result.input = chat_of(what);
  return result;
}

chunk translate(text_event event, bool with_logprobs) {
  chunk result{.text = std::move(event.text)};
  for (const auto& token : event.tokens) {
    result.tokens.push_back(token.id);
    if (with_logprobs)
      result.logprobs.push_back(token.logprob);
  }
  if (event.finish)
    result.finish = *event.finish == finish_cause::stop ? finish_reason::stop : finish_reason::length;
  if (event.usage)
    result.usage = {.prompt_tokens = static_cast<int>(event.usage->prompt_tokens),
                    .cached_tokens = static_cast<int>(event.usage->cached_tokens),
                    .completion_tokens = static_cast<int>(event.usage->completion_tokens),
                    .pinned_tokens = event.prefill ? static_cast<int>(event.prefill->pin().tokens()) : 0};
  return result;
}

/// The events between the gateway actor and the reader.
class event_queue {
public:
  explicit event_queue(std::shared_ptr<dispatcher> graph) : graph_{std::move(graph)} {}

  void attach(request_handle handle) {
    const std::lock_guard lock{mutex_};
    handle_ = std::move(handle);
  }

  void push(text_event event) {
    const std::lock_guard lock{mutex_};
    if (ended_)
      return;
    unread_.push_back(std::move(event));
    if (unread_.size() >= max_unread)
      handle_.set_paused(paused_ = true);
    changed_.notify_all();
  }

  std::optional<text_event> pop() {
    std::unique_lock lock{mutex_};
    changed_.wait(lock, [this] { return ended_ || !unread_.empty(); });
    if (ended_)
      return std::nullopt;
    auto event = std::move(unread_.front());
    unread_.pop_front();
    ended_ = event.is_last();
    if (paused_ && unread_.empty())
      handle_.set_paused(paused_ = false);
    return event;
  }

  void cancel() {
    const std::lock_guard lock{mutex_};
    ended_ = true;
    handle_.cancel();
    changed_.notify_all();
  }

private:
  std::shared_ptr<dispatcher> graph_;  // The handle refers to it.
  std::mutex mutex_;
  std::condition_variable changed_;
  request_handle handle_;
  std::deque<text_event> unread_;
  bool paused_ = false;
  bool ended_ = false;
};

}  // namespace

struct generation::state {
  state(std::shared_ptr<event_queue> queue, bool logprobs) : events{std::move(queue)}, with_logprobs{logprobs} {}
  state(const state&) = delete;
  state& operator=(const state&) = delete;
  ~state() { events->cancel(); }

  std::shared_ptr<event_queue> events;
  bool with_logprobs;
};

generation::generation(std::shared_ptr<state> shared) : state_{std::move(shared)} {}
generation::generation(generation&& other) noexcept = default;
generation& generation::operator=(generation&& other) noexcept = default;
generation::~generation() = default;

std::optional<chunk> generation::next() {
  auto event = state_ ? state_->events->pop() : std::nullopt;
  if (!event)
    return std::nullopt;
  if (!event->error.ok())
    throw error{kind_of(event->error), message_of(event->error)};
  return translate(*std::move(event), state_->with_logprobs);
}

void generation::cancel() {
  if (state_)
    state_->events->cancel();
}

generation api_access::generate(const frontend& text_side, std::shared_ptr<dispatcher> graph, const request& what) {
  const auto events = std::make_shared<event_queue>(std::move(graph));
  auto handle = text_side.submit(translate(what), [listener = std::weak_ptr{events}](text_event event) {
    if (const auto queue = listener.lock())
      queue->push(std::move(event));
  });
  if (!handle.ok())
    throw error{kind_of(handle.status()), message_of(handle.status())};
  events->attach(*std::move(handle));
  return generation{std::make_shared<generation::state>(events, what.logprobs)};
}

}  // namespace dynamo
