#pragma once

#include "actors/gateway/metrics/exposition.hpp"
#include "actors/gateway/metrics/gateway_meters.hpp"

namespace dynamo::metrics {

/// Adds the series of the nodes and replicas that exist now.
void expose_graph(exposition& out, const pb::GraphSpec& spec, const pb::Topology& topology, gateway_meters& seen);

}  // namespace dynamo::metrics
