#pragma once

#include <string>

#include "actors/gateway/frontend/frontend_set.hpp"

namespace dynamo::openai {

/// The body of `GET /v1/activity`.
std::string describe_activity(const frontend_set& gateway);

}  // namespace dynamo::openai
