#include "graph/sim/virtual_cluster.hpp"

#include <utility>

#include "actors/planner/planner_node.hpp"
#include "actors/stage/stage_node.hpp"
#include "base/scramble.hpp"
#include "graph/supervisor/node_factory.hpp"
#include "graph/supervisor/worker_assembly.hpp"
#include "transport/error.hpp"

namespace dynamo::sim {
namespace {

constexpr unsigned id_bits = 53;

/// A program's own code cannot see a prompt that has no text, so a stage lets everything through.
any_node make_open_stage(const std::shared_ptr<node_context>& context) {
  return std::make_shared<stage_node>(
      context, [](auto&&...) { return absl::OkStatus(); }, std::map<std::string, std::filesystem::path>{},
      std::chrono::milliseconds{}, std::bind_front(&node_context::post, context));
}

}  // namespace

virtual_cluster::virtual_cluster(const pb::GraphSpec& graph, const timing_table& timings, virtual_clock& clock,
                                 std::uint64_t seed, decision_observer on_decision)
    : graph_{graph},
      timings_{timings},
      clock_{clock},
      on_decision_{std::move(on_decision)},
      id_state_{scramble(seed)},
      wanted_{host_cores{.cores = {{0}}}, [this] { return scramble(++id_state_) >> (64 - id_bits) | 1U; }},
      network_{clock, std::bind_front(&virtual_cluster::on_event, this)} {}

absl::Status virtual_cluster::start() {
  DYNAMO_ASSIGN_OR_RETURN(const auto nodes, local_nodes(graph_, {}));
  DYNAMO_RETURN_IF_ERROR(wanted_.begin_trial(plan_host(graph_, nodes)));
  reconcile_by(clock_.now());
  while (!wanted_.trial_outcome() && reconcile_due_ == clock_.now())
    advance();
  DYNAMO_RETURN_IF_ERROR(wanted_.trial_outcome().value_or(absl::InternalError("the graph does not become ready")));
  wanted_.commit();
  reconcile();
  network_.deliver();
  is_open_ = true;
  return absl::OkStatus();
}

bool virtual_cluster::advance() {
  network_.deliver();
  const bool has_run = clock_.advance();
  network_.deliver();
  return has_run;
}

double virtual_cluster::gpu_seconds() const {
  double sum = ended_gpu_seconds_;
  for (const auto& [id, each] : lives_)
    sum += each.gpus * to_seconds(clock_.now() - each.launched);
  return sum;
}

std::optional<std::string> virtual_cluster::break_worker(std::uint64_t draw, bool hangs) {
  std::vector<const pb::Replica*> running;
  for (const auto& replica : members_.proto().replicas())
    if (runs_model(replica.role()) && !lives_.at(replica.id()).is_broken)
      running.push_back(&replica);
  if (running.empty())
    return std::nullopt;
  const auto& victim = *running[draw % running.size()];
  auto& its = lives_.at(victim.id());
  its.is_broken = true;
  network_.end(victim.id());
  pb::ToSupervisor event;
  *event.mutable_failed() = to_proto(absl::UnavailableError(hangs ? "it was made to hang" : "it was killed"));
  clock_.after(hangs ? its.heartbeat_timeout : std::chrono::milliseconds{},
               [this, id = victim.id(), event] { on_event(id, event); });
  return victim.node();
}

absl::Status virtual_cluster::scale(const std::string& node, std::uint32_t replicas) {
  if (!wanted_.scale(node, replicas))
    return make_error(absl::StatusCode::kNotFound, "the graph has no node '{}'", node);
  reconcile_by(clock_.now());
  return absl::OkStatus();
}

absl::Status virtual_cluster::reassign(const std::string& from, const std::string& to) {
  DYNAMO_RETURN_IF_ERROR(wanted_.reassign(from, to));
  reconcile_by(clock_.now());
  return absl::OkStatus();
}

void virtual_cluster::on_event(replica_id from, const pb::ToSupervisor& event) {
  if (event.has_ready())
    wanted_.on_ready(from, clock_.now());
  else if (event.has_drained())
    wanted_.on_drained(from);
  else
    wanted_.on_failed(from, from_proto(event.failed()), clock_.now());
  reconcile_by(clock_.now());
}

void virtual_cluster::reconcile_by(time_point due) {
  due = std::max(due, clock_.now());
  if (due >= reconcile_due_)
    return;
  reconcile_due_ = due;
  clock_.after(due - clock_.now(), [this, due] {
    if (reconcile_due_ == due)
      reconcile();
  });
}

void virtual_cluster::reconcile() {
  reconcile_due_ = time_point::max();
  const auto actions = wanted_.step(clock_.now());
  for (const auto id : actions.end)
    end(id);
  for (const auto& order : actions.launch)
    launch(order);
  publish();
  reconcile_by(wanted_.next_step());
}

void virtual_cluster::launch(const pb::Launch& order) {
  const auto& spec = order.node();
  const auto* timing = runs_model(spec.role()) ? &timings_.at(spec.name()) : nullptr;
  lives_[order.id()] = {.gpus = timing != nullptr ? timing->gpus : 0,
                        .launched = clock_.now(),
                        .heartbeat_timeout = std::chrono::milliseconds{spec.heartbeat_timeout_ms()}};
  if (is_open_ && timing != nullptr)
    clock_.after(from_seconds(timing->start_seconds), [this, order] { finish_loading(order); });
  else
    finish_loading(order);
}

void virtual_cluster::finish_loading(const pb::Launch& order) {
  if (!lives_.contains(order.id()))
    return;
  pb::Replica record;
  if (auto logic = make(order, record); logic.ok()) {
    network_.start(order.id(), *std::move(logic));
    record.set_id(order.id());
    record.set_node(order.node().name());
    record.set_role(order.node().role());
    wanted_.on_started(record);
  } else {
    wanted_.on_failed(order.id(), logic.status(), clock_.now());
  }
  reconcile_by(clock_.now());
}

absl::StatusOr<any_node> virtual_cluster::make(const pb::Launch& order, pb::Replica& record) {
  const auto& spec = order.node();
  auto context = network_.open(order.id());
  if (is_worker(spec.role())) {
    auto& bucket = buckets_[spec.worker().tiers().object_url()];
    if (!bucket)
      bucket = std::make_shared<sim_bucket>();
    return assemble_sim_worker(order, std::move(context), timings_.at(spec.name()), record, bucket);
  }
  if (spec.role() == pb::ENCODE)
    return assemble_sim_encoder(order, std::move(context), timings_.at(spec.name()), record);
  if (spec.role() == pb::GATEWAY) {
    // A launch leaves a gateway's settings out.
    const auto& keys = std::ranges::find(graph_.nodes(), spec.name(), &pb::NodeSpec::name)->gateway();
    return gateways_.emplace_back(std::make_shared<gateway_node>(std::move(context), keys));
  }
  if (spec.role() == pb::STAGE)
    return make_open_stage(context);
  if (spec.role() == pb::PLANNER)
    return std::make_shared<planner_node>(std::move(context), graph_, spec, *this, on_decision_);
  return make_node(order, std::move(context), record, {});
}

void virtual_cluster::end(replica_id id) {
  network_.end(id);
  if (const auto entry = lives_.extract(id))
    ended_gpu_seconds_ += entry.mapped().gpus * to_seconds(clock_.now() - entry.mapped().launched);
}

void virtual_cluster::publish() {
  auto [members, directory] = wanted_.view();
  pb::Topology next;
  next.mutable_replicas()->Assign(members.begin(), members.end());
  next.mutable_edges()->Swap(directory.mutable_edges());
  next.mutable_expected()->Swap(directory.mutable_expected());
  next.mutable_health()->Swap(directory.mutable_health());
  auto bytes = next.SerializeAsString();
  if (bytes == published_)
    return;
  published_ = std::move(bytes);
  next.set_version(members_.proto().version() + 1);
  members_ = topology{std::move(next)};
  network_.publish(members_);
}

}  // namespace dynamo::sim
