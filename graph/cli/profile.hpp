#pragma once

#include "graph/cli/tools.hpp"

namespace dynamo::cli {

tool profile_tool();

}  // namespace dynamo::cli
