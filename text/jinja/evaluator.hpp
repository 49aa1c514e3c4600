#pragma once

#include <chrono>
#include <string>

#include "text/jinja/syntax.hpp"

namespace dynamo::jinja {

/// Needs a budget on this thread. Throws an `error` that gives the line, or the template's own `raised_error`.
std::string render(const program& parsed, const dict& variables, std::chrono::system_clock::time_point now);

}  // namespace dynamo::jinja
