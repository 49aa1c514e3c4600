#pragma once

#include "graph/cli/tools.hpp"

namespace dynamo::cli {

tool completion_tool();

}  // namespace dynamo::cli
