#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "graph/file/values.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo::graph_file {

using role_set = unsigned;
inline constexpr role_set every_role = ~0U;

/// Another key of the node, earlier in the table, and the values that it may have.
struct condition {
  std::string_view key;
  names texts;
};

struct key_row {
  std::string_view name;
  role_set roles;
  std::string_view fallback;
  value_reader read;
  void (*store)(pb::NodeSpec&, const value&);
  std::optional<condition> only_with = std::nullopt;

  bool suits(pb::Role role) const { return (roles >> role & 1U) != 0; }
};

/// Every key but `kind` and `model`.
const std::vector<key_row>& key_table();

}  // namespace dynamo::graph_file
