#include "actors/gateway/openai/reply_writer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <span>

#include "text/utf8.hpp"

namespace dynamo::openai {
namespace {

constexpr std::string_view end_of_stream = "data: [DONE]\n\n";

template <class... Args>
void append(std::string& out, fmt::format_string<Args...> format, Args&&... args) {
  fmt::format_to(std::back_inserter(out), format, std::forward<Args>(args)...);
}

template <class Range, class AppendItem>
void append_list(std::string& out, const Range& items, const AppendItem& append_item) {
  out += '[';
  for (std::string_view separator; const auto& item : items) {
    out += std::exchange(separator, ",");
    append_item(item);
  }
  out += ']';
}

/// Leaves the object open.
void open_chat_logprob(std::string& out, const scored_token& token) {
  out += R"({"token":)";
  append_quoted(out, token.bytes);
  out += R"(,"logprob":)";
  append_logprob(out, token.logprob);
  out += R"(,"bytes":)";
  append_list(out, token.bytes, [&](unsigned char byte) { append(out, "{}", unsigned{byte}); });
}

void append_chat_logprobs(std::string& out, std::span<const generated_token> tokens) {
  out += R"({"content":)";
  append_list(out, tokens, [&](const generated_token& token) {
    open_chat_logprob(out, token);
    out += R"(,"top_logprobs":)";
    append_list(out, token.alternatives, [&](const scored_token& other) {
      open_chat_logprob(out, other);
      out += '}';
    });
    out += '}';
  });
  out += R"(,"refusal":null})";
}

/// This shape has no field for bytes and uses tokens as keys, so part of a character is spelled out: bytes:\xe2\x80.
std::string legacy_spelling(const scored_token& token) {
  if (is_utf8(token.bytes))
    return token.bytes;
  std::string spelling = "bytes:";
  for (const unsigned char byte : token.bytes)
    append(spelling, "\\x{:02x}", unsigned{byte});
  return spelling;
}

/// The alternatives, and the token itself if it is not among them.
void append_legacy_alternatives(std::string& out, const generated_token& token) {
  std::vector<std::string_view> listed;
  const auto add = [&](const scored_token& entry) {
    if (std::ranges::find(listed, entry.bytes) != listed.end())
      return;
    out += listed.empty() ? '{' : ',';
    listed.emplace_back(entry.bytes);
    append_quoted(out, legacy_spelling(entry));
    out += ':';
    append_logprob(out, entry.logprob);
  };
  std::ranges::for_each(token.alternatives, add);
  add(token);
  out += '}';
}

void append_legacy_logprobs(std::string& out, std::span<const generated_token> tokens) {
  out += R"({"tokens":)";
  append_list(out, tokens, [&](const auto& token) { append_quoted(out, legacy_spelling(token)); });
  out += R"(,"token_logprobs":)";
  append_list(out, tokens, [&](const auto& token) { append_logprob(out, token.logprob); });
  out += R"(,"top_logprobs":)";
  append_list(out, tokens, [&](const auto& token) { append_legacy_alternatives(out, token); });
  out += R"(,"text_offset":)";
  append_list(out, tokens, [&](const auto& token) { append(out, "{}", token.text_offset); });
  out += '}';
}

void append_usage(std::string& out, const request_usage& usage) {
  append(out, R"(,"usage":{{"prompt_tokens":{},"completion_tokens":{},"total_tokens":{},)", usage.prompt_tokens,
         usage.completion_tokens, usage.prompt_tokens + usage.completion_tokens);
  append(out, R"("prompt_tokens_details":{{"cached_tokens":{}}}}})", usage.cached_tokens);
}

std::string_view finish_reason_of(std::optional<finish_cause> finish) {
  if (!finish)
    return "null";
  return *finish == finish_cause::stop ? R"("stop")" : R"("length")";
}

std::string_view object_name(const reply_options& options) {
  if (options.route == endpoint::completions)
    return "text_completion";
  return options.stream ? "chat.completion.chunk" : "chat.completion";
}

template <class Unit>
std::int64_t since_epoch(std::chrono::system_clock::time_point date) {
  return std::chrono::duration_cast<Unit>(date.time_since_epoch()).count();
}

}  // namespace

reply_writer::reply_writer(std::shared_ptr<http::responder> client, reply_stamp stamp, const reply_options& options,
                           std::string_view id, std::string_view model, const arrival& received)
    : client_{std::move(client)},
      stamp_{std::move(stamp)},
      options_{options},
      opening_{fmt::format(R"({}{{"id":{},"object":"{}","created":{},"model":{},"choices":[)",
                           options.stream ? "data: " : "", quote(id), object_name(options),
                           since_epoch<std::chrono::seconds>(received.date), quote(model))},
      received_{received} {}

void reply_writer::write(const text_event& event, time_point now) {
  if (!event.error.ok()) {
    fail(event.error);
    return;
  }
  first_token_ = first_token_.value_or(now);
  choices_.resize(std::max<std::size_t>(choices_.size(), event.choice + 1));
  auto& choice = choices_[event.choice];
  choice.text += event.text;
  if (options_.logprobs)
    choice.tokens.insert(choice.tokens.end(), event.tokens.begin(), event.tokens.end());
  if (event.prefill)
    choice.prefill = *event.prefill;

  if (options_.stream) {
    stream(event, now);
    return;
  }
  choice.finish = event.finish;
  if (event.usage)
    send_whole(*event.usage, now);
}

void reply_writer::fail(const absl::Status& error) {
  auto reply = error_response(error);
  if (stream_open_)
    client_->close_stream(fmt::format("data: {}\n\n{}", reply.body, end_of_stream));
  else
    client_->reply(stamp_.apply(std::move(reply)));
}

void reply_writer::stream(const text_event& event, time_point now) {
  std::string frames;
  auto& choice = choices_[event.choice];
  if (options_.route == endpoint::chat)
    announce_through(frames, event.choice);
  if (!choice.text.empty() || !choice.tokens.empty())
    append_frame(frames, event.choice, now);
  // In a chunk of its own, because some clients read no text from a chunk that has a finish reason.
  if (event.finish) {
    choice.finish = event.finish;
    append_frame(frames, event.choice, now);
  }
  if (event.usage && options_.include_usage) {
    (frames += opening_) += ']';
    append_usage(frames, *event.usage);
    frames += "}\n\n";
  }

  if (!std::exchange(stream_open_, true)) {
    auto head = http::response{.headers = {{"Content-Type", "text/event-stream"}}};
    head.headers.emplace_back("Cache-Control", "no-cache");
    head.headers.emplace_back("X-Accel-Buffering", "no");  // Or nginx would hold the tokens back.
    client_->open_stream(stamp_.apply(std::move(head)));
  }
  if (event.usage)
    client_->close_stream(frames += end_of_stream);
  else if (!frames.empty())
    client_->write(frames);
}

void reply_writer::send_whole(const request_usage& usage, time_point now) {
  auto body = opening_;
  for (std::uint32_t index = 0; index < choices_.size(); ++index) {
    body += index > 0 ? "," : "";
    append_choice(body, index);
  }
  body += ']';
  append_usage(body, usage);
  append_extras(body, whole_prefill(), now);
  body += '}';
  client_->reply(stamp_.apply(json_response(std::move(body))));
}

/// The stream helper of OpenAI's Python package fails unless the choices first appear in order.
void reply_writer::announce_through(std::string& out, std::uint32_t index) {
  for (; announced_choices_ <= index; ++announced_choices_) {
    append(out, R"({}{{"index":{},"delta":{{"role":"assistant","content":""}},"logprobs":null,"finish_reason":null}})",
           opening_, announced_choices_);
    close_choices(out);
    out += "}\n\n";
  }
}

void reply_writer::close_choices(std::string& out) const {
  out += options_.include_usage ? R"(],"usage":null)" : "]";
}

void reply_writer::append_frame(std::string& out, std::uint32_t index, time_point now) {
  auto& choice = choices_[index];
  out += opening_;
  append_choice(out, index);
  close_choices(out);
  if (choice.finish)
    append_extras(out, choice.prefill, now);
  out += "}\n\n";
  choice.text.clear();
  choice.tokens.clear();
}

void reply_writer::append_choice(std::string& out, std::uint32_t index) const {
  const auto& choice = choices_[index];
  append(out, R"({{"index":{},)", index);
  if (options_.route == endpoint::completions) {
    out += R"("text":)";
    append_quoted(out, choice.text);
  } else if (options_.stream && choice.finish) {
    out += R"("delta":{})";
  } else {
    out += options_.stream ? R"("delta":{"content":)" : R"("message":{"role":"assistant","content":)";
    append_quoted(out, choice.text);
    out += options_.stream ? "}" : R"(,"refusal":null})";
  }

  out += R"(,"logprobs":)";
  if (!options_.logprobs || (options_.stream && choice.tokens.empty()))
    out += "null";
  else if (options_.route == endpoint::chat)
    append_chat_logprobs(out, choice.tokens);
  else
    append_legacy_logprobs(out, choice.tokens);
  out += R"(,"finish_reason":)";
  (out += finish_reason_of(choice.finish)) += '}';
}

/// That of the first choice, but with the pins of all prompts, so that no shortfall goes unsaid.
pb::Prefill reply_writer::whole_prefill() const {
  auto whole = choices_.front().prefill;
  const auto step = options_.choices_per_prompt;
  for (auto index = step; index < choices_.size(); index += step) {
    const auto& other = choices_[index].prefill.pin();
    auto& pin = *whole.mutable_pin();
    pin.set_tokens(pin.tokens() + other.tokens());
    pin.set_ttl_ms(std::max(pin.ttl_ms(), other.ttl_ms()));
    pin.set_over_quota(pin.over_quota() || other.over_quota());
  }
  return whole;
}

void reply_writer::append_extras(std::string& out, const pb::Prefill& prefill, time_point now) const {
  append_nvext(out, options_.extras, prefill,
               {.received_ms = since_epoch<std::chrono::milliseconds>(received_.date),
                .first_token_ms = to_milliseconds(*first_token_ - received_.instant),
                .total_ms = to_milliseconds(now - received_.instant)});
}

}  // namespace dynamo::openai
