/// The live page and openapi.json, which are compiled in.
#pragma once

#include <optional>
#include <string_view>

#include "actors/gateway/http/message.hpp"

namespace dynamo::openai {

/// Nothing if no file has this path.
std::optional<http::response> static_file(std::string_view path);

}  // namespace dynamo::openai
