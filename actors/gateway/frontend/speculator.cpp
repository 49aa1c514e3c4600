#include "actors/gateway/frontend/speculator.hpp"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "actors/gateway/frontend/text_model.hpp"
#include "actors/gateway/metrics/model_meters.hpp"
#include "text/utf8.hpp"
#include "transport/error.hpp"

namespace dynamo {
namespace {

/// A conversation is kept for as long as its request runs, and may be padded with what no template shows.
constexpr std::size_t spare_bytes = std::size_t{256} << 10;
constexpr std::size_t max_bytes_per_token = 64;

template <class First, class Second>
std::size_t common_length(const First& first, const Second& second) {
  return static_cast<std::size_t>(std::mismatch(first.begin(), first.end(), second.begin(), second.end()).first -
                                  first.begin());
}

struct rendering {
  std::string text;
  std::vector<token_id> tokens;
};

absl::StatusOr<rendering> render(const text_model& model, const chat_prompt& chat) {
  DYNAMO_ASSIGN_OR_RETURN(auto rendered, model.chat->render(chat, /*max_images=*/0));
  rendering result{std::move(rendered.text)};
  DYNAMO_ASSIGN_OR_RETURN(result.tokens, model.encode_chat(result.text, model.context_tokens - 1));
  if (std::ranges::any_of(result.tokens, [&](token_id id) { return std::cmp_greater_equal(id, model.vocab_size); }))
    return invalid("the next turn has a token that the model lacks");
  return result;
}

/// Adds the reply as a client would send it back, and what must follow it, whose content is left open.
void add_turn(const std::vector<reply_piece>& reply, json& messages) {
  std::array<std::string, 2> texts;
  auto calls = json::array();
  for (const auto& [what, text] : reply) {
    if (what == reply_piece::kind::call_start)
      calls.push_back({{"id", "call00001"}, {"type", "function"}, {"function", {{"name", text}, {"arguments", ""}}}});
    else if (what == reply_piece::kind::arguments)
      calls.back()["function"]["arguments"].get_ref<std::string&>() += text;
    else
      texts.at(what == reply_piece::kind::reasoning ? 1 : 0) += text;
  }
  messages.push_back({{"role", "assistant"}, {"content", texts[0]}, {"tool_calls", calls}});
  if (!texts[1].empty())
    messages.back()["reasoning_content"] = texts[1];
  messages.push_back(calls.empty() ? json{{"role", "user"}} : json{{"role", "tool"}, {"tool_call_id", "call00001"}});
}

/// A template may rewrite earlier turns once another follows, or refuse a conversation that ends with the assistant. So
/// this renders two whole turns and keeps what they share. One message joins a space before it into its first token,
/// and the other a newline.
absl::StatusOr<rendering> shared_prefix(const text_model& model, std::string_view conversation,
                                        const std::vector<reply_piece>& reply) {
  DYNAMO_ASSIGN_OR_RETURN(auto parsed, parse_json(conversation));
  const auto parts = std::make_shared<json>(std::move(parsed));
  const auto borrow = [&](std::size_t index) {
    return parts->at(index).is_null() ? nullptr : std::shared_ptr<const json>{parts, &parts->at(index)};
  };
  const chat_prompt chat{.messages = borrow(0), .tools = borrow(1), .variables = borrow(2)};
  auto& messages = parts->at(0);
  add_turn(reply, messages);
  messages.back()["content"] = "a";
  DYNAMO_ASSIGN_OR_RETURN(auto shared, render(model, chat));
  messages.back()["content"] = "\n0";
  DYNAMO_ASSIGN_OR_RETURN(const auto other, render(model, chat));
  shared.tokens.resize(common_length(shared.tokens, other.tokens));
  shared.text = repair_utf8(std::string_view{shared.text}.substr(0, common_length(shared.text, other.text)));
  return shared;
}

metrics::speculation outcome_of(const absl::Status& status) {
  using enum metrics::speculation;
  switch (status.code()) {
    case absl::StatusCode::kOk:
      return completed;
    case absl::StatusCode::kAlreadyExists:
      return no_gain;
    case absl::StatusCode::kOutOfRange:
      return too_long;
    case absl::StatusCode::kInvalidArgument:
    case absl::StatusCode::kPermissionDenied:
      return refused;
    case absl::StatusCode::kResourceExhausted:
      return overload;
    case absl::StatusCode::kDeadlineExceeded:
      return expired;
    default:
      return dropped;
  }
}

}  // namespace

next_turn::next_turn(std::shared_ptr<const text_model> model, const chat_prompt& chat, pb::Sequence asked,
                     std::uint32_t block_size)
    : model_{std::move(model)}, asked_{std::move(asked)}, block_size_{block_size} {
  const auto dump = [](const std::shared_ptr<const json>& part) { return part ? dump_json(*part) : "null"; };
  auto conversation = fmt::format("[{},{},{}]", dump(chat.messages), dump(chat.tools), dump(chat.variables));
  if (conversation.size() <= spare_bytes + max_bytes_per_token * asked_.prompt().size())
    conversation_ = std::move(conversation);
}

void next_turn::add(const text_event& event) {
  event.for_each_piece([this](reply_piece::kind what, const std::string& text) {
    if (reply_.empty() || reply_.back().what != what || what == reply_piece::kind::call_start)
      reply_.push_back({what});
    reply_.back().text += text;
  });
  for (const auto& token : event.tokens)
    output_.push_back(token.id);
  if (event.prefill)
    has_one_worker_ = event.prefill->prefill_worker() == event.prefill->decode_worker();
}

absl::StatusOr<pb::Sequence> next_turn::to_sequence() const {
  if (conversation_.empty())
    return absl::OutOfRangeError("the conversation is too long to keep");
  DYNAMO_ASSIGN_OR_RETURN(auto prefix, shared_prefix(*model_, conversation_, reply_));
  if (prefix.tokens.size() / block_size_ <= settled_tokens(prefix.tokens) / block_size_)
    return absl::AlreadyExistsError("the next turn begins with no new block");

  auto sequence = asked_;  // For its model, salt, workers, priority and pin.
  sequence.set_id(random_id());
  sequence.set_request_id(asked_.request_id() + "/speculative");
  sequence.clear_known_hashes();
  sequence.mutable_prompt()->Assign(prefix.tokens.begin(), prefix.tokens.end());
  if (sequence.has_text())
    sequence.mutable_text()->set_prompt(std::move(prefix.text));
  sequence.clear_sampling();
  sequence.mutable_sampling()->set_top_p(1);
  sequence.mutable_sampling()->set_repetition_penalty(1);
  sequence.clear_stop();
  sequence.mutable_stop()->set_max_tokens(1);
  sequence.clear_explain_routing();
  sequence.clear_grammar();
  sequence.clear_answer_schema();
  sequence.mutable_hints()->set_idle(true);
  sequence.mutable_hints()->clear_expected_output();
  return sequence;
}

/// How much of `prefix` the request has left where the next turn will look, and pinned if it was to be. Only the worker
/// that generated has the output's KV, which lacks the last token's, and no pin covers that.
std::size_t next_turn::settled_tokens(const std::vector<token_id>& prefix) const {
  std::vector<token_id> settled{asked_.prompt().begin(), asked_.prompt().end()};
  if (has_one_worker_ && asked_.hints().pin_ms() == 0 && !output_.empty())
    settled.insert(settled.end(), output_.begin(), output_.end() - 1);
  return common_length(prefix, settled);
}

void speculator::offer(next_turn turn, std::shared_ptr<metrics::model_meters> meters) {
  const std::scoped_lock lock{mutex_};
  if (waiting_.size() >= max_waiting) {
    meters->count(metrics::speculation::overload);
    return;
  }
  waiting_.push_back({std::move(turn), std::move(meters)});
  if (!thread_.joinable())
    thread_ = std::jthread{[this](const std::stop_token& stop) { run(stop); }};
  changed_.notify_one();
}

void speculator::run(const std::stop_token& stop) {
  while (true) {
    std::unique_lock lock{mutex_};
    changed_.wait(lock, stop, [this] { return !waiting_.empty(); });
    if (stop.stop_requested())
      return;
    const auto work = std::move(waiting_.front());
    waiting_.pop_front();
    lock.unlock();
    if (const auto status = submit(work); !status.ok())
      work.meters->count(outcome_of(status));
  }
}

absl::Status speculator::submit(const offered& work) {
  std::vector<dispatcher::submission> only(1);
  DYNAMO_ASSIGN_OR_RETURN(only[0].sequence, work.turn.to_sequence());
  only[0].on_update = [meters = work.meters](const pb::SequenceUpdate& update) {
    if (update.finish() != pb::UNFINISHED)
      meters->count(outcome_of(update.finish() == pb::FAILED ? from_proto(update.error()) : absl::OkStatus()));
  };
  return graph_.submit(std::move(only));
}

}  // namespace dynamo
