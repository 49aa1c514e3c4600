#include "actors/gateway/openai/reply_writer.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <functional>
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
  if (usage.reasoning_tokens > 0)
    append(out, R"("completion_tokens_details":{{"reasoning_tokens":{}}},)", usage.reasoning_tokens);
  append(out, R"("prompt_tokens_details":{{"cached_tokens":{}}}}})", usage.cached_tokens);
}

std::string_view finish_reason_of(std::optional<finish_cause> finish) {
  constexpr std::array names{R"("stop")", R"("length")", R"("tool_calls")"};
  return finish ? names.at(static_cast<std::size_t>(*finish)) : "null";
}

std::string_view object_name(const reply_options& options) {
  if (options.route == endpoint::completions)
    return "text_completion";
  return options.stream ? "chat.completion.chunk" : "chat.completion";
}

/// What has not been sent yet of one choice.
struct unsent_choice {
  struct tool_call {
    std::string name;  // Empty if a frame before has begun the call.
    std::string arguments;
  };

  std::string text;
  std::string reasoning;
  std::vector<tool_call> calls;
  std::size_t begun_calls = 0;          // Sent or not.
  std::vector<generated_token> tokens;  // Only with logprobs.
  std::optional<finish_cause> finish;
  pb::Prefill prefill;

  bool is_empty() const { return text.empty() && reasoning.empty() && calls.empty() && tokens.empty(); }

  void add(reply_piece::kind what, const std::string& piece) {
    if (what == reply_piece::kind::content || what == reply_piece::kind::reasoning) {
      (what == reply_piece::kind::content ? text : reasoning) += piece;
      return;
    }
    const bool begins = what == reply_piece::kind::call_start;
    begun_calls += begins ? 1 : 0;
    if (begins || calls.empty())
      calls.emplace_back();
    (begins ? calls.back().name : calls.back().arguments) += piece;
  }
};

void append_calls(std::string& out, const unsent_choice& choice, bool streams) {
  out += R"(,"tool_calls":)";
  auto index = choice.begun_calls - choice.calls.size();
  append_list(out, choice.calls, [&](const unsent_choice::tool_call& each) {
    out += streams ? fmt::format(R"({{"index":{},)", index++) : "{";
    if (each.name.empty())
      out += R"("function":{)";
    else
      append(out, R"("id":"{}","type":"function","function":{{"name":{},)", fresh_id("call", '_'), quote(each.name));
    append(out, R"("arguments":{}}}}})", quote(each.arguments));
  });
}

/// The members of a message or a delta.
void append_message(std::string& out, const unsent_choice& choice, bool streams) {
  out += R"("content":)";
  if (choice.text.empty() && (!choice.calls.empty() || (streams && !choice.reasoning.empty())))
    out += "null";
  else
    append_quoted(out, choice.text);
  if (!choice.reasoning.empty())
    append_quoted(out += R"(,"reasoning_content":)", choice.reasoning);
  if (!choice.calls.empty())
    append_calls(out, choice, streams);
}

class choice_writer final : public event_writer {
public:
  explicit choice_writer(reply_setting given)
      : event_writer{std::move(given)},
        options_{setting().options},
        opening_{fmt::format(R"({}{{"id":{},"object":"{}","created":{},"model":{},"choices":[)",
                             options_.stream ? "data: " : "", quote(setting().id), object_name(options_),
                             created_seconds(), quote(setting().model))} {}

private:
  void take(const text_event& event) override {
    choices_.resize(std::max<std::size_t>(choices_.size(), event.choice + 1));
    auto& choice = choices_[event.choice];
    event.for_each_piece(std::bind_front(&unsent_choice::add, &choice));
    if (options_.logprobs)
      choice.tokens.insert(choice.tokens.end(), event.tokens.begin(), event.tokens.end());
    if (event.prefill)
      choice.prefill = *event.prefill;
    if (options_.stream)
      return stream(event);
    choice.finish = event.finish;
    if (event.usage)
      send_whole(whole_reply(*event.usage));
  }

  std::string last_frames(const absl::Status& error) override {
    return fmt::format("data: {}\n\n{}", error_response(error).body, end_of_stream);
  }

  void stream(const text_event& event) {
    std::string frames;
    frames.reserve(2 * opening_.size());  // Enough for a token.
    auto& choice = choices_[event.choice];
    if (options_.route == endpoint::chat)
      announce_through(frames, event.choice);
    if (!choice.is_empty())
      append_frame(frames, event.choice);
    // In a chunk of its own, because some clients read no text from a chunk that has a finish reason.
    if (event.finish) {
      choice.finish = event.finish;
      append_frame(frames, event.choice);
    }
    if (event.usage && options_.include_usage) {
      (frames += opening_) += ']';
      append_usage(frames, *event.usage);
      frames += "}\n\n";
    }
    if (event.usage)
      frames += end_of_stream;
    send_frames(frames, event.usage.has_value());
  }

  std::string whole_reply(const request_usage& usage) const {
    auto body = opening_;
    for (std::uint32_t index = 0; index < choices_.size(); ++index) {
      body += index > 0 ? "," : "";
      append_choice(body, index);
    }
    body += ']';
    append_usage(body, usage);
    append_extras(body, whole_prefill());
    return body += '}';
  }

  /// The stream helper of OpenAI's Python package fails unless the choices first appear in order.
  void announce_through(std::string& out, std::uint32_t index) {
    for (; announced_choices_ <= index; ++announced_choices_) {
      append(out,
             R"({}{{"index":{},"delta":{{"role":"assistant","content":""}},"logprobs":null,"finish_reason":null}})",
             opening_, announced_choices_);
      close_choices(out);
      out += "}\n\n";
    }
  }

  void close_choices(std::string& out) const { out += options_.include_usage ? R"(],"usage":null)" : "]"; }

  void append_frame(std::string& out, std::uint32_t index) {
    auto& choice = choices_[index];
    out += opening_;
    append_choice(out, index);
    close_choices(out);
    if (choice.finish)
      append_extras(out, choice.prefill);
    out += "}\n\n";
    choice.text.clear();
    choice.reasoning.clear();
    choice.calls.clear();
    choice.tokens.clear();
  }

  void append_choice(std::string& out, std::uint32_t index) const {
    const auto& choice = choices_[index];
    ((out += R"({"index":)") += std::to_string(index)) += ',';
    if (options_.route == endpoint::completions) {
      out += R"("text":)";
      append_quoted(out, choice.text);
    } else if (options_.stream && choice.finish) {
      out += R"("delta":{})";
    } else {
      out += options_.stream ? R"("delta":{)" : R"("message":{"role":"assistant",)";
      append_message(out, choice, options_.stream);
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
  pb::Prefill whole_prefill() const {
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

  const reply_options& options_;
  std::string opening_;  // Of the reply or of each chunk, up to the first choice.
  std::uint32_t announced_choices_ = 0;
  std::vector<unsent_choice> choices_;
};

}  // namespace

std::shared_ptr<event_writer> make_choice_writer(reply_setting setting) {
  return std::make_shared<choice_writer>(std::move(setting));
}

}  // namespace dynamo::openai
