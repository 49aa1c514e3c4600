/// OpenAI's Responses API, with nothing stored.
#pragma once

#include "actors/gateway/openai/event_writer.hpp"

namespace dynamo::openai {

void read_response_request(const field_reader& body, const std::shared_ptr<const json>& document, call& parsed);
std::shared_ptr<event_writer> make_response_writer(reply_setting setting);

}  // namespace dynamo::openai
