#include "actors/gateway/openai/chat_parts.hpp"

namespace dynamo::openai {

json tool_from(const field_reader& function, const char* schema_key) {
  json tool{{"name", function.require<std::string>("name")}};
  if (std::string description; function.read("description", description))
    tool["description"] = std::move(description);
  if (const auto* schema = function.find_object(schema_key))
    tool["parameters"] = *schema;
  if (bool is_strict = false; function.read("strict", is_strict))
    tool["strict"] = is_strict;
  return {{"type", "function"}, {"function", std::move(tool)}};
}

std::string read_tool_choice(const field_reader& body, const char* name_holder, reply_rules& rules) {
  std::string choice;
  if (body.find("tool_choice") == nullptr || body.is_text("tool_choice")) {
    choice = body.get<std::string>("tool_choice", "auto");
  } else {
    const auto named = body.nested("tool_choice");
    rules.only_tool = (name_holder != nullptr ? named.nested(name_holder) : named).get<std::string>("name");
    choice = rules.only_tool.empty() ? "" : "required";
  }
  body.read("parallel_tool_calls", rules.allows_parallel);
  return choice;
}

void offer_tools(json tools, std::string_view choice, call& parsed) {
  if (choice != "none" && choice != "auto" && choice != "required")
    parsed.complaint.Update(bad_field("tool_choice", "must be none, auto or required, or name a function"));
  parsed.request.rules.needs_call = choice == "required";
  if (choice != "none" && !tools.empty())
    std::get<chat_prompt>(parsed.request.input).tools = std::make_shared<const json>(std::move(tools));
}

void read_basic_sampling(const field_reader& body, text_request& request) {
  body.read("temperature", request.temperature);
  body.read("top_p", request.top_p);
  body.read("top_k", request.top_k);
  body.read("seed", request.seed);
  body.read("cache_salt", request.cache_salt);
}

void read_format(const field_reader& format, const field_reader& details, reply_rules& rules) {
  const auto type = format.get<std::string>("type", "text");
  json usual{{"type", type}};
  if (type == "json_schema") {
    const auto* schema = details.find_object("schema");
    if (schema == nullptr)
      return details.fail("schema", "is required");
    constexpr std::size_t max_name_bytes = 1024;
    const auto name = details.get<std::string>("name", "answer");
    if (name.size() > max_name_bytes)
      return details.fail("name", fmt::format("is longer than the limit of {} bytes", max_name_bytes));
    usual[type] = {{"name", name}, {"schema", *schema}};
    if (details.get<bool>("strict"))
      usual[type]["strict"] = true;
  } else if (type != "json_object" && type != "text") {
    return format.fail("type", "must be text, json_object or json_schema");
  }
  if (type != "text")
    rules.format = std::make_shared<const json>(std::move(usual));
}

std::shared_ptr<const json> template_variables(const field_reader& body, std::string_view effort) {
  const auto* given = body.find_object("chat_template_kwargs");
  auto variables = given == nullptr ? json::object() : *given;
  if (!effort.empty() && !variables.contains("enable_thinking") && !variables.contains("thinking"))
    variables["enable_thinking"] = variables["thinking"] = effort != "none";  // Qwen's name, and DeepSeek's.
  if (!effort.empty() && effort != "none" && effort != "some")
    variables.emplace("reasoning_effort", effort);
  return variables.empty() ? nullptr : std::make_shared<const json>(std::move(variables));
}

bool message_builder::ends_with(std::string_view role) const {
  return !messages_.empty() && messages_.back()["role"] == role;
}

json& message_builder::message_of(const std::string& role) {
  // Many templates take one system message only.
  if (!ends_with(role) || !(is_open_ || role == "system"))
    messages_.push_back({{"role", role}, {"content", json::array()}});
  is_open_ = true;
  return messages_.back();
}

void message_builder::add_text(const std::string& role, std::string text) {
  message_of(role)["content"].push_back({{"type", "text"}, {"text", std::move(text)}});
}

void message_builder::add_image(const std::string& role, std::string url, const std::string& detail) {
  message_of(role)["content"].push_back(
      {{"type", "image_url"}, {"image_url", {{"url", std::move(url)}, {"detail", detail}}}});
}

void message_builder::add_reasoning(const std::string& text) {
  message_of("assistant").emplace("reasoning_content", "").first->get_ref<std::string&>() += text;
}

void message_builder::add_call(std::string id, std::string name, std::string arguments) {
  message_of("assistant")["tool_calls"].push_back(
      {{"id", std::move(id)},
       {"type", "function"},
       {"function", {{"name", std::move(name)}, {"arguments", std::move(arguments)}}}});
}

void message_builder::begin_result(std::string call_id) {
  end_message();
  message_of("tool")["tool_call_id"] = std::move(call_id);
}

}  // namespace dynamo::openai
