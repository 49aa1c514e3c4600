#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.hpp"

namespace dynamo::graph_file {

enum class yaml_type : std::uint8_t { null, scalar, list, map };

/// A YAML value with its aliases and merge keys expanded.
struct yaml_value {
  yaml_type type = yaml_type::null;
  int line = 1;      ///< From 1. In a map, the line of the key.
  std::string key;   ///< Set in a map, whose keys are distinct.
  std::string text;  ///< Set in a scalar.
  std::vector<yaml_value> children;
};

/// Parses one document in bounded time and memory. Errors start with "<name>:<line>: ".
absl::StatusOr<yaml_value> parse_yaml(std::string_view text, std::string_view name);

}  // namespace dynamo::graph_file
