#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.hpp"
#include "engine/model/shard.hpp"
#include "transport/proto/control.pb.h"

namespace dynamo {

struct node_plan {
  pb::Launch recipe;  ///< What the node's replicas have in common. A reload rolls the node if this changes.
  std::uint32_t replicas = 0;
};

/// The part of a graph that one host runs.
struct host_plan {
  std::vector<node_plan> nodes;
  std::vector<pb::Edge> edges;                ///< Of the whole graph.
  std::map<std::string, std::string> models;  ///< The key of each worker node's, also of the whole graph.
  std::set<std::string> names;                ///< Of all the graph's nodes.
  bool is_planned = false;                    ///< The graph has a planner that does more than advise.
  int gpus = 0;
  bool shares_numa_node = false;  ///< The graph as a whole is to be packed into one.
  std::vector<pb::NodeSpec> all_nodes;
};

/// The nodes that `only` names, or all if it is empty. A name that the graph lacks is an error.
absl::StatusOr<std::vector<const pb::NodeSpec*>> local_nodes(const pb::GraphSpec& graph,
                                                             std::span<const std::string> only);

/// `local` points into `graph`, whose models have their folders.
host_plan plan_host(const pb::GraphSpec& graph, std::span<const pb::NodeSpec* const> local);

/// `a` is the earlier one.
bool same_recipe(const pb::Launch& a, const pb::Launch& b);

/// What keeps a worker that was launched by one recipe from serving as if by the other. Nothing if they are alike.
std::optional<std::string_view> difference_between(const pb::Launch& a, const pb::Launch& b);

/// Whether the node's replicas run a model on this host's cores.
bool computes(const pb::NodeSpec& node);

/// Whether each of them launches an external engine.
bool launches_engine(const pb::NodeSpec& node);

/// Whether they need some of this host's cores and GPUs, in either way.
bool takes_cores(const pb::NodeSpec& node);

/// How many a replica has, over all of its hosts.
std::uint32_t gpus_of(const pb::NodeSpec& node);
int local_gpus(const pb::NodeSpec& node);

/// The most that a node can have.
std::uint32_t replica_limit(const pb::NodeSpec& node);

/// Of the first rank of a node that computes.
model_shard shard_of(const pb::NodeSpec& node);

int hosts_of(const pb::NodeSpec& node);

/// How many processes of each replica one host runs.
int local_ranks(const pb::NodeSpec& node);

/// Names what the hosts of one replica must agree on.
std::string group_recipe(const pb::NodeSpec& node);

/// Whether they also take their weights from peers, and give them.
bool streams_weights(const pb::NodeSpec& node);

}  // namespace dynamo
