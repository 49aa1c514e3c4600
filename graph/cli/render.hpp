#pragma once

#include "graph/cli/tools.hpp"

namespace dynamo::cli {

tool render_tool();

}  // namespace dynamo::cli
