#pragma once

#include "graph/cli/tools.hpp"

namespace dynamo::cli {

tool size_tool();

}  // namespace dynamo::cli
