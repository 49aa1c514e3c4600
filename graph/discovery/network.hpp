#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "base/status.hpp"
#include "transport/proto/cluster.pb.h"

namespace dynamo {

using host_labels = std::map<std::string, std::string>;

/// This host's part in a graph that spans several. The defaults run all of it here, on loopback.
struct cluster_options {
  std::vector<std::string> only;  ///< The nodes that run here. Empty is all of them.
  std::string discovery;     ///< etcd://HOST[:PORT][,HOST[:PORT]...][/PREFIX], etcds://..., or see `kube::read_pod`.
  std::string advertise;     ///< Empty is the local address that routes to that store.
  std::string certificates;  ///< A folder, as `make_certificates` fills it.
  bool insecure = false;     ///< Allows an address beyond loopback without certificates.
  host_labels labels;        ///< On Kubernetes, "@KEY" stands for that label of the Node.
  std::uint16_t probe_port = 0;

  bool is_on_kubernetes() const { return discovery.starts_with("kubernetes:") || discovery.starts_with("grove:"); }
  bool runs(const std::string& node) const;
};

/// Checks the options, but for the names in `only`, and says how this host's processes listen and dial. It leaves
/// `link_timeout_ms` 0. Bad options are kInvalidArgument.
absl::StatusOr<pb::Network> choose_network(const cluster_options& options);

}  // namespace dynamo
