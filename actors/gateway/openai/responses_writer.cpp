#include <fmt/format.h>

#include "actors/gateway/openai/block_writer.hpp"
#include "actors/gateway/openai/responses.hpp"

namespace dynamo::openai {
namespace {

class response_writer final : public block_writer {
public:
  using block_writer::block_writer;

private:
  static bool is_call(const block& item) { return item.what == reply_piece::kind::call_start; }
  static bool is_thought(const block& item) { return item.what == reply_piece::kind::reasoning; }

  static std::string id_of(const block& item) {
    return (is_call(item) ? "fc_" : is_thought(item) ? "rs_" : "msg_") + item.id;
  }

  static std::string part_of(const block& item) {
    return fmt::format(R"({{"type":{},"text":{}}})",
                       is_thought(item) ? R"("reasoning_text")" : R"("output_text","annotations":[],"logprobs":[])",
                       quote(item.text));
  }

  static std::string describe(const block& item, std::string_view status) {
    const auto head = fmt::format(R"("id":"{}","status":"{}")", id_of(item), status);
    if (is_call(item))
      return fmt::format(R"({{"type":"function_call",{},"call_id":"call_{}","name":{},"arguments":{}}})", head, item.id,
                         quote(item.name), quote(item.text));
    return fmt::format(R"({{"type":{},{},"content":[{}]}})",
                       is_thought(item) ? R"("reasoning","summary":[])" : R"("message","role":"assistant")", head,
                       status == "in_progress" ? "" : part_of(item));
  }

  /// `members` has the error, the details and the usage.
  std::string response(std::string_view status, std::string_view members) const {
    std::vector<std::string> items;
    for (const auto& item : blocks())
      items.push_back(describe(item, status != "completed" && &item == &blocks().back() ? "incomplete" : "completed"));
    return fmt::format(
        R"({{"id":"{}","object":"response","created_at":{},"model":{},"status":"{}","output":[{}],{}{}}})",
        setting().id, created_seconds(), quote(setting().model), status, fmt::join(items, ","), members,
        setting().options.echoed);
  }

  std::string whole_reply(const text_event& last) const override {
    const auto& usage = last.so_far;
    const bool is_cut_off = last.finish == finish_cause::length;
    auto members = fmt::format(
        R"("error":null,"incomplete_details":{},"usage":{{"input_tokens":{},"output_tokens":{},"total_tokens":{},)"
        R"("input_tokens_details":{{"cached_tokens":{},"cache_write_tokens":{}}},"output_tokens_details":{{"reasoning_tokens":{}}}}})",
        is_cut_off ? R"({"reason":"max_output_tokens"})" : "null", usage.prompt_tokens, usage.completion_tokens,
        usage.prompt_tokens + usage.completion_tokens, usage.cached_tokens, newly_pinned(last), usage.reasoning_tokens);
    append_extras(members, last.prefill.value_or(pb::Prefill{}));
    return response(is_cut_off ? "incomplete" : "completed", members);
  }

  std::string numbered(std::string_view members) {
    return fmt::format(R"(,"sequence_number":{},{})", frames_++, members);
  }

  void tell(std::string_view type, std::string_view members) {
    emit(fmt::format("response.{}", type), numbered(members));
  }

  void tell_item(std::string_view type, std::string_view status) {
    tell(type, fmt::format(R"("output_index":{},"item":{})", blocks().size() - 1, describe(blocks().back(), status)));
  }

  void tell_content(std::string_view type, std::string_view members) {
    const auto& item = blocks().back();
    tell(type, fmt::format(R"("item_id":"{}","output_index":{},{}{})", id_of(item), blocks().size() - 1,
                           is_call(item) ? "" : R"("content_index":0,)", members));
  }

  void tell_text(std::string_view stage, std::string_view members) {
    const auto& item = blocks().back();
    const auto* kind = is_call(item) ? "function_call_arguments" : is_thought(item) ? "reasoning_text" : "output_text";
    tell_content(fmt::format("{}.{}", kind, stage),
                 fmt::format("{}{}", members, is_call(item) || is_thought(item) ? "" : R"(,"logprobs":[])"));
  }

  void on_begin(const text_event& /*first*/) override {
    const auto fresh =
        R"("response":)" + response("in_progress", R"("error":null,"incomplete_details":null,"usage":null)");
    tell("created", fresh);
    tell("in_progress", fresh);
  }

  void on_open() override {
    tell_item("output_item.added", "in_progress");
    if (!is_call(blocks().back()))
      tell_content("content_part.added", R"("part":)" + part_of(blocks().back()));
  }

  void on_piece(std::string_view piece) override { tell_text("delta", R"("delta":)" + quote(piece)); }

  void on_close(bool is_cut_off) override {
    const auto& item = blocks().back();
    tell_text("done", (is_call(item) ? fmt::format(R"("name":{},"arguments":)", quote(item.name)) : R"("text":)") +
                          quote(item.text));
    if (!is_call(item))
      tell_content("content_part.done", R"("part":)" + part_of(item));
    tell_item("output_item.done", is_cut_off ? "incomplete" : "completed");
  }

  void on_end(const text_event& last) override {
    tell(last.finish == finish_cause::length ? "incomplete" : "completed", R"("response":)" + whole_reply(last));
  }

  std::string last_frames(const absl::Status& error) override {
    const auto members =
        fmt::format(R"("error":{{"code":"server_error","message":{}}},"incomplete_details":null,"usage":null)",
                    quote(message_of(error)));
    return frame("response.failed", numbered(R"("response":)" + response("failed", members)));
  }

  std::uint64_t frames_ = 0;
};

}  // namespace

std::shared_ptr<event_writer> make_response_writer(reply_setting setting) {
  return std::make_shared<response_writer>(std::move(setting));
}

}  // namespace dynamo::openai
