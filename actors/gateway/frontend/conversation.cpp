#include "actors/gateway/frontend/conversation.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <optional>
#include <vector>

#include "base/checksum.hpp"
#include "text/image_token.hpp"

namespace dynamo {
namespace {

constexpr std::size_t max_messages = 65'536;
constexpr std::array<std::string_view, 6> roles{"system", "developer", "user", "assistant", "tool", "function"};

/// Null if `object` is no object, or has no string under `key`.
const std::string* string_member(const json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() ? nullptr : found->get_ptr<const std::string*>();
}

json text_part(const std::string& text) {
  return {{"type", "text"}, {"text", text}};
}

/// Whether the word "probe" in `messages` reaches the prompt, other than in Python's notation or escaped twice.
bool shows_probe(const chat_template& source, const json& messages) {
  const auto prompt = source.render({.messages = &messages});
  const auto shows = [&](std::string_view text) { return prompt->find(text) != std::string::npos; };
  return prompt.ok() && shows("probe") && !shows("'probe'") && !shows(R"(\"probe)");
}

json conversation_with_call(const json& arguments, const char* id = "call00001") {
  const json call = {{"id", id}, {"type", "function"}, {"function", {{"name", "f"}, {"arguments", arguments}}}};
  return json::array({{{"role", "user"}, {"content", "?"}},
                      {{"role", "assistant"}, {"content", ""}, {"tool_calls", json::array({call})}},
                      {{"role", "tool"}, {"content", "!"}, {"tool_call_id", id}}});
}

template_habits habits_of(const chat_template& source, std::optional<tool_format> calls) {
  template_habits habits{.reads_parts = source.takes_content_parts()};
  habits.needs_parts =
      habits.reads_parts && !shows_probe(source, json::array({{{"role", "user"}, {"content", "probe"}}}));
  const json arguments = {{"probe", 1}};
  habits.arguments_as_text = !shows_probe(source, conversation_with_call(arguments)) &&
                             shows_probe(source, conversation_with_call(arguments.dump()));
  habits.shows_calls = habits.arguments_as_text || shows_probe(source, conversation_with_call(arguments));
  const auto takes_id = [&](const char* id) {
    const auto messages = conversation_with_call(habits.arguments_as_text ? json(arguments.dump()) : arguments, id);
    return source.render({.messages = &messages}).ok();
  };
  habits.needs_short_ids = takes_id("call00001") && !takes_id("call_0000000001");
  const auto content = habits.needs_parts ? json::array({text_part("probe")}) : json("probe");
  const auto question = habits.needs_parts ? json::array({text_part("?")}) : json("?");
  habits.shows_system = shows_probe(
      source, json::array({{{"role", "system"}, {"content", content}}, {{"role", "user"}, {"content", question}}}));
  habits.format = detect_reply_format(source, calls);
  return habits;
}

/// The images of a conversation, as its messages are read.
struct image_list {
  bool model_takes_any = false;
  bool are_left_out = false;
  std::size_t limit = 0;
  std::vector<image_source> sources;
  std::optional<std::size_t> first_outside_user_turn;
};

/// Reshapes one message for the template. Its errors name a field within the message.
class message_adapter {
public:
  message_adapter(const template_habits& habits, std::size_t index, image_list& images)
      : habits_{habits}, index_{index}, images_{images} {}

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
        adapted.emplace_back(key, key == "content" ? json{} : value);

    if (*role == "developer")
      adapted["role"] = "system";
    if (adapted.count("tool_calls") > 0)
      DYNAMO_RETURN_IF_ERROR(adapt_calls(adapted["tool_calls"]));
    if (adapted.count("tool_call_id") > 0)
      adapt_id(adapted["tool_call_id"]);
    static const json nothing;
    const auto& content = message.contains("content") ? message["content"] : nothing;
    if (content.is_null() && *role != "assistant")
      return bad(".content", "is required");
    const auto earlier_images = images_.sources.size();
    DYNAMO_ASSIGN_OR_RETURN(auto parts, parts_of(content));
    const bool has_images = images_.sources.size() > earlier_images && !images_.are_left_out;
    if (has_images && *role != "user" && !images_.first_outside_user_turn)
      images_.first_outside_user_turn = earlier_images;
    // Templates that read both forms tend to expect parts from the user alone.
    const bool as_parts =
        has_images || habits_.needs_parts || (habits_.reads_parts && content.is_array() && *role == "user");
    adapted["content"] = as_parts ? std::move(parts) : json(joined(parts));
    adapt_reasoning(message, adapted);
    return json(std::move(adapted));
  }

private:
  std::string name_of(std::string_view member) const { return fmt::format("messages[{}]{}", index_, member); }

  absl::Status bad(std::string_view member, std::string_view complaint) const {
    return bad_field(name_of(member), complaint);
  }

  static std::string joined(const json& parts) {
    std::vector<std::string_view> texts;
    for (const auto& part : parts)
      texts.emplace_back(*string_member(part, "text"));
    return fmt::to_string(fmt::join(texts, "\n"));
  }

