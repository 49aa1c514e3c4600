#pragma once

#include <string>

#include "base/json.hpp"
#include "base/status.hpp"
#include "text/grammar/schema.hpp"

namespace dynamo {

/// The structural tag for the parameters of a Qwen3-Coder call. `root` is from `enforceable_schema`. XGrammar's own
/// style for this format allows white space around a value, which would become part of a string.
absl::StatusOr<json> parameter_tags(const json& root, const std::string& path, schema_usage& usage);

}  // namespace dynamo
