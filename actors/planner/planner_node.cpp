#include "actors/planner/planner_node.hpp"

#include <algorithm>
#include <utility>

#include "actors/planner/planner.hpp"

namespace dynamo {
namespace {

constexpr std::chrono::seconds sample_period{1};
constexpr std::chrono::milliseconds shortest_interval{10};

}  // namespace

planner_node::planner_node(std::shared_ptr<node_context> context, const pb::GraphSpec& graph, const pb::NodeSpec& spec,
                           fleet& replicas, decision_observer on_decision)
    : context_{std::move(context)},
      life_{*context_},
      interval_{std::max(std::chrono::milliseconds{spec.planner().interval_ms()}, shortest_interval)},
      core_{std::make_unique<planner>(pools_of(graph), spec.planner(), replicas, std::move(on_decision))} {}

planner_node::~planner_node() = default;

void planner_node::on_topology() {
  core_->on_topology(context_->members(), context_->now());
  life_.on_topology();
  const auto* self = context_->members().find(context_->id());
  core_->set_acting(self != nullptr && self->state() == pb::Replica::READY);
  if (!std::exchange(has_started_, true)) {
    observe();
    decide();
  }
}

void planner_node::receive(pb::ToRouter& message) {
  const auto from = message.header().from();
  if (message.has_status())
    core_->on_status(from, message.status());
  else if (message.has_cleared())
    life_.on_cleared(from);
  else if (pb::Traffic report; message.has_traffic() && report.ParseFromString(message.traffic()))
    core_->on_traffic(from, std::move(report), context_->now());
}

void planner_node::observe() {
  core_->observe(context_->now());
  context_->post_after(sample_period, [this] { observe(); });
}

void planner_node::decide() {
  core_->decide(context_->now());
  context_->post_after(interval_, [this] { decide(); });
}

}  // namespace dynamo