  /// Never empty, since templates look at the first.
  absl::StatusOr<json> parts_of(const json& content) const {
    if (!content.is_string() && !content.is_array() && !content.is_null())
      return bad(".content", "must be a string or a list of parts");
    auto parts = json::array();
    for (std::size_t i = 0; content.is_array() && i < content.size(); ++i) {
      DYNAMO_ASSIGN_OR_RETURN(auto part, adapt_part(content[i], fmt::format(".content[{}]", i)));
      parts.push_back(std::move(part));
    }
    if (parts.empty())
      parts.push_back(text_part(content.is_string() ? content.get_ref<const std::string&>() : std::string{}));
    return parts;
  }

  absl::StatusOr<json> adapt_part(const json& part, const std::string& member) const {
    const auto* type = string_member(part, "type");
    if (type != nullptr && *type == "image_url") {
      DYNAMO_RETURN_IF_ERROR(add_image(part, member));
      return images_.are_left_out ? text_part("") : json{{"type", "image"}};
    }
    if (type != nullptr && *type != "text" && *type != "refusal")
      return bad(member, fmt::format("has the type {}, but only 'text' and 'image_url' are supported", excerpt(*type)));
    const auto* text = type == nullptr ? nullptr : string_member(part, type->c_str());
    if (text == nullptr)
      return bad(member, R"(must be of the form {"type": "text", "text": "..."})");
    return text_part(*text);
  }

  absl::Status add_image(const json& part, const std::string& member) const {
    const auto image = part.find("image_url");
    const auto* url =
        image != part.end() && image->is_object() ? string_member(*image, "url") : string_member(part, "image_url");
    if (url == nullptr || url->empty())
      return bad(member, R"(must be of the form {"type": "image_url", "image_url": {"url": "..."}})");
    const auto detail = image->is_object() ? image->value("detail", json{}) : json{};
    if (!detail.is_null() && detail != "auto" && detail != "low" && detail != "high" && detail != "original")
      return bad(member + ".image_url.detail", "must be auto, low, high or original");
    if (!images_.model_takes_any)
      return blame_image(name_of(member), invalid("cannot be read, because this model takes only text"));
    if (images_.sources.size() == images_.limit)
      return blame_image(name_of(member),
                         invalid("is past the limit of {} in one request (the gateway's max_images)", images_.limit));
    images_.sources.push_back({name_of(member), *url, detail == "low"});
    return absl::OkStatus();
  }

  absl::Status adapt_calls(json& calls) const {
    if (!calls.is_array())
      return bad(".tool_calls", "must be a list");
    for (std::size_t i = 0; i < calls.size(); ++i) {
      const auto function = calls[i].find("function");
      if (function == calls[i].end() || string_member(*function, "name") == nullptr)
        return bad(fmt::format(".tool_calls[{}].function", i), "must be an object with a name");
      adapt_arguments((*function)["arguments"]);
      if (calls[i].contains("id"))
        adapt_id(calls[i]["id"]);
    }
    return absl::OkStatus();
  }

  void adapt_id(json& id) const {
    if (const auto text = text_or_empty(id); habits_.needs_short_ids && text.size() != 9)
      id = fmt::format("{:09x}", checksum(std::as_bytes(std::span{text})) >> 28U);
  }

