#include "graph/cli/tools.hpp"

#include "graph/cli/completion.hpp"
#include "graph/cli/doctor.hpp"
#include "graph/cli/profile.hpp"
#include "graph/cli/render.hpp"
#include "graph/cli/schema.hpp"
#include "graph/cli/simulate.hpp"
#include "graph/cli/size.hpp"

namespace dynamo::cli {

std::span<const tool> tools() {
  static const std::vector<tool> all{simulate_tool(), size_tool(),   profile_tool(),   render_tool(),
                                     doctor_tool(),   schema_tool(), completion_tool()};
  return all;
}

}  // namespace dynamo::cli
