#pragma once

#include "actors/gateway/openai/event_writer.hpp"

namespace dynamo::openai {

/// For chats and completions.
std::shared_ptr<event_writer> make_choice_writer(reply_setting setting);

}  // namespace dynamo::openai
