#pragma once

#include <string_view>

#include "text/jinja/objects.hpp"
#include "text/jinja/value.hpp"

namespace dynamo::jinja {

/// Python's `pattern % operand`.
value format_percent(std::string_view pattern, const value& operand);

/// Python's `pattern.format(...)`, without nested fields.
value format_braces(std::string_view pattern, const arguments& given);

}  // namespace dynamo::jinja
