#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "transport/proto/graph.pb.h"

namespace dynamo {

/// One node as operators are shown it.
struct node_view {
  std::string name;
  std::string kind;
  pb::Role role = pb::GATEWAY;
  std::optional<std::string> model;   ///< A worker's, by its name in the API, if the graph has it.
  std::vector<pb::Replica> members;   ///< Those that the gateway has a link to.
  std::vector<pb::Replica> expected;  ///< The others. The id is 0 for one that waits to be restarted.
  pb::NodeHealth health;              ///< Over all hosts.
};

/// The nodes of `spec`, then any others that have replicas, as during a reload.
std::vector<node_view> view_graph(const pb::GraphSpec& spec, const pb::Topology& topology);

std::optional<std::string> model_name(const pb::GraphSpec& spec, const std::string& key);

std::string_view state_name(pb::Replica::State state);

/// "host", "disk" and so on.
std::string_view tier_name(pb::Tier tier);

}  // namespace dynamo
