#include <algorithm>

#include "actors/gateway/frontend/reply_shape.hpp"
#include "actors/gateway/openai/chat_parts.hpp"
#include "actors/gateway/openai/responses.hpp"
#include "base/units.hpp"

namespace dynamo::openai {
namespace {

constexpr std::size_t max_metadata_bytes = std::size_t{16} << 10U;

void read_item_content(const field_reader& item, const char* key, const std::string& role, message_builder& messages) {
  if (item.find(key) == nullptr || item.is_text(key))
    return messages.add_text(role, item.require<std::string>(key));
  item.for_each(key, [&](const field_reader& part) {
    const auto type = part.require<std::string>("type");
    if (type == "input_text" || type == "output_text" || type == "text" || type == "refusal")
      messages.add_text(role, part.require<std::string>(type == "refusal" ? "refusal" : "text"));
    else if (type == "input_image")
      messages.add_image(role, part.require<std::string>("image_url"), part.get<std::string>("detail", "auto"));
    else
      part.fail("type", fmt::format("is {}, but only text and images are supported", excerpt(type)));
  });
}

void read_input_item(const field_reader& item, message_builder& messages) {
  const auto type = item.get<std::string>("type", "message");
  if (type == "message") {
    const auto role = item.require<std::string>("role");
    if (role != "user" && role != "assistant" && role != "system" && role != "developer")
      item.fail("role", "must be user, assistant, system or developer");
    if (role != "assistant")  // Its reasoning, text and calls are separate items of one turn.
      messages.end_message();
    read_item_content(item, "content", role == "developer" ? "system" : role, messages);
  } else if (type == "function_call") {
    messages.add_call(item.require<std::string>("call_id"), item.require<std::string>("name"),
                      item.require<std::string>("arguments"));
  } else if (type == "function_call_output") {
    messages.begin_result(item.require<std::string>("call_id"));
    read_item_content(item, "output", "tool", messages);
  } else if (type == "reasoning") {
    item.for_each("content", [&](const field_reader& part) { messages.add_reasoning(part.get<std::string>("text")); });
  } else {
    item.fail("type",
              fmt::format("is {}, but only message, function_call, function_call_output and reasoning are supported",
                          excerpt(type)));
  }
}

void read_response_tools(const field_reader& body, call& parsed, json& echo) {
  auto tools = json::array();
  auto listed = json::array();
  body.for_each("tools", [&](const field_reader& tool) {
    if (const auto type = tool.require<std::string>("type"); type != "function")
      tool.fail("type", fmt::format("is {}, but only function is supported", excerpt(type)));
    tools.push_back(tool_from(tool, "parameters"));
    listed.push_back({{"type", "function"}, {"parameters", nullptr}, {"strict", false}});
    listed.back().update(tools.back()["function"]);
  });
  auto& rules = parsed.request.rules;
  const auto choice = read_tool_choice(body, /*name_holder=*/nullptr, rules);
  if (dump_json(tools).size() > max_tools_bytes)  // They are repeated in the reply even if they are not offered.
    body.fail("tools", "is larger than the limit of " + format_bytes(max_tools_bytes));
  offer_tools(std::move(tools), choice, parsed);
  echo["tools"] = std::move(listed);
  echo["tool_choice"] = rules.only_tool.empty() ? json(choice) : json{{"type", "function"}, {"name", rules.only_tool}};
  echo["parallel_tool_calls"] = rules.allows_parallel;
}

void read_response_settings(const field_reader& body, text_request& request, json& echo) {
  read_basic_sampling(body, request);
  body.read("max_output_tokens", request.max_tokens);
  const auto format = body.nested("text").nested("format");
  read_format(format, format, request.rules);
  auto& shown = echo["text"]["format"] = {{"type", format.get<std::string>("type", "text")}};
  if (request.rules.format && request.rules.format->contains("json_schema"))
    shown.update(request.rules.format->at("json_schema"));
  const auto* metadata = body.find_object("metadata");
  if (metadata != nullptr && dump_json(*metadata).size() > max_metadata_bytes)
    body.fail("metadata", "is larger than the limit of " + format_bytes(max_metadata_bytes));
  echo.update({{"temperature", request.temperature},
               {"top_p", request.top_p},
               {"max_output_tokens", request.max_tokens ? json(*request.max_tokens) : json{}},
               {"metadata", metadata != nullptr ? *metadata : json::object()}});
}

void refuse_state(const field_reader& body) {
  for (const auto* key : {"previous_response_id", "conversation", "background", "prompt"})
    if (body.in_use(key))
      body.fail(key, "is not supported, since this server stores nothing; send the whole conversation as `input`");
  if (body.get<std::string>("truncation", "disabled") != "disabled")
    body.fail("truncation", "other than disabled is not supported");
  if (std::ranges::count(body.get<std::vector<std::string>>("include"), "message.output_text.logprobs") > 0)
    body.fail("include", "cannot ask for logprobs; /v1/chat/completions has them");
  if (body.get<std::int64_t>("top_logprobs") != 0)
    body.fail("top_logprobs", "is not supported; /v1/chat/completions has it");
}

}  // namespace

void read_response_request(const field_reader& body, const std::shared_ptr<const json>& /*document*/, call& parsed) {
  refuse_state(body);
  json echo{{"instructions", nullptr}, {"store", false}, {"truncation", "disabled"}};
  message_builder messages;
  if (auto instructions = body.get<std::string>("instructions"); !instructions.empty()) {
    echo["instructions"] = instructions;
    messages.add_text("system", std::move(instructions));
  }
  if (body.find("input") == nullptr || body.is_text("input"))
    messages.add_text("user", body.require<std::string>("input"));
  else
    body.for_each("input", [&](const field_reader& item) { read_input_item(item, messages); });
  parsed.request.input =
      chat_prompt{.messages = messages.take(),
                  .variables = template_variables(body, body.nested("reasoning").get<std::string>("effort"))};
  read_response_tools(body, parsed, echo);
  read_response_settings(body, parsed.request, echo);
  parsed.names = {{{"max_tokens", "max_output_tokens"}, {"messages", "input"}, {"response_format", "text.format"}}};
  auto& echoed = parsed.reply.echoed = on_one_line(dump_json(echo));
  echoed.front() = ',';
  echoed.pop_back();
}

}  // namespace dynamo::openai
