#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "base/status.hpp"

namespace dynamo {

/// Sets the number of a node's replicas, without waiting for them. Its errors are kNotFound for the node,
/// kInvalidArgument for the number, and kFailedPrecondition for a node that cannot be scaled from here or now.
using scaler = std::function<absl::Status(const std::string& node, std::uint32_t replicas)>;

/// How many replicas each node is to have, over all hosts. One that is absent is to have none.
using replica_counts = std::map<std::string, std::uint32_t>;
using count_reader = std::function<replica_counts()>;

}  // namespace dynamo
