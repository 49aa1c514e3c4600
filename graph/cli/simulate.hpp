#pragma once

#include "graph/cli/tools.hpp"

namespace dynamo::cli {

tool simulate_tool();

}  // namespace dynamo::cli
