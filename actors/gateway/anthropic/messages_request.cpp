#include "actors/gateway/anthropic/messages.hpp"
#include "actors/gateway/openai/chat_parts.hpp"
#include "actors/gateway/openai/nvext_request.hpp"

namespace dynamo::anthropic {
namespace {

using openai::field_reader;

void note_pin(const field_reader& block, text_request& request) {
  if (block.find_object("cache_control") != nullptr)
    openai::read_cache_control(block.nested("cache_control"), request.hints);
}

std::string url_of(const field_reader& source) {
  const auto type = source.require<std::string>("type");
  if (type == "base64")
    return fmt::format("data:{};base64,{}", source.require<std::string>("media_type"),
                       source.require<std::string>("data"));
  if (type != "url")
    source.fail("type", "must be base64 or url");
  return source.require<std::string>("url");
}

class block_reader {
public:
  block_reader(openai::message_builder& messages, text_request& request) : messages_{messages}, request_{request} {}

  /// The field is a string or a list of blocks.
  void read(const field_reader& holder, const char* key, const std::string& role) const {
    if (holder.is_text(key))
      messages_.add_text(role, holder.get<std::string>(key));
    else
      holder.for_each(key, [&](const field_reader& block) { read_block(block, role); });
  }

private:
  void read_block(const field_reader& block, const std::string& role) const {
    note_pin(block, request_);
    const auto type = block.require<std::string>("type");
    if (type == "text") {
      messages_.add_text(role, block.require<std::string>("text"));
    } else if (type == "image") {
      messages_.add_image(role, url_of(block.nested("source")), "auto");
    } else if (role == "assistant" && type == "tool_use") {
      const auto* input = block.find_object("input");
      messages_.add_call(block.require<std::string>("id"), block.require<std::string>("name"),
                         input == nullptr ? "{}" : dump_json(*input));
    } else if (role == "assistant" && (type == "thinking" || type == "redacted_thinking")) {
      messages_.add_reasoning(block.get<std::string>("thinking"));
    } else if (role == "user" && type == "tool_result") {
      messages_.begin_result(block.require<std::string>("tool_use_id"));
      if (block.get<bool>("is_error"))
        messages_.add_text("tool", "Error:");
      read(block, "content", "tool");
    } else {
      block.fail("type", fmt::format("is {}, which is not supported in a {} message", excerpt(type), role));
    }
  }

  openai::message_builder& messages_;
  text_request& request_;
};

void read_offered_tools(const field_reader& body, openai::call& parsed) {
  auto tools = json::array();
  body.for_each("tools", [&](const field_reader& tool) {
    note_pin(tool, parsed.request);
    if (const auto type = tool.get<std::string>("type", "custom"); type != "custom")
      tool.fail("type", fmt::format("is {}, but only tools with an input_schema are supported", excerpt(type)));
    tools.push_back(openai::tool_from(tool, "input_schema"));
  });
  const auto choice = body.nested("tool_choice");
  const auto type = choice.get<std::string>("type", "auto");
  if (type == "tool")
    parsed.request.rules.only_tool = choice.require<std::string>("name");
  else if (type != "auto" && type != "any" && type != "none")
    choice.fail("type", "must be auto, any, tool or none");
  parsed.request.rules.allows_parallel = !choice.get<bool>("disable_parallel_tool_use");
  openai::offer_tools(std::move(tools), type == "any" || type == "tool" ? "required" : type, parsed);
}

}  // namespace

void read_prompt(const field_reader& body, const std::shared_ptr<const json>& /*document*/, openai::call& parsed) {
  openai::message_builder messages;
  const block_reader blocks{messages, parsed.request};
  blocks.read(body, "system", "system");
  if (!body.in_use("messages"))
    body.fail("messages", "must be a list of at least one message");
  body.for_each("messages", [&](const field_reader& message) {
    const auto role = message.require<std::string>("role");
    if (role != "user" && role != "assistant" && role != "system")
      message.fail("role", "must be user, assistant or system");
    if (message.find("content") == nullptr)
      message.fail("content", "is required");
    blocks.read(message, "content", role);
  });
  if (parsed.reply.route == endpoint::messages && messages.ends_with("assistant"))
    body.fail("messages", "must not end with the assistant's, since a reply cannot be prefilled");
  const bool thinks = body.nested("thinking").get<std::string>("type", "disabled") != "disabled";
  parsed.request.input =
      chat_prompt{.messages = messages.take(),
                  .variables = openai::template_variables(
                      body, thinks ? body.nested("output_config").get<std::string>("effort", "some") : "none")};
  read_offered_tools(body, parsed);
  note_pin(body, parsed.request);
  parsed.request.pin_is_optional = true;
}

void read_request(const field_reader& body, const std::shared_ptr<const json>& document, openai::call& parsed) {
  read_prompt(body, document, parsed);
  auto& request = parsed.request;
  request.max_tokens = body.require<std::int64_t>("max_tokens");
  request.max_tokens_is_ceiling = true;
  openai::read_basic_sampling(body, request);
  body.read("stop_sequences", request.stop);
  const bool is_beta = body.in_use("output_format");
  const auto format = is_beta ? body.nested("output_format") : body.nested("output_config").nested("format");
  openai::read_format(format, format, request.rules);
  body.refuse_if_used({"mcp_servers", "container"});
  parsed.names = {
      {{"stop", "stop_sequences"}, {"response_format", is_beta ? "output_format" : "output_config.format"}}};
}

}  // namespace dynamo::anthropic
