#pragma once

#include <string_view>

#include "text/jinja/syntax.hpp"

namespace dynamo::jinja {

/// Throws an `error` that gives the line. No budget may be active, since the program's constants would outlive it.
program parse(std::string_view source);

}  // namespace dynamo::jinja
