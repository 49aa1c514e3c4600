#pragma once

#include "actors/gateway/openai/visit.hpp"

namespace dynamo::openai {

/// Answers a request for a chat or a completion.
void generate(visit& current, endpoint route);

}  // namespace dynamo::openai
