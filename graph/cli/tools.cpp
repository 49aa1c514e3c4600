#include "graph/cli/tools.hpp"

namespace dynamo::cli {

std::span<const tool> tools() {
  static const std::vector<tool> all{};
  return all;
}

}  // namespace dynamo::cli
