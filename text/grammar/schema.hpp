#pragma once

#include <cstddef>
#include <string>

#include "base/json.hpp"
#include "base/status.hpp"

namespace dynamo {

/// What the schemas of one request have used of its limits.
struct schema_usage {
  std::size_t bytes = 0;
  std::size_t subschemas = 0;
  std::size_t values = 0;
  std::size_t pattern_cost = 0;
};

/// A schema that XGrammar enforces exactly, and whose every instance is one of `schema`. Each of its subschemas has
/// exactly one of `$ref`, `anyOf`, `enum` and a single `type`, or is empty. References lead into the root's `$defs`,
/// and not in a circle unless through an array or an object. Errors give the place, starting with `path`.
absl::StatusOr<json> enforceable_schema(const json& schema, const std::string& path, schema_usage& usage);

/// Follows the references from a subschema of such a `root`.
const json& without_references(const json& schema, const json& root);

}  // namespace dynamo
