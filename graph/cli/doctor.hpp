#pragma once

#include "graph/cli/tools.hpp"

namespace dynamo::cli {

tool doctor_tool();

}  // namespace dynamo::cli
