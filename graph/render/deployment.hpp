/// A graph as objects of Kubernetes.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/json.hpp"
#include "graph/discovery/network.hpp"
#include "graph/file/validate.hpp"
#include "graph/kube/names.hpp"

namespace dynamo::render {

struct volume_claim {
  std::string name;
  std::string path;
};

/// All that the objects are made from.
struct deployment {
  graph_file::resolved_graph graph;
  std::string graph_text;  ///< The file that the pods read.
  kube::installation where;
  std::string name_space;
  std::string image;  ///< Ours, for pods without a GPU.
  std::string gpu_image;
  std::string certificate_secret;                   ///< One that exists already, or empty.
  std::map<std::string, std::string> certificates;  ///< Or else their files, by name.
  host_labels label_keys;                           ///< The labels of Nodes that differ from `kube::node_label_keys`.
  std::vector<volume_claim> volumes;
  std::string topology_name;  ///< Of Grove's description of the cluster.
  bool has_compute_domain = false;

  std::string name_of(std::string_view part) const { return fmt::format("{}-{}", where.name, part); }

  /// The label of Nodes that tells such domains apart. A NUMA node is found by its host.
  std::string label_key(pb::Packing::Domain domain) const;

  /// Those of a node's pods.
  json selector(const pb::NodeSpec& node) const;

  /// With its apiVersion, kind and metadata.
  json object(std::string_view api_version, std::string_view kind, const std::string& name) const;
};

/// The same graph in a file that needs no other beside it. Fails for a path that only this machine would know.
absl::StatusOr<std::string> portable_graph(const graph_file::description& written,
                                           const graph_file::resolved_graph& graph);

/// In the order in which to apply them. Fails for names that Kubernetes or Grove would not take.
absl::StatusOr<std::vector<json>> manifests(const deployment& plan);

// Its parts.
std::string account_of(const deployment& plan, const pb::NodeSpec& node);
std::vector<json> access_objects(const deployment& plan);
json pod_annotations(const deployment& plan);
json pod_spec(const deployment& plan, const graph_file::resolved_node& node);
std::vector<json> plain_workloads(const deployment& plan);
absl::StatusOr<json> clique_set(const deployment& plan);

}  // namespace dynamo::render
