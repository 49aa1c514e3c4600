#include "actors/gateway/frontend/conversation.hpp"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

namespace dynamo {
namespace {

constexpr std::array<std::string_view, 6> roles{"system", "developer", "user", "assistant", "tool", "function"};

/// Null if `object` is no object, or has no string under `key`.
const std::string* string_member(const json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() ? nullptr : found->get_ptr<const std::string*>();
}

/// Most templates apply `tojson` to a call's arguments. A few paste them in as they are, which for an object fails or
/// shows Python's notation.
bool pastes_arguments(const chat_template& source) {
  const auto shows_json = [&](const json& arguments) {
    const json call = {
        {"id", "call00001"}, {"type", "function"}, {"function", {{"name", "f"}, {"arguments", arguments}}}};
    const auto messages = json::array({{{"role", "user"}, {"content", "?"}},
                                       {{"role", "assistant"}, {"content", ""}, {"tool_calls", json::array({call})}},
                                       {{"role", "tool"}, {"content", "!"}, {"tool_call_id", "call00001"}}});
    const auto prompt = source.render({.messages = &messages});
    return prompt.ok() && prompt->find(R"("probe":)") != std::string::npos;
  };
  const json arguments = {{"probe", 1}};
  return !shows_json(arguments) && shows_json(arguments.dump());
}

/// Reshapes one message for the template. Its errors name a field within the message.
class message_adapter {
public:
  message_adapter(bool content_as_parts, bool arguments_as_text, std::size_t index)
      : content_as_parts_{content_as_parts}, arguments_as_text_{arguments_as_text}, index_{index} {}

  absl::StatusOr<json> adapt(const json& message) const {
    if (!message.is_object())
      return bad("", "must be an object");
    const auto* role = string_member(message, "role");
    if (role == nullptr || std::ranges::find(roles, *role) == roles.end())
      return bad(".role", "must be system, developer, user, assistant, tool or function");

    // Templates ask whether a key is there, so one that is null or empty must go.
    json::object_t adapted;
    for (const auto& [key, value] : message.get_ref<const json::object_t&>()) {
      if (value.is_null() || (key == "tool_calls" && value.is_array() && value.empty()))
        continue;
      DYNAMO_ASSIGN_OR_RETURN(auto member, adapt_member(key, value));
      adapted.emplace_back(key, std::move(member));
    }
    if (adapted.count("content") == 0) {
      if (*role != "assistant")
        return bad(".content", "is required");
      adapted.emplace_back("content", "");
    }
    return json(std::move(adapted));
  }

private:
  absl::Status bad(std::string_view member, std::string_view complaint) const {
    return bad_field(fmt::format("messages[{}]{}", index_, member), complaint);
  }

  absl::StatusOr<json> adapt_member(const std::string& key, const json& value) const {
    if (key == "role" && value == "developer")
      return json("system");
    if (key == "content" && !value.is_string())
      return adapt_parts(value);
    if (key == "tool_calls")
      return adapt_calls(value);
    return value;
  }

  absl::StatusOr<json> adapt_parts(const json& parts) const {
    if (!parts.is_array())
      return bad(".content", "must be a string or a list of parts");
    auto listed = json::array();
    std::string joined;
    for (std::size_t i = 0; i < parts.size(); ++i) {
      const auto* type = string_member(parts[i], "type");
      if (type != nullptr && *type != "text" && *type != "refusal")
        return bad(fmt::format(".content[{}]", i),
                   fmt::format("has the type {}, but only text is supported", excerpt(*type)));
      const auto* text = type == nullptr ? nullptr : string_member(parts[i], type->c_str());
      if (text == nullptr)
        return bad(fmt::format(".content[{}]", i), R"(must be of the form {"type": "text", "text": "..."})");
      if (content_as_parts_)
        listed.push_back({{"type", "text"}, {"text", *text}});
      else
        joined.append(i > 0 ? "\n" : "").append(*text);
    }
    return content_as_parts_ ? std::move(listed) : json(std::move(joined));
  }

  absl::StatusOr<json> adapt_calls(json calls) const {
    if (!calls.is_array())
      return bad(".tool_calls", "must be a list");
    for (std::size_t i = 0; i < calls.size(); ++i) {
      const auto function = calls[i].find("function");
      if (function == calls[i].end() || string_member(*function, "name") == nullptr)
        return bad(fmt::format(".tool_calls[{}].function", i), "must be an object with a name");
      adapt_arguments((*function)["arguments"]);
    }
    return calls;
  }

  void adapt_arguments(json& arguments) const {
    if (arguments.is_null() || arguments == "")
      arguments = json::object();
    if (arguments_as_text_ && !arguments.is_string()) {
      arguments = dump_json(arguments);
    } else if (!arguments_as_text_ && arguments.is_string()) {
      // Clients send back what the model wrote, even if that is not JSON. Then it stays text.
      if (auto parsed = parse_json(arguments.get_ref<const std::string&>()); parsed.ok())
        arguments = *std::move(parsed);
    }
  }

  bool content_as_parts_;
  bool arguments_as_text_;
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
    : template_{std::move(source)}, arguments_as_text_{pastes_arguments(template_)} {}

absl::StatusOr<std::string> conversation_renderer::render(const chat_prompt& chat) const {
  if (!chat.messages || !chat.messages->is_array() || chat.messages->empty())
    return bad_field("messages", "must be a list of at least one message");
  auto messages = json::array();
  for (const auto& message : *chat.messages) {
    const message_adapter adapter{template_.takes_content_parts(), arguments_as_text_, messages.size()};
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
