#pragma once

#include <optional>

#include "actors/gateway/http/message.hpp"

namespace dynamo::http {

bool is_form(const request& message);

/// The names and contents of a multipart/form-data body's parts. Nothing if it is not well formed.
std::optional<header_list> parse_form(const request& message);

}  // namespace dynamo::http
