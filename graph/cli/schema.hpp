#pragma once

#include "graph/cli/tools.hpp"

namespace dynamo::cli {

tool schema_tool();

}  // namespace dynamo::cli
