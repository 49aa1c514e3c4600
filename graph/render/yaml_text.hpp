#pragma once

#include <string>

#include "base/json.hpp"

namespace dynamo::render {

/// Block-style YAML in ASCII, which readers of YAML 1.1 and 1.2 both take for `document`. Members that are null are
/// left out.
std::string yaml_text(const json& document);

}  // namespace dynamo::render
