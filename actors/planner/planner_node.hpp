#pragma once

#include <chrono>
#include <memory>

#include "actors/lifecycle.hpp"
#include "actors/node.hpp"
#include "actors/planner/decision.hpp"
#include "actors/planner/fleet.hpp"

namespace dynamo {

class planner;

/// The planner actor: it takes the reports of gateways and workers, and keeps the time.
class planner_node final : public node<pb::ToRouter> {
public:
  /// `replicas` must outlast it. `on_decision` may be empty.
  planner_node(std::shared_ptr<node_context> context, const pb::GraphSpec& graph, const pb::NodeSpec& spec,
               fleet& replicas, decision_observer on_decision);
  ~planner_node() override;

  void on_topology() override;
  void receive(pb::ToRouter& message) override;

private:
  void observe();
  void decide();

  std::shared_ptr<node_context> context_;
  lifecycle life_;
  std::chrono::milliseconds interval_;
  std::unique_ptr<planner> core_;
  bool has_started_ = false;
};

}  // namespace dynamo
