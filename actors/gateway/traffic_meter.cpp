#include "actors/gateway/traffic_meter.hpp"

#include <algorithm>
#include <utility>

#include "engine/timing/slo.hpp"
#include "engine/timing/work.hpp"
#include "transport/proto/planner.pb.h"

namespace dynamo {
namespace {

constexpr std::chrono::seconds report_period{1};
constexpr int slow_starts_sampled = 64;

pb::ModelTraffic& model_in(pb::Traffic& traffic, const std::string& key) {
  auto& models = *traffic.mutable_models();
  if (const auto found = std::ranges::find(models, key, &pb::ModelTraffic::model); found != models.end())
    return *found;
  auto& added = *models.Add();
  added.set_model(key);
  return added;
}

pb::PoolTraffic& pool_in(pb::ModelTraffic& model, const std::string& node) {
  auto& pools = *model.mutable_pools();
  if (const auto found = std::ranges::find(pools, node, &pb::PoolTraffic::node); found != pools.end())
    return *found;
  auto& added = *pools.Add();
  added.set_node(node);
  return added;
}

void add_output(pb::TrafficCounts& counts, const pb::Sequence& sequence) {
  const double tokens = sequence.output_size();
  counts.set_output_tokens(counts.output_tokens() + tokens);
  counts.set_output_context(counts.output_context() + tokens * (sequence.prompt_size() + tokens / 2));
}

}  // namespace

traffic_meter::traffic_meter(node_context& context, std::function<void(const visitor&)> for_each)
    : context_{context}, for_each_{std::move(for_each)}, totals_{std::make_unique<pb::Traffic>()} {}

traffic_meter::~traffic_meter() = default;

void traffic_meter::set_slo(const pb::Slo& slo) {
  *totals_->mutable_slo() = slo_or_default(slo);
}

void traffic_meter::on_topology() {
  if (!context_.members().with_role(pb::PLANNER).empty() && !std::exchange(is_on_, true))
    tick();
}

traffic_meter::timing traffic_meter::on_arrival(const pb::Sequence& sequence) {
  if (!is_on_ || sequence.hints().idle())
    return {};
  auto& counts = *model_in(*totals_, sequence.model()).mutable_counts();
  counts.set_requests(counts.requests() + 1);
  counts.set_prompt_tokens(counts.prompt_tokens() + sequence.prompt_size());
  return {.arrived = context_.now(), .is_counted = true};
}

void traffic_meter::on_start(const pb::Sequence& sequence, timing& times, const pb::Prefill& prefill) {
  if (!times.is_counted || times.first_token != time_point{})
    return;
  times.first_token = context_.now();
  auto& model = model_in(*totals_, sequence.model());
  if (const auto* worker = context_.members().find(prefill.decode_worker())) {
    auto& counts = *pool_in(model, worker->node()).mutable_counts();
    counts.set_streams(counts.streams() + 1);
  }
  const auto* worker = context_.members().find(prefill.prefill_worker());
  if (worker == nullptr)
    return;
  auto& pool = pool_in(model, worker->node());
  auto& counts = *pool.mutable_counts();
  step_work computed;
  computed.add_prompt(std::min(prefill.cached_tokens(), prefill.prompt_tokens()), prefill.prompt_tokens());
  const double seconds = to_seconds(times.first_token - times.arrived);
  counts.set_prompts(counts.prompts() + 1);
  counts.set_answered_tokens(counts.answered_tokens() + sequence.prompt_size());
  counts.set_computed_tokens(counts.computed_tokens() + computed.prompt_tokens);
  counts.set_computed_context(counts.computed_context() + computed.prompt_context);
  counts.set_ttft_seconds(counts.ttft_seconds() + seconds);
  if (seconds * 1000 <= static_cast<double>(totals_->slo().ttft_ms()))
    return;
  counts.set_slow_starts(counts.slow_starts() + 1);
  if (pool.slow_starts_size() < slow_starts_sampled) {
    auto& sample = *pool.add_slow_starts();
    sample.set_prompt_tokens(prefill.prompt_tokens());
    sample.set_seconds(static_cast<float>(seconds));
  }
}

void traffic_meter::on_end(const pb::Sequence& sequence, const timing& times, replica_id worker) {
  const int tokens = sequence.output_size();
  if (!times.is_counted || tokens == 0)
    return;
  auto& model = model_in(*totals_, sequence.model());
  auto& all = *model.mutable_counts();
  add_output(all, sequence);
  all.set_ended(all.ended() + 1);
  all.set_ended_tokens(all.ended_tokens() + tokens);
  const auto* record = context_.members().find(worker);
  if (record == nullptr || tokens < 2 || times.first_token == time_point{})
    return;
  auto& counts = *pool_in(model, record->node()).mutable_counts();
  const double itl = to_seconds(context_.now() - times.first_token) / (tokens - 1);
  counts.set_timed_streams(counts.timed_streams() + 1);
  counts.set_itl_seconds(counts.itl_seconds() + itl);
  counts.set_slow_streams(counts.slow_streams() + (itl > itl_limit(totals_->slo()) ? 1 : 0));
}

void traffic_meter::on_held(const pb::Sequence& sequence) {
  if (is_on_ && held_models_.insert(sequence.model()).second)
    report();
}

void traffic_meter::tick() {
  held_models_.clear();
  report();
  context_.post_after(report_period, [this] { tick(); });
}

void traffic_meter::report() {
  auto traffic = *totals_;
  for (auto& model : *totals_->mutable_models())
    for (auto& pool : *model.mutable_pools())
      pool.clear_slow_starts();
  traffic.set_seconds(to_seconds(context_.now().time_since_epoch()));
  for_each_([&](const pb::Sequence& sequence, const timing& times) {
    if (sequence.hints().idle())
      return;
    auto& model = model_in(traffic, sequence.model());
    model.set_in_flight(model.in_flight() + 1);
    if (sequence.output_size() == 0) {
      model.set_waiting(model.waiting() + 1);
      model.set_waiting_tokens(model.waiting_tokens() + sequence.prompt_size());
    } else if (times.is_counted) {
      add_output(*model.mutable_counts(), sequence);
    }
  });
  const auto encoded = traffic.SerializeAsString();
  for (const auto* planner : context_.members().with_role(pb::PLANNER))
    tell<pb::ToRouter>(context_, planner->id(), [&](auto& message) { message.set_traffic(encoded); });
}

}  // namespace dynamo
