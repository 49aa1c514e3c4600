#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.hpp"
#include "text/reply/json_progress.hpp"

namespace dynamo {

class chat_template;

enum class tool_format : std::uint8_t { hermes, qwen3_coder, llama3, mistral, deepseek, gpt_oss };
enum class reasoning_format : std::uint8_t { none, think, gpt_oss };

/// How a model writes its calls and its reasoning.
struct reply_format {
  tool_format tools = tool_format::hermes;
  reasoning_format reasoning = reasoning_format::none;
  bool template_has_tools = false;
  /// Grammars use the format's later spelling: that of DeepSeek-V3.1, or Mistral's with [ARGS]. Both are always parsed.
  bool has_later_spelling = false;
};

/// `named` takes the place of the format of calls that the template seems to have.
reply_format detect_reply_format(const chat_template& source, std::optional<tool_format> named = {});

/// For a template that knows no tools: what to add to the system message. `tools` has the shape of OpenAI's chat API.
std::string describe_tools_for_system_message(const json& tools);

/// For the same templates: calls and their results become text, in the turns of the assistant and the user.
json rewrite_tool_history(const json& messages);

struct reply_piece {
  enum class kind : std::uint8_t { content, reasoning, call_start, arguments };

  kind what;
  /// The tool's name in a `call_start`. The `arguments` that follow it add up to a JSON object.
  std::string text;
};

/// Splits a model's output into reasoning, content and calls, with the same result however it is cut into chunks. A
/// call is held back until it is known to be good; what only looks like one comes out as content.
class reply_parser {
public:
  /// Without `tools`, no calls are parsed. The end of `prompt` tells whether the output starts as reasoning. With
  /// `is_constrained_json`, an answer that starts as a JSON document is content to its end, whatever its strings hold.
  reply_parser(const reply_format& format, std::shared_ptr<const json> tools, std::string_view prompt,
               bool is_constrained_json);

  /// Takes whole characters, and appends to `out`.
  void push(std::string_view text, std::vector<reply_piece>& out);
  void finish(std::vector<reply_piece>& out);

  /// Whether this special token is a marker of the format, which the text given to `push` must keep.
  bool needs_token(std::string_view special_token) const;

private:
  enum class stage : std::uint8_t { start, reasoning, answer_start, text, document, call, header };

  std::span<const std::string_view> awaited_markers() const;
  void take(std::string_view character);
  void take_plain(std::string_view character);
  void take_marker(std::string_view marker);
  void take_text(std::string_view character);
  void take_text_marker(std::string_view marker);
  void take_call(std::string_view character);
  void take_call_marker(std::string_view marker);
  void take_channel_marker(std::string_view marker);
  void start_message();
  void start_call(std::string_view opener);
  void end_call();
  void abandon_call();
  void release_gap();
  void emit(reply_piece::kind what, std::string_view text);

  tool_format format_;
  bool has_channels_;
  bool shows_reasoning_;
  bool is_constrained_json_;
  std::shared_ptr<const json> tools_;
  stage stage_ = stage::start;
  /// The end of the input, which may be the start of a marker.
  std::string undecided_;
  /// White space and the like, which is dropped if a call or the end of the reasoning follows.
  std::string gap_;
  /// What may be a call, or the header of a gpt-oss message.
  std::string held_;
  /// The last marker in `gap_`.
  std::string_view opener_;
  json_progress progress_;
  bool is_in_parameter_ = false;
  bool follows_call_ = false;
  bool has_content_ = false;
  bool has_reasoning_ = false;
  std::vector<reply_piece> ready_;
};

}  // namespace dynamo