  /// Clients and templates each have two names for it.
  void adapt_reasoning(const json& message, json::object_t& adapted) const {
    const auto* reasoning = string_member(message, "reasoning_content");
    reasoning = reasoning != nullptr ? reasoning : string_member(message, "reasoning");
    if (reasoning == nullptr)
      return;
    adapted["reasoning_content"] = *reasoning;
    // That template refuses a call that has both.
    if (habits_.format.reasoning == reasoning_format::gpt_oss && adapted["content"] == "")
      adapted.emplace("thinking", *reasoning);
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
  image_list& images_;
};

json escaped(const json& typed, const image_token& token) {
  if (typed.is_string())
    return token.escape(typed.get_ref<const std::string&>());
  if (typed.is_object()) {
    json::object_t members;
    for (const auto& [key, value] : typed.get_ref<const json::object_t&>())
      members.emplace_back(token.escape(key), escaped(value, token));
    return json(std::move(members));
  }
  if (!typed.is_array())
    return typed;
  auto items = json::array();
  for (const auto& item : typed)
    items.push_back(escaped(item, token));
  return items;
}

absl::Status check_markers(std::string_view text, std::string_view marker, const image_list& images) {
  std::size_t markers = 0;
  for (auto at = text.find(marker); at != std::string_view::npos; at = text.find(marker, at + marker.size()))
    ++markers;
  const auto wanted = images.sources.size();
  if (markers > wanted)
    return bad_field("messages", fmt::format("has {} images, but renders to a prompt that spells '{}' {} times", wanted,
                                             marker, markers));
  if (markers < wanted)
    return blame_image(images.sources[images.first_outside_user_turn.value_or(0)].field,
                       invalid("has no place in the prompt: the chat template shows {} of the {} images{}", markers,
                               wanted, images.first_outside_user_turn ? "; try a user's message" : ""));
  return absl::OkStatus();
}

}  // namespace

conversation_renderer::conversation_renderer(chat_template source, std::shared_ptr<const media::image_processor> images,
                                             bool passes_images, std::optional<tool_format> calls)
    : template_{std::move(source)},
      habits_{habits_of(template_, calls)},
      images_{std::move(images)},
      passes_images_{passes_images} {}

absl::StatusOr<rendered_chat> conversation_renderer::render(const chat_prompt& chat, std::size_t max_images) const {
  if (!chat.messages || !chat.messages->is_array() || chat.messages->empty())
    return bad_field("messages", "must be a list of at least one message");
  if (chat.messages->size() > max_messages)
    return bad_field("messages", fmt::format("has more than the limit of {} messages", max_messages));
  image_list images{
      .model_takes_any = images_ != nullptr || passes_images_, .are_left_out = passes_images_, .limit = max_images};
  auto messages = json::array();
  for (const auto& message : *chat.messages) {
    const message_adapter adapter{habits_, messages.size(), images};
    DYNAMO_ASSIGN_OR_RETURN(auto adapted, adapter.adapt(message));
    messages.push_back(std::move(adapted));
  }
  if (const auto& format = habits_.format; chat.tools && !format.template_has_tools && !passes_images_ &&
                                           format.tools != tool_format::hermes && format.tools != tool_format::deepseek)
    return bad_field("tools",
                     "cannot be shown to the model: its chat template shows none, and the graph's tool_parser "
                     "does not read the Hermes format in which they would be described");
  if (!habits_.format.template_has_tools && (chat.tools || !habits_.shows_calls))
    teach_tools(chat.tools.get(), messages);
  DYNAMO_ASSIGN_OR_RETURN(auto text, apply_template(messages, chat));
  if (!images.sources.empty() && !passes_images_)
    DYNAMO_RETURN_IF_ERROR(check_markers(text, images_->marker(), images));
  return rendered_chat{std::move(text), std::move(images.sources)};
}

void conversation_renderer::teach_tools(const json* tools, json& messages) const {
  const auto has_calls = [](const json& message) { return message.contains("tool_calls"); };
  if (tools == nullptr && std::ranges::none_of(messages, has_calls))
    return;
  messages = rewrite_tool_history(messages);
  if (tools != nullptr) {
    const auto lesson = describe_tools_for_system_message(*tools);
    if (habits_.shows_system && messages[0]["role"] != "system") {
      messages.insert(messages.begin(), json{{"role", "system"}, {"content", lesson}});
    } else {
      const auto user = std::ranges::find_if(messages, [](const json& message) { return message["role"] == "user"; });
      auto& content = (habits_.shows_system || user == messages.end() ? messages[0] : *user)["content"];
      if (content.is_array())
        content.push_back(text_part("\n\n" + lesson));
      else
        content = text_or_empty(content) + "\n\n" + lesson;
    }
  }
  for (auto& message : messages)
    if (auto& content = message["content"]; habits_.needs_parts && !content.is_array())
      content = json::array({text_part(text_or_empty(content))});
}

absl::StatusOr<std::string> conversation_renderer::apply_template(const json& messages, const chat_prompt& chat) const {
  std::array inputs{&messages, habits_.format.template_has_tools ? chat.tools.get() : nullptr, chat.variables.get()};
  std::array<json, 3> copies;
  for (std::size_t i = 0; images_ && i < inputs.size(); ++i)
    if (inputs[i] != nullptr)
      inputs[i] = &(copies[i] = escaped(*inputs[i], image_token{images_->token()}));
  auto prompt = template_.render(
      {.messages = inputs[0], .tools = inputs[1], .variables = inputs[2], .now = std::chrono::system_clock::now()});
  if (!prompt.ok())
    return blame("messages", prompt.status());
  return prompt;
}

std::string conversation_for_engine(const chat_prompt& chat, const reply_rules& rules) {
  json conversation{{"messages", *chat.messages}};
  for (auto& message : conversation["messages"]) {
    if (!member_of(message, "content").is_array())
      continue;
    // Only what has been checked goes on, so that the engine finds no URL to fetch.
    for (auto& part : message["content"]) {
      const auto type = text_or_empty(part["type"]);
      json kept{{"type", type}, {type, type == "image_url" ? json::object() : part[type]}};
      if (const auto& detail = member_of(part[type], "detail"); !detail.is_null())
        kept[type]["detail"] = detail;
      part = std::move(kept);
    }
    if (message["content"].empty())
      message["content"] = nullptr;
  }
  if (chat.variables) {
    conversation["chat_template_kwargs"] = *chat.variables;
    if (const auto& effort = member_of(*chat.variables, "reasoning_effort"); effort.is_string())
      conversation["reasoning_effort"] = effort;
  }
  if (rules.format)
    conversation["response_format"] = *rules.format;
  if (chat.tools) {
    conversation["tools"] = *chat.tools;
    if (!rules.only_tool.empty())
      conversation["tool_choice"] = {{"type", "function"}, {"function", {{"name", rules.only_tool}}}};
    else if (rules.needs_call)
      conversation["tool_choice"] = "required";
    if (!rules.allows_parallel)
      conversation["parallel_tool_calls"] = false;
  }
  return dump_json(conversation);
}

}  // namespace dynamo
