#include "actors/gateway/frontend/conversation.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <vector>

namespace dynamo {
namespace {

constexpr std::size_t max_messages = 65'536;
constexpr std::array<std::string_view, 6> roles{"system", "developer", "user", "assistant", "tool", "function"};

/// Null if `object` is no object, or has no string under `key`.
const std::string* string_member(const json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() ? nullptr : found->get_ptr<const std::string*>();
}

/// Whether the word "probe" in `messages` reaches the prompt, other than in Python's notation or escaped twice.
bool shows_probe(const chat_template& source, const json& messages) {
  const auto prompt = source.render({.messages = &messages});
  const auto shows = [&](std::string_view text) { return prompt->find(text) != std::string::npos; };
  return prompt.ok() && shows("probe") && !shows("'probe'") && !shows(R"(\"probe)");
}

json conversation_with_call(const json& arguments) {
  const json call = {
      {"id", "call00001"}, {"type", "function"}, {"function", {{"name", "f"}, {"arguments", arguments}}}};
  return json::array({{{"role", "user"}, {"content", "?"}},
                      {{"role", "assistant"}, {"content", ""}, {"tool_calls", json::array({call})}},
                      {{"role", "tool"}, {"content", "!"}, {"tool_call_id", "call00001"}}});
}

template_habits habits_of(const chat_template& source) {
  template_habits habits{.reads_parts = source.takes_content_parts()};
  habits.needs_parts =
      habits.reads_parts && !shows_probe(source, json::array({{{"role", "user"}, {"content", "probe"}}}));
  const json arguments = {{"probe", 1}};
  habits.arguments_as_text = !shows_probe(source, conversation_with_call(arguments)) &&
                             shows_probe(source, conversation_with_call(arguments.dump()));
  return habits;
}

/// Reshapes one message for the template. Its errors name a field within the message.
class message_adapter {
public:
  message_adapter(const template_habits& habits, std::size_t index) : habits_{habits}, index_{index} {}

  absl::StatusOr<json> adapt(const json& message) const {
    if (!message.is_object())
      return bad("", "must be an object");
    const auto* role = string_member(message, "role");
    if (role == nullptr || std::ranges::find(roles, *role) == roles.end())
      return bad(".role", "must be system, developer, user, assistant, tool or function");

    // Templates ask whether a key is there, so one that is null or empty must go.
    json::object_t adapted;
    for (const auto& [key, value] : message.get_ref<const json::object_t&>())
      if (!value.is_null() && !(key == "tool_calls" && value.is_array() && value.empty()))
        adapted.emplace_back(key, value);

    if (*role == "developer")
      adapted["role"] = "system";
    if (adapted.count("tool_calls") > 0)
      DYNAMO_RETURN_IF_ERROR(adapt_calls(adapted["tool_calls"]));
    auto& content = adapted["content"];
    if (content.is_null() && *role != "assistant")
      return bad(".content", "is required");
    DYNAMO_ASSIGN_OR_RETURN(const auto texts, texts_of(content));
    // Templates that read both forms tend to expect parts from the user alone.
    const bool as_parts = habits_.needs_parts || (habits_.reads_parts && content.is_array() && *role == "user");
    content = as_parts ? parts_of(texts) : json(fmt::to_string(fmt::join(texts, "\n")));
    return json(std::move(adapted));
  }

private:
  absl::Status bad(std::string_view member, std::string_view complaint) const {
    return bad_field(fmt::format("messages[{}]{}", index_, member), complaint);
  }

  absl::StatusOr<std::vector<std::string_view>> texts_of(const json& content) const {
    std::vector<std::string_view> texts;
    if (content.is_string())
      texts.emplace_back(content.get_ref<const std::string&>());
    else if (!content.is_array() && !content.is_null())
      return bad(".content", "must be a string or a list of parts");
    for (std::size_t i = 0; content.is_array() && i < content.size(); ++i) {
      const auto* type = string_member(content[i], "type");
      if (type != nullptr && *type != "text" && *type != "refusal")
        return bad(fmt::format(".content[{}]", i),
                   fmt::format("has the type {}, but only text is supported", excerpt(*type)));
      const auto* text = type == nullptr ? nullptr : string_member(content[i], type->c_str());
      if (text == nullptr)
        return bad(fmt::format(".content[{}]", i), R"(must be of the form {"type": "text", "text": "..."})");
      texts.emplace_back(*text);
    }
    return texts;
  }

  static json parts_of(const std::vector<std::string_view>& texts) {
    auto parts = json::array();
    for (const auto text : texts)
      parts.push_back({{"type", "text"}, {"text", text}});
    return parts;
  }

  absl::Status adapt_calls(json& calls) const {
    if (!calls.is_array())
      return bad(".tool_calls", "must be a list");
    for (std::size_t i = 0; i < calls.size(); ++i) {
      const auto function = calls[i].find("function");
      if (function == calls[i].end() || string_member(*function, "name") == nullptr)
        return bad(fmt::format(".tool_calls[{}].function", i), "must be an object with a name");
      adapt_arguments((*function)["arguments"]);
    }
    return absl::OkStatus();
  }

  void adapt_arguments(json& arguments) const {
    if (arguments.is_null() || arguments == "")
      arguments = json::object();
    if (habits_.arguments_as_text && !arguments.is_string()) {
      arguments = dump_json(arguments);
    } else if (!habits_.arguments_as_text && arguments.is_string()) {
      // Clients send back what the model wrote, even if that is not JSON. Then it stays text.
      if (auto parsed = parse_json(arguments.get_ref<const std::string&>()); parsed.ok())
        arguments = *std::move(parsed);
    }
  }

  template_habits habits_;
  std::size_t index_;
};

}  // namespace

chat_prompt chat_prompt::of(std::span<const std::pair<std::string, std::string>> turns) {
  auto messages = json::array();
  for (const auto& [role, content] : turns)
    messages.push_back({{"role", role}, {"content", content}});
  return {.messages = std::make_shared<const json>(std::move(messages))};
}

conversation_renderer::conversation_renderer(chat_template source)
    : template_{std::move(source)}, habits_{habits_of(template_)} {}

absl::StatusOr<std::string> conversation_renderer::render(const chat_prompt& chat) const {
  if (!chat.messages || !chat.messages->is_array() || chat.messages->empty())
    return bad_field("messages", "must be a list of at least one message");
  if (chat.messages->size() > max_messages)
    return bad_field("messages", fmt::format("has more than the limit of {} messages", max_messages));
  auto messages = json::array();
  for (const auto& message : *chat.messages) {
    const message_adapter adapter{habits_, messages.size()};
    DYNAMO_ASSIGN_OR_RETURN(auto adapted, adapter.adapt(message));
    messages.push_back(std::move(adapted));
  }
  auto prompt = template_.render({.messages = &messages,
                                  .tools = chat.tools.get(),
                                  .variables = chat.variables.get(),
                                  .now = std::chrono::system_clock::now()});
  if (!prompt.ok())
    return blame("messages", prompt.status());
  return prompt;
}

}  // namespace dynamo
