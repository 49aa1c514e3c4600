#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "actors/gateway/anthropic/messages.hpp"
#include "actors/gateway/openai/block_writer.hpp"

namespace dynamo::anthropic {
namespace {

using openai::quote;

class message_writer final : public openai::block_writer {
public:
  using block_writer::block_writer;

private:
  static std::string describe(const block& each) {
    if (each.what == reply_piece::kind::call_start)
      return fmt::format(R"({{"type":"tool_use","id":"toolu_{}","name":{},"input":{}}})", each.id, quote(each.name),
                         each.text.empty() ? "{}" : each.text);
    if (each.what == reply_piece::kind::reasoning)
      return fmt::format(R"({{"type":"thinking","thinking":{},"signature":""}})", quote(each.text));
    return fmt::format(R"({{"type":"text","text":{}}})", quote(each.text));
  }

  /// The three kinds of input add up to the prompt.
  static std::string usage_of(const text_event& event) {
    const auto& usage = event.so_far;
    const auto cached = std::min(usage.cached_tokens, usage.prompt_tokens);
    return fmt::format(
        R"("usage":{{"input_tokens":{},"cache_read_input_tokens":{},"cache_creation_input_tokens":{},"output_tokens":{}}})",
        usage.prompt_tokens - cached - newly_pinned(event), cached, newly_pinned(event), usage.completion_tokens);
  }

  static std::string ending_of(const text_event& last) {
    const bool has_string = last.finish == finish_cause::stop && !last.stop_string.empty();
    const auto* reason = last.finish == finish_cause::length       ? "max_tokens"
                         : last.finish == finish_cause::tool_calls ? "tool_use"
                         : has_string                              ? "stop_sequence"
                                                                   : "end_turn";
    return fmt::format(R"("stop_reason":"{}","stop_sequence":{})", reason,
                       has_string ? quote(last.stop_string) : "null");
  }

  std::string message(std::string_view ending, std::string_view usage) const {
    std::vector<std::string> content;
    for (const auto& each : blocks())
      content.push_back(describe(each));
    return fmt::format(R"({{"id":"{}","type":"message","role":"assistant","model":{},"content":[{}],{},{}}})",
                       setting().id, quote(setting().model), fmt::join(content, ","), ending, usage);
  }

  std::string last_usage(const text_event& last) const {
    auto members = usage_of(last);
    append_extras(members, last.prefill.value_or(pb::Prefill{}));
    return members;
  }

  std::string whole_reply(const text_event& last) const override { return message(ending_of(last), last_usage(last)); }

  void on_begin(const text_event& first) override {
    emit("message_start", R"(,"message":)" + message(R"("stop_reason":null,"stop_sequence":null)", usage_of(first)));
  }

  void on_open() override {
    emit("content_block_start",
         fmt::format(R"(,"index":{},"content_block":{})", blocks().size() - 1, describe(blocks().back())));
  }

  void on_piece(std::string_view piece) override {
    const auto what = blocks().back().what;
    const auto* kind = what == reply_piece::kind::call_start  ? R"("input_json_delta","partial_json")"
                       : what == reply_piece::kind::reasoning ? R"("thinking_delta","thinking")"
                                                              : R"("text_delta","text")";
    emit("content_block_delta",
         fmt::format(R"(,"index":{},"delta":{{"type":{}:{}}})", blocks().size() - 1, kind, quote(piece)));
  }

  void on_close(bool /*is_cut_off*/) override {
    emit("content_block_stop", fmt::format(R"(,"index":{})", blocks().size() - 1));
  }

  void on_end(const text_event& last) override {
    emit("message_delta", fmt::format(R"(,"delta":{{{}}},{})", ending_of(last), last_usage(last)));
    emit("message_stop", "");
  }

  std::string last_frames(const absl::Status& error) override {
    return fmt::format("event: error\ndata: {}\n\n", reshape_error(openai::error_response(error)));
  }
};

}  // namespace

std::shared_ptr<openai::event_writer> make_writer(openai::reply_setting setting) {
  return std::make_shared<message_writer>(std::move(setting));
}

std::string reshape_error(const http::response& error) {
  static const std::map<int, std::string_view> types{
      {401, "authentication_error"}, {403, "permission_error"}, {404, "not_found_error"},  {413, "request_too_large"},
      {429, "rate_limit_error"},     {500, "api_error"},        {503, "overloaded_error"}, {529, "overloaded_error"}};
  const auto body = parse_json(error.body).value_or(json{});
  const auto& details = member_of(body, "error");
  // Clients look for these words, and then shorten the conversation.
  const auto* lead = member_of(details, "code") == "context_length_exceeded" ? "prompt is too long: " : "";
  return fmt::format(R"({{"type":"error","error":{{"type":"{}","message":{}}}}})",
                     types.contains(error.status) ? types.at(error.status) : "invalid_request_error",
                     quote(lead + text_or_empty(member_of(details, "message"))));
}

}  // namespace dynamo::anthropic
