// The supervisor as its planner sees it.
#include <spdlog/spdlog.h>

#include <algorithm>
#include <optional>
#include <ranges>
#include <utility>

#include "actors/planner/planner_node.hpp"
#include "graph/file/keys.hpp"
#include "graph/supervisor/supervisor.hpp"

namespace dynamo {

/// Each planner has one of its own, so that one which a reload has replaced can change nothing more.
class supervisor::planner_fleet final : public fleet {
public:
  planner_fleet(supervisor& owner, replica_id planner) : owner_{owner}, planner_{planner} {}

  replica_counts counts() override { return owner_.counts(); }

  absl::Status scale(const std::string& node, std::uint32_t replicas) override {
    const std::lock_guard lock{owner_.mutex_};
    DYNAMO_RETURN_IF_ERROR(check_lead());
    if (const auto outcome = owner_.workloads_ ? owner_.workloads_->scale(node, replicas) : std::nullopt)
      return *outcome;
    const auto self = owner_.self_.id();
    cluster_view::shares own;
    if (const auto local = owner_.wanted_.counts(); local.contains(node))
      own[self] = local.at(node);
    const auto shares = owner_.cluster_.divide(node, std::min(replicas, graph_file::max_replicas), std::move(own));
    if (shares.empty())
      return make_error(absl::StatusCode::kFailedPrecondition, "no host is known to run the node '{}'", node);
    if (shares.contains(self))
      owner_.wanted_.scale(node, shares.at(self));
    owner_.give_order(node, std::ranges::max(shares | std::views::values), shares);
    return absl::OkStatus();
  }

  absl::Status reassign(const std::string& from, const std::string& to) override {
    const std::lock_guard lock{owner_.mutex_};
    DYNAMO_RETURN_IF_ERROR(check_lead());
    if (owner_.pod_)
      return absl::FailedPreconditionError("a pod cannot change its node");
    DYNAMO_RETURN_IF_ERROR(owner_.wanted_.reassign(from, to));
    owner_.mark_changed();
    return absl::OkStatus();
  }

  bool is_led_from_here() override {
    const std::lock_guard lock{owner_.mutex_};
    const bool leads = check_lead().ok();
    if (std::exchange(led_, leads) != leads && owner_.in_cluster_)
      spdlog::info("planner {} {} the cluster", planner_, leads ? "leads" : "no longer leads");
    return leads;
  }

private:
  /// Of the listed hosts that have a ready planner, the oldest leads. One that may have lost its lease steps back.
  absl::Status check_lead() const {
    if (owner_.wanted_.planner() == planner_ &&
        (!owner_.in_cluster_ || (owner_.discovery_->is_listed() && !owner_.cluster_.has_senior_planner(owner_.self_))))
      return absl::OkStatus();
    return absl::FailedPreconditionError("this planner does not lead");
  }

  supervisor& owner_;
  replica_id planner_;
  bool led_ = false;
};

any_node supervisor::make_planner(const pb::Launch& launch, std::shared_ptr<node_context> context) {
  struct parts {
    parts(supervisor& owner, replica_id id) : replicas{owner, id} {}

    planner_fleet replicas;
    std::optional<planner_node> logic;
  };
  const auto both = std::make_shared<parts>(*this, launch.id());
  const auto tell_gateways = [context](const planner_decision& decision) {
    const auto sentence = fmt::format("The planner {}: {}", decision.news(), decision.reason);
    for (const auto* gateway : context->members().with_role(pb::GATEWAY))
      tell<pb::ToGateway>(*context, gateway->id(), [&](auto& message) { message.set_decision(sentence); });
  };
  both->logic.emplace(std::move(context), launch.graph(), launch.node(), both->replicas, tell_gateways);
  return std::shared_ptr<node<pb::ToRouter>>{both, &*both->logic};
}

}  // namespace dynamo
