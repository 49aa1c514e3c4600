#include "actors/gateway/traffic_meter.hpp"

#include <algorithm>
#include <utility>

#include "actors/image_traffic.hpp"
#include "engine/timing/slo.hpp"
#include "engine/timing/work.hpp"
#include "transport/image_marks.hpp"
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

/// Calls `count` for the sequence's model with its prompt's tokens, and again for its images if it has any.
template <class Count>
void for_each_kind(pb::Traffic& traffic, const pb::Sequence& sequence, Count count) {
  count(model_in(traffic, sequence.model()), sequence.prompt_size());
  if (!sequence.images().empty())
    count(model_in(traffic, image_traffic_key(sequence.model())), count_image_tokens(sequence));
}

/// The pool has done `share` of the work for a first token that took so long.
void add_first_token(pb::PoolTraffic& pool, double share, std::uint32_t tokens, double seconds, const pb::Slo& slo) {
  auto& counts = *pool.mutable_counts();
  counts.set_prompts(counts.prompts() + share);
  counts.set_ttft_seconds(counts.ttft_seconds() + share * seconds);
  if (seconds * 1000 <= static_cast<double>(slo.ttft_ms()))
    return;
  counts.set_slow_starts(counts.slow_starts() + share);
  if (pool.slow_starts_size() < slow_starts_sampled) {
    auto& sample = *pool.add_slow_starts();
    sample.set_prompt_tokens(tokens);
    sample.set_seconds(static_cast<float>(seconds));
  }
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
  for_each_kind(*totals_, sequence, [](pb::ModelTraffic& model, int tokens) {
    auto& counts = *model.mutable_counts();
    counts.set_requests(counts.requests() + 1);
    counts.set_prompt_tokens(counts.prompt_tokens() + tokens);
  });
  return {.arrived = context_.now(), .is_counted = true};
}

void traffic_meter::on_start(const pb::Sequence& sequence, timing& times, const pb::Prefill& prefill) {
  if (!times.is_counted || times.first_token != time_point{})
    return;
  times.first_token = context_.now();
  const double seconds = to_seconds(times.first_token - times.arrived);
  if (!sequence.images().empty())
    count_encoding(sequence, prefill.encoding(), seconds);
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
  counts.set_answered_tokens(counts.answered_tokens() + sequence.prompt_size());
  counts.set_computed_tokens(counts.computed_tokens() + computed.prompt_tokens);
  counts.set_computed_context(counts.computed_context() + computed.prompt_context);
  add_first_token(pool, 1, prefill.prompt_tokens(), seconds, totals_->slo());
}

void traffic_meter::count_encoding(const pb::Sequence& sequence, const pb::Encoding& encoding, double seconds) {
  auto& images = model_in(*totals_, image_traffic_key(sequence.model()));
  const int tokens = count_image_tokens(sequence);
  images.mutable_counts()->set_answered_tokens(images.counts().answered_tokens() + tokens);
  for (const auto id : encoding.encoders()) {
    const auto* encoder = context_.members().find(id);
    if (encoder == nullptr)
      continue;
    const double share = 1.0 / encoding.encoders_size();
    auto& pool = pool_in(images, encoder->node());
    pool.mutable_counts()->set_computed_tokens(pool.counts().computed_tokens() + share * encoding.encoded_tokens());
    add_first_token(pool, share, tokens, seconds, totals_->slo());
  }
}

void traffic_meter::on_end(const pb::Sequence& sequence, const timing& times, replica_id worker) {
  const int tokens = sequence.output_size();
  if (!times.is_counted || tokens == 0)
    return;
  for_each_kind(*totals_, sequence, [&](pb::ModelTraffic& kind, int /*prompt_tokens*/) {
    auto& all = *kind.mutable_counts();
    all.set_ended(all.ended() + 1);
    all.set_ended_tokens(all.ended_tokens() + tokens);
  });
  auto& model = model_in(*totals_, sequence.model());
  add_output(*model.mutable_counts(), sequence);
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
    for_each_kind(traffic, sequence, [&](pb::ModelTraffic& model, int tokens) {
      model.set_in_flight(model.in_flight() + 1);
      if (sequence.output_size() == 0) {
        model.set_waiting(model.waiting() + 1);
        model.set_waiting_tokens(model.waiting_tokens() + tokens);
      }
    });
    if (times.is_counted)
      add_output(*model_in(traffic, sequence.model()).mutable_counts(), sequence);
  });
  const auto encoded = traffic.SerializeAsString();
  for (const auto* planner : context_.members().with_role(pb::PLANNER))
    tell<pb::ToRouter>(context_, planner->id(), [&](auto& message) { message.set_traffic(encoded); });
}

}  // namespace dynamo
