/// The kinds of node, and the keys that each takes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.hpp"
#include "graph/file/values.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo::graph_file {

/// Of one node.
constexpr std::uint32_t max_replicas = 1024;

/// A key of a valid node.
struct resolved_key {
  std::string name;
  value content;
  std::optional<std::string> place;  ///< Nothing for a default.
};

struct resolved_node {
  pb::NodeSpec spec;
  std::string place;
  std::vector<resolved_key> keys;  ///< All that apply to the node, but for `kind` and `model`.
  std::optional<setting> model;

  /// For a key that applies to the node.
  const resolved_key& key(std::string_view name) const;

  /// Null if the key does not apply.
  const resolved_key* find(std::string_view name) const;
  bool is_set(std::string_view name) const { return find(name) != nullptr && key(name).place; }

  /// Changes what a key that was left out is shown to be.
  void overrule_default(std::string_view name, value content);

  /// Where the key was set, or else the node.
  const std::string& place_of(std::string_view name) const;

  bool is_gateway() const { return spec.role() == pb::GATEWAY; }
  bool is_encoder() const { return spec.role() == pb::ENCODE; }
  bool is_worker() const { return runs_model() && !is_encoder(); }
  bool is_diffusion() const { return spec.role() == pb::DIFFUSION; }
  bool takes_jobs() const { return is_diffusion() || spec.role() == pb::EMBEDDER; }
  bool runs_model() const { return spec.has_worker() && !takes_jobs(); }
};

/// Checks one node by itself and fills in its defaults.
absl::StatusOr<resolved_node> resolve_node(const node_description& node);

/// For a built-in or registered kind.
absl::StatusOr<pb::Role> role_of_kind(const std::string& kind);

/// Whether the kind is built in.
bool is_reserved_kind(std::string_view kind);

/// Whether a built-in kind takes this key.
bool is_node_key(std::string_view key);

/// Whether every kind takes this key.
bool is_common_key(std::string_view key);

/// Fails for a key that belongs to a feature which this version lacks.
absl::Status refuse_reserved_key(std::string_view key);

/// Names of nodes, kinds and keys go into URLs, edges and `--set` unescaped, so they keep to a few characters.
absl::Status check_name(std::string_view name);

}  // namespace dynamo::graph_file
