#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "base/status.hpp"

namespace dynamo {

/// The ways from this host to others.
struct network_devices {
  std::string interface;  ///< Empty if the graph stays on this host.
  bool ipv6 = false;
  std::vector<std::string> rdma_ports;  ///< As "mlx5_0:1".
  bool reads_gpus = false;              ///< The memory is a GPU's, and this build of UCX can register that.
};

/// The interface that has the address `host`, and the RDMA ports that are up. None for an empty or a loopback address.
absl::StatusOr<network_devices> find_network_devices(const std::string& host);

/// Whether this value of UCX_TLS, which may be null, lets one process read another's memory through the kernel.
bool allows_cross_memory(const char* transports);

/// Our settings for UCX, less each whose variable UCX_<name> is set.
std::map<std::string, std::string> ucx_defaults(const network_devices& devices,
                                                const std::function<const char*(const char*)>& variable);

}  // namespace dynamo
