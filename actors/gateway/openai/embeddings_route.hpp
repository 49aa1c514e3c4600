#pragma once

#include "actors/gateway/openai/visit.hpp"

namespace dynamo::openai {

void create_embeddings(visit& current);

}  // namespace dynamo::openai
