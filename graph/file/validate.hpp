#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "base/status.hpp"
#include "graph/file/description.hpp"
#include "graph/file/keys.hpp"

namespace dynamo::graph_file {

struct resolved_edge {
  std::size_t from = 0;  ///< Positions in `nodes`.
  std::size_t to = 0;
  std::string place;
};

/// A graph that can run, with every default filled in.
struct resolved_graph {
  std::string place;
  std::vector<pb::Model> models;  ///< Of text. The first serves requests that name none.
  std::vector<resolved_node> nodes;
  std::vector<resolved_edge> edges;
  pb::Packing packing;

  /// Those of the first gateway node.
  const pb::GatewaySettings& gateway() const;
  pb::GraphSpec spec() const;
};

/// Reads template files but no model. The error is the first mistake, as "<place>: <cause>".
absl::StatusOr<resolved_graph> validate(const description& written);

}  // namespace dynamo::graph_file
