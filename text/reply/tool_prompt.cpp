#include <nlohmann/json.hpp>

#include "text/reply/reply_parser.hpp"

namespace dynamo {
namespace {

/// Adds a line to content that is null, a string or a list of parts.
void append_content_line(json& content, const std::string& line) {
  if (content.is_array()) {
    content.push_back({{"type", "text"}, {"text", (content.empty() ? "" : "\n") + line}});
    return;
  }
  if (!content.is_string())
    content = "";
  auto& text = content.get_ref<std::string&>();
  text += (text.empty() ? "" : "\n") + line;
}

void append_content(json& content, const json& more) {
  if (!more.is_array()) {
    append_content_line(content, text_or_empty(more));
    return;
  }
  if (!content.is_array())
    content = json::array({{{"type", "text"}, {"text", text_or_empty(content) + "\n"}}});
  content.insert(content.end(), more.begin(), more.end());
}

std::string hermes_call_text(const json& call) {
  const auto& function = member_of(call, "function");
  const auto& arguments = member_of(function, "arguments");
  const auto text = arguments.is_object() ? dump_json(arguments) : text_or_empty(arguments);
  return fmt::format("<tool_call>\n{{\"name\": {}, \"arguments\": {}}}\n</tool_call>",
                     dump_json(member_of(function, "name")), text.empty() ? "{}" : text);
}

void append_tool_result(json& content, const json& result) {
  std::string text = text_or_empty(result);
  json others = json::array();
  if (result.is_array()) {
    for (const auto& part : result) {
      if (part.contains("text"))
        text += text_or_empty(member_of(part, "text"));
      else
        others.push_back(part);
    }
  }
  append_content_line(content, "<tool_response>\n" + text + "\n</tool_response>");
  if (!others.empty())
    append_content(content, others);
}

}  // namespace

std::string describe_tools_for_system_message(const json& tools) {
  std::string text =
      "# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
      "You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n";
  for (const auto& tool : tools)
    text += dump_json(tool) + "\n";
  return text +
         "</tools>\n\nFor each function call, return a json object with function name and arguments within "
         "<tool_call></tool_call> XML tags:\n"
         "<tool_call>\n{\"name\": <function-name>, \"arguments\": <args-json-object>}\n</tool_call>";
}

json rewrite_tool_history(const json& messages) {
  json rewritten = json::array();
  bool follows_result = false;
  for (const auto& message : messages) {
    const auto role = text_or_empty(member_of(message, "role"));
    const auto& content = member_of(message, "content");
    // Results and the user's next words share a turn, as some templates insist that the roles alternate.
    if (role == "tool") {
      if (!follows_result)
        rewritten.push_back({{"role", "user"}, {"content", ""}});
      append_tool_result(rewritten.back()["content"], content);
    } else if (role == "user" && follows_result) {
      append_content(rewritten.back()["content"], content);
    } else {
      rewritten.push_back(message);
      if (message.contains("tool_calls")) {
        for (const auto& call : member_of(message, "tool_calls"))
          append_content_line(rewritten.back()["content"], hermes_call_text(call));
        rewritten.back().erase("tool_calls");
      }
    }
    follows_result = role == "tool";
  }
  return rewritten;
}

}  // namespace dynamo
