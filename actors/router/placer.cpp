#include "actors/router/placer.hpp"

#include <algorithm>
#include <utility>

namespace dynamo {
namespace {

constexpr double outputs_remembered = 64;

/// Keeps the routes that satisfy `wanted`, if there are any. Returns whether there are.
template <class Predicate>
bool prefer(std::vector<worker_route>& routes, Predicate wanted) {
  if (std::ranges::none_of(routes, wanted))
    return false;
  std::erase_if(routes, std::not_fn(wanted));
  return true;
}

/// Keeps the routes whose `capacity` is at least `tokens`, or else the largest.
void keep_large_enough(std::vector<worker_route>& routes, std::int64_t worker_route::* capacity, std::int64_t tokens) {
  const auto least = std::min(tokens, std::ranges::max(routes, {}, capacity).*capacity);
  std::erase_if(routes, [&](const worker_route& way) { return way.*capacity < least; });
}

void add_once(std::vector<const replica_group*>& groups, const replica_group* group) {
  if (std::ranges::find(groups, group) == groups.end())
    groups.push_back(group);
}

/// The hashes of the full blocks before the one with the last token, whose logits are needed.
block_chain hash_blocks(const pb::Sequence& sequence, const pb::KvFormat& format) {
  std::vector<token_id> joined;
  std::span<const token_id> tokens{sequence.prompt().data(), static_cast<std::size_t>(sequence.prompt_size())};
  if (!sequence.output().empty()) {
    joined.assign(tokens.begin(), tokens.end());
    joined.insert(joined.end(), sequence.output().begin(), sequence.output().end());
    tokens = joined;
  }
  const std::size_t size = format.block_size();
  block_chain chain;
  chain.reserve(tokens.size() / size);
  auto hash = root_hash(format.weights(), sequence.cache_salt());
  for (; tokens.size() > size; tokens = tokens.subspan(size))
    chain.push_back(hash = child_hash(hash, tokens.first(size)));
  return chain;
}

share share_of(task part, const candidate& chosen) {
  const auto& wanted = *chosen.wanted;
  share result{.load = {.sequences = 1, .blocks = wanted.blocks() - static_cast<int>(chosen.overlap)},
               .chain = wanted.chain};
  if (part != pb::Candidate::PREFILL)
    result.load.work.add_stream(wanted.tokens);
  if (part != pb::Candidate::DECODE)
    result.load.work.add_prompt(chosen.cached_tokens(), wanted.tokens);
  return result;
}

}  // namespace

void placer::on_topology(const topology& members, replica_id router) {
  workers_.on_topology(members);
  map_ = route_map{members};
  const auto models = map_.models();
  std::erase_if(services_, [&](const auto& entry) { return !models.contains(entry.first); });
  for (const auto& model : models)
    services_[model].routes = map_.routes_from(*members.find(router), model);
  slots_.clear();
  for (const auto& group : map_.groups())
    if (is_worker(group.sample->role()))
      for (const auto* worker : group.usable)
        slots_[&group].push_back(workers_.slot_of(worker->id()));
}

void placer::note_output(const std::string& model, int tokens) {
  if (const auto found = services_.find(model); found != services_.end())
    found->second.mean_output += (tokens - found->second.mean_output) / outputs_remembered;
}

const replica_group* placer::group_of(replica_id worker) const {
  if (const auto* record = worker != 0 ? map_.members().find(worker) : nullptr)
    for (const auto& group : map_.groups())
      if (std::ranges::find(group.usable, record) != group.usable.end())
        return &group;
  return nullptr;
}

absl::StatusOr<std::vector<worker_route>> placer::routes_for(const pb::Job& job) {
  const auto& sequence = job.sequence();
  const auto found = services_.find(sequence.model());
  if (found == services_.end() || found->second.routes.empty())
    return map_.no_path(sequence.model());
  auto routes = found->second.routes;

  only_decode_ = sequence.pinned_decode_worker();
  const bool pinned_to_one = only_decode_ != 0 && sequence.pinned_prefill_worker() == only_decode_;
  only_prefill_ = pinned_to_one ? 0 : sequence.pinned_prefill_worker();
  for (const auto& [worker, end] :
       {std::pair{only_decode_, &worker_route::decode}, {only_prefill_, &worker_route::prefill}}) {
    if (worker == 0)
      continue;
    const auto* group = group_of(worker);
    if (group == nullptr)
      return make_error(absl::StatusCode::kUnavailable, "the worker {} is not ready", worker);
    if (!prefer(routes, [group, side = end](const worker_route& way) { return way.*side == group; }))
      return invalid("the graph has no way for the request through the worker {}", worker);
  }
  if (pinned_to_one)
    prefer(routes, [](const worker_route& way) { return way.prefill == nullptr; });

  const std::int64_t longest = std::int64_t{sequence.prompt_size()} + sequence.stop().max_tokens();
  if (const auto* source = group_of(job.kv_source())) {
    // The draining worker stands in for a prefill worker, whatever the edges say.
    const auto can_take_over = [&](const worker_route& way) {
      return way.decode->has_ready && way.max_total_tokens >= std::min(longest, pool_tokens(*source->sample)) &&
             check_same_format(source->sample->kv_format(), way.decode->sample->kv_format()).ok();
    };
    if (prefer(routes, can_take_over)) {
      only_prefill_ = job.kv_source();
      for (auto& way : routes)
        way.prefill = source;
      return routes;
    }
  }
  keep_large_enough(routes, &worker_route::max_prompt_tokens, sequence.prompt_size());
  keep_large_enough(routes, &worker_route::max_total_tokens, longest);
  return routes;
}

inline placer::prospect placer::prospect_of(const worker_view& worker, task part) const {
  using enum prospect::rank;
  if (!worker.heard)
    return {none};
  if (const auto only = part == pb::Candidate::PREFILL ? only_prefill_ : only_decode_; only != 0)
    return worker.id == only ? prospect{ready, worker.is_full() && only != job_->kv_source()} : prospect{none};
  if (!job_->avoid().empty() && is_avoided(worker.id))
    return {avoided, worker.is_full()};
  return {worker.draining ? draining : ready, worker.is_full()};
}

bool placer::is_avoided(replica_id worker) const {
  return std::find(job_->avoid().begin(), job_->avoid().end(), worker) != job_->avoid().end();
}

placer::prospect placer::survey(task part, const group_list& groups) const {
  constexpr prospect perfect{prospect::rank::ready};
  prospect best;
  for (const auto* group : groups)
    for (const auto slot : slots_.at(group))
      if (best = std::min(best, prospect_of(workers_.views()[slot], part)); best == perfect)
        return best;
  return best;
}

absl::StatusOr<placement> placer::place(const pb::Job& job) {
  const auto started = now_();
  job_ = &job;
  outlooks_.clear();
  routing_.Clear();
  DYNAMO_ASSIGN_OR_RETURN(auto routes, routes_for(job));

  // What can be had is settled before anything is hashed, so that a job which must wait costs little.
  group_list whole;
  prospect split;
  for (const auto& route : routes) {
    if (route.prefill == nullptr)
      add_once(whole, route.decode);
    else
      split = std::min(split, prospect_of(route));
  }
  const auto aggregated = survey(pb::Candidate::AGGREGATED, whole);
  const auto best = std::min(aggregated, split);
  if (best.best == prospect::rank::none)
    return absl::UnavailableError("no worker has reported to the router yet");
  if (best.full)
    return absl::ResourceExhaustedError("");

  std::optional<choice> chosen;
  if (aggregated == best) {
    const auto worker = choose(pb::Candidate::AGGREGATED, whole).first;
    chosen = {.decode = worker, .seconds = predict_seconds(pb::Candidate::AGGREGATED, worker)};
  }
  if (split == best) {
    std::erase_if(routes,
                  [&](const worker_route& each) { return each.prefill == nullptr || prospect_of(each) != best; });
    const auto other = choose_disaggregated(routes);
    if (chosen) {
      routing_.set_aggregated_seconds(chosen->seconds);
      routing_.set_disaggregated_seconds(other.seconds);
    }
    if (!chosen || other.seconds < chosen->seconds)
      chosen = other;
  }
  auto result = book(chosen.value());
  auto& routing = result.routing;
  routing.set_choosing_ms(
      std::max(to_milliseconds(now_() - started) - routing.hashing_ms() - routing.matching_ms(), 0.0));
  return result;
}

placer::prospect placer::prospect_of(const worker_route& route) const {
  const auto first = survey(pb::Candidate::PREFILL, {route.prefill});
  const auto second = survey(pb::Candidate::DECODE, {route.decode});
  return {std::max(first.best, second.best), first.full || second.full};
}

placer::choice placer::choose_disaggregated(const std::vector<worker_route>& routes) {
  group_list groups;
  for (const auto& route : routes)
    add_once(groups, route.decode);
  const auto [decode, decode_group] = choose(pb::Candidate::DECODE, groups);
  groups.clear();
  for (const auto& route : routes)
    if (route.decode == decode_group)
      add_once(groups, route.prefill);
  const auto prefill = choose(pb::Candidate::PREFILL, groups).first;
  return {prefill, decode,
          predict_seconds(pb::Candidate::PREFILL, prefill) + predict_seconds(pb::Candidate::DECODE, decode)};
}

std::pair<candidate, const replica_group*> placer::choose(task part, const group_list& groups) {
  const auto best = survey(part, groups);
  const bool explains = job_->sequence().explain_routing();
  std::vector<candidate> passed_over;
  std::vector<std::size_t> ends;
  options_.resize(workers_.views().size());
  std::size_t count = 0;
  for (const auto* group : groups) {
    const auto& seen = outlook_for(group->sample->kv_format());
    for (const auto slot : slots_.at(group)) {
      const auto& worker = workers_.views()[slot];
      if (const auto own = prospect_of(worker, part); own == best)
        options_[count++] = {&worker, &seen.wanted, seen.overlaps[slot]};
      else if (explains && own.best == best.best)
        passed_over.push_back({&worker, &seen.wanted, seen.overlaps[slot]});
    }
    ends.push_back(count);
  }
  const auto options = std::span{options_}.first(count);
  policy_->score(part, options, workers_);
  const auto& picked = policy_->pick(options);
  if (explains) {
    policy_->score(part, passed_over, workers_);
    explain(part, options);
    explain(part, passed_over);
  }
  const auto place = static_cast<std::size_t>(&picked - options_.data());
  return {picked, groups[std::ranges::upper_bound(ends, place) - ends.begin()]};
}

const placer::outlook& placer::outlook_for(const pb::KvFormat& format) {
  for (const auto& known : outlooks_)
    if (known.format->weights() == format.weights() && known.format->block_size() == format.block_size())
      return known;
  const auto& sequence = job_->sequence();
  const auto started = now_();
  auto chain = std::make_shared<const block_chain>(hash_blocks(sequence, format));
  const auto hashed = now_();
  auto& added = outlooks_.emplace_back(outlook{.format = &format});
  workers_.match(*chain, added.overlaps);
  routing_.set_hashing_ms(routing_.hashing_ms() + to_milliseconds(hashed - started));
  routing_.set_matching_ms(routing_.matching_ms() + to_milliseconds(now_() - hashed));
  const double allowed = static_cast<double>(sequence.stop().max_tokens()) - sequence.output_size();
  added.wanted = {.tokens = sequence.prompt_size() + sequence.output_size(),
                  .block_size = static_cast<int>(format.block_size()),
                  .expected_output = std::min(allowed, services_.at(sequence.model()).mean_output),
                  .explained = sequence.explain_routing(),
                  .chain = std::move(chain)};
  return added;
}

void placer::explain(task part, std::span<const candidate> options) {
  for (const auto& option : options) {
    auto& entry = *routing_.add_candidates();
    entry.set_worker(option.worker->id);
    entry.set_task(part);
    entry.set_overlap_blocks(option.overlap);
    entry.set_cost(option.cost);
    entry.set_full(option.worker->is_full());
  }
}

placement placer::book(const choice& chosen) {
  const auto id = job_->sequence().id();
  const auto decode_task = chosen.prefill ? pb::Candidate::DECODE : pb::Candidate::AGGREGATED;
  placement result{.decode = chosen.decode.worker->id, .last_resort = chosen.decode.worker->draining};
  workers_.book(result.decode, id, share_of(decode_task, chosen.decode));
  if (chosen.prefill) {
    result.prefill = chosen.prefill->worker->id;
    workers_.book(result.prefill, id, share_of(pb::Candidate::PREFILL, *chosen.prefill));
  }
  for (auto& entry : *routing_.mutable_candidates())
    entry.set_chosen(entry.task() == pb::Candidate::PREFILL
                         ? entry.worker() == result.prefill
                         : entry.task() == decode_task && entry.worker() == result.decode);
  const auto& computing = chosen.prefill.value_or(chosen.decode);
  routing_.set_prompt_blocks(computing.wanted->blocks());
  routing_.set_overlap_blocks(computing.overlap);
  result.routing = std::move(routing_);
  return result;
}

}  // namespace dynamo
