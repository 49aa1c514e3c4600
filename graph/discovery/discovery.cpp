#include "graph/discovery/discovery.hpp"

#include <utility>

#include "graph/discovery/etcd_discovery.hpp"
#include "graph/kube/lease_discovery.hpp"

namespace dynamo {

absl::StatusOr<std::unique_ptr<discovery>> join_cluster(const cluster_options& options, discovery::listener on_change) {
  DYNAMO_ASSIGN_OR_RETURN(const auto network, choose_network(options));
  if (options.is_on_kubernetes()) {
    DYNAMO_ASSIGN_OR_RETURN(auto pod, kube::read_pod(options.discovery));
    return std::make_unique<kube::lease_discovery>(std::move(pod), options, std::move(on_change));
  }
  DYNAMO_ASSIGN_OR_RETURN(auto url, parse_etcd_url(options.discovery));
  return std::make_unique<etcd_discovery>(std::move(url), network.certificates(), std::move(on_change));
}

}  // namespace dynamo
