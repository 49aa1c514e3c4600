#include <nlohmann/json.hpp>
#include <optional>

#include "text/chat_template.hpp"
#include "text/reply/markers.hpp"
#include "text/reply/reply_parser.hpp"

namespace dynamo {
namespace {

std::optional<tool_format> native_tool_format(const chat_template& source) {
  if (source.mentions(markers::channel))
    return tool_format::gpt_oss;
  if (source.mentions(markers::deepseek_call))
    return tool_format::deepseek;
  if (source.mentions(markers::mistral_calls))
    return tool_format::mistral;
  if (source.mentions(markers::tool_call) && source.mentions(markers::parameter))
    return tool_format::qwen3_coder;
  if (source.mentions(markers::tool_call) && !source.mentions("<arg_key>"))
    return tool_format::hermes;
  if (source.mentions("ipython"))
    return tool_format::llama3;
  return std::nullopt;
}

bool template_shows_tools(const chat_template& source) {
  const auto messages = *parse_json(R"([{"role": "user", "content": "a"}])");
  const auto tools = *parse_json(R"([{"type": "function", "function": {"name": "tool_probe", "description": "b",
    "parameters": {"type": "object", "properties": {"c": {"type": "string", "description": "d"}}, "required": []}}}])");
  const auto prompt = source.render({.messages = &messages, .tools = &tools});
  return prompt.ok() && prompt->find("tool_probe") != std::string::npos;
}

}  // namespace

reply_format detect_reply_format(const chat_template& source, std::optional<tool_format> named) {
  const auto native = named ? named : native_tool_format(source);
  reply_format format;
  // A template with a format that cannot be parsed is treated as one that knows no tools.
  format.template_has_tools = native && template_shows_tools(source);
  if (native && (named || format.template_has_tools || native == tool_format::deepseek))
    format.tools = *native;
  if (native == tool_format::gpt_oss)
    format.reasoning = reasoning_format::gpt_oss;
  else if (source.mentions(markers::think) || source.mentions(markers::think_end))
    format.reasoning = reasoning_format::think;
  format.has_later_spelling =
      native == tool_format::deepseek ? !source.mentions("```") : source.mentions(markers::mistral_arguments);
  return format;
}

}  // namespace dynamo
