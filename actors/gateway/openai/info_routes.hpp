/// The routes that say how the server is and what it serves.
#pragma once

#include "actors/gateway/openai/visit.hpp"

namespace dynamo::openai {

void show_life(visit& current);
void show_health(visit& current);
void show_metrics(visit& current);
void show_activity(visit& current);

/// The argument is a name, or empty for all.
void show_models(visit& current);

}  // namespace dynamo::openai
