/// Builds the parts of a chat in the one shape that the frontend takes, which is that of OpenAI's chat API.
#pragma once

#include "actors/gateway/openai/call.hpp"
#include "actors/gateway/openai/field_reader.hpp"

namespace dynamo::openai {

/// A tool from `function`, which has its name, description and strictness, and its schema under `schema_key`.
json tool_from(const field_reader& function, const char* schema_key);

/// Reads `tool_choice` and `parallel_tool_calls`, and gives the choice for `offer_tools`. A tool's name is in the
/// member `name_holder` of the former, or if that is null in the former itself.
std::string read_tool_choice(const field_reader& body, const char* name_holder, reply_rules& rules);

/// Gives `parsed` its chat's tools, unless there are none or `choice` is "none". Otherwise that is "auto" or
/// "required".
void offer_tools(json tools, std::string_view choice, call& parsed);

/// What Responses and Messages take of a chat's sampling fields, and the cache salt.
void read_basic_sampling(const field_reader& body, text_request& request);

/// From the `type` of `format`, and for a json_schema the members of `details`.
void read_format(const field_reader& format, const field_reader& details, reply_rules& rules);

/// The template's variables: `chat_template_kwargs`, over what `effort` implies. "none" and "some" only turn reasoning
/// off and on, and an empty one leaves it to the template.
std::shared_ptr<const json> template_variables(const field_reader& body, std::string_view effort);

/// Gathers messages from a dialect that has a list of blocks or items.
class message_builder {
public:
  /// These start a message, unless the last is of the same role and may be continued.
  void add_text(const std::string& role, std::string text);
  void add_image(const std::string& role, std::string url, const std::string& detail);
  void add_reasoning(const std::string& text);
  void add_call(std::string id, std::string name, std::string arguments);

  /// What is then added for the role "tool" is this result's content.
  void begin_result(std::string call_id);

  /// Only system text may join the last message from now on.
  void end_message() { is_open_ = false; }

  bool ends_with(std::string_view role) const;
  std::shared_ptr<const json> take() { return std::make_shared<const json>(std::move(messages_)); }

private:
  json& message_of(const std::string& role);

  json messages_ = json::array();
  bool is_open_ = false;
};

}  // namespace dynamo::openai
