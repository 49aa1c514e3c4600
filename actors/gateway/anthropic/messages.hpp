/// Anthropic's Messages API.
#pragma once

#include "actors/gateway/openai/event_writer.hpp"

namespace dynamo::anthropic {

/// The first is enough for counting tokens.
void read_prompt(const openai::field_reader& body, const std::shared_ptr<const json>& document, openai::call& parsed);
void read_request(const openai::field_reader& body, const std::shared_ptr<const json>& document, openai::call& parsed);

std::shared_ptr<openai::event_writer> make_writer(openai::reply_setting setting);

/// From an error in OpenAI's shape, the body of the same in Anthropic's.
std::string reshape_error(const http::response& error);

}  // namespace dynamo::anthropic
