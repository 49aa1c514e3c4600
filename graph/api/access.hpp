#pragma once

#include "base/status.hpp"
#include "dynamo/dynamo.hpp"
#include "graph/file/description.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo {

/// The library's way into the public classes.
struct api_access {
  /// The validated graph. Throws an error of kind `bad_graph`.
  static pb::GraphSpec spec(const graph& description);

  static graph make_graph(graph_file::description written);

  static generation make_generation(std::shared_ptr<generation::state> shared) { return generation{std::move(shared)}; }
};

}  // namespace dynamo
