/// What the manifests and the pods that they start must agree on.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "base/status.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo::kube {

inline constexpr auto graph_label = "dynamo/graph";
inline constexpr auto node_label = "dynamo/node";

/// For each of a host's labels, the Node's label that holds it unless `--label` names another.
inline constexpr auto node_label_keys = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"region", "topology.kubernetes.io/region"},
    {"zone", "topology.kubernetes.io/zone"},
    {"datacenter", "topology.kubernetes.io/datacenter"},
    {"block", "topology.kubernetes.io/block"},
    {"rack", "topology.kubernetes.io/rack"},
    {"host", "kubernetes.io/hostname"},
    {"nvlink", "nvidia.com/gpu.clique"},
});

/// One graph in a namespace.
struct installation {
  std::string name;
  bool uses_grove = false;

  /// The value of --discovery.
  std::string url() const { return (uses_grove ? "grove://" : "kubernetes://") + name; }
};

/// Whether it can be a Service's name, and so any other object's.
bool is_dns_label(std::string_view text);

/// In lower case, with dashes for underscores.
std::string object_name(std::string_view node);

/// The name of a multi-host node's clique within its scaling group, which has the node's name.
std::string clique_name(const pb::NodeSpec& node);

/// The object whose count is a node's number of replicas.
struct workload {
  std::string group;
  std::string version;
  std::string resource;
  std::string name;
  std::uint32_t count_per_replica = 1;

  friend bool operator==(const workload&, const workload&) = default;
};

/// Nothing for a node that is one pod, whatever its replicas: a gateway, a planner, or one with `urls`.
std::optional<workload> workload_of(const installation& where, const pb::NodeSpec& node);

}  // namespace dynamo::kube
