/// The routes that generate text.
#pragma once

#include "actors/gateway/openai/visit.hpp"

namespace dynamo::openai {

void create_chat(visit& current);
void create_completion(visit& current);
void create_response(visit& current);
void create_message(visit& current);

}  // namespace dynamo::openai
