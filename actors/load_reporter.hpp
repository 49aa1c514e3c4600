#pragma once

#include <map>
#include <set>
#include <string>

#include "actors/node.hpp"

namespace dynamo {

/// Keeps every gateway informed of one replica's load.
class load_reporter {
public:
  explicit load_reporter(node_context& context) : context_{context} {}

  void on_topology();

  /// Sends `reports`, and `load` to the gateways that have not seen it.
  void send(const pb::Load& load, std::map<replica_id, pb::Report> reports = {});

private:
  node_context& context_;
  std::string encoded_;  // Kept for its memory.
  std::string reported_;
  std::set<replica_id> informed_;
};

}  // namespace dynamo
