/// The routes that the gateway answers with a model's tokenizer alone.
#pragma once

#include "actors/gateway/openai/visit.hpp"

namespace dynamo::openai {

void tokenize(visit& current);
void detokenize(visit& current);

/// Anthropic's.
void count_message_tokens(visit& current);

}  // namespace dynamo::openai
