#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "dynamo/dynamo.hpp"

namespace dynamo {

/// What a program gave to `register_kind`.
struct registered_kind {
  std::vector<std::string> keys;
  std::function<stage(const settings&)> make;
};

/// Thread-safe, like `register_kind`.
std::optional<registered_kind> find_kind(const std::string& kind);

std::vector<std::string> registered_kinds();

}  // namespace dynamo
