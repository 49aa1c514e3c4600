#pragma once

#include <string>
#include <vector>

#include "base/status.hpp"
#include "transport/proto/cluster.pb.h"

namespace dynamo {

/// This host's part in a graph that spans several. The defaults run all of it here, on loopback.
struct cluster_options {
  std::vector<std::string> only;  ///< The nodes that run here. Empty is all of them.
  std::string discovery;          ///< etcd://HOST[:PORT][,HOST[:PORT]...][/PREFIX], or etcds:// for TLS.
  std::string advertise;          ///< Empty is the local address that routes to etcd.
  std::string certificates;       ///< A folder, as `make_certificates` fills it.
  bool insecure = false;          ///< Allows an address beyond loopback without certificates.

  bool runs(const std::string& node) const;
};

/// Checks the options, but for the names in `only`, and says how this host's processes listen and dial. It leaves
/// `link_timeout_ms` 0. Bad options are kInvalidArgument.
absl::StatusOr<pb::Network> choose_network(const cluster_options& options);

}  // namespace dynamo
