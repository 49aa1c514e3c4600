#include "actors/router/placer.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

#include "actors/worker_status.hpp"

namespace dynamo {
namespace {

constexpr double outputs_remembered = 64;
constexpr double first_guess_of_output = 128;

/// A prefill worker in the decode worker's NVLink domain is taken if it is expected to cost at most this many times the
/// policy's choice.
constexpr double near_allowance = 2;

void add_once(std::vector<const replica_group*>& groups, const replica_group* group) {
  if (std::ranges::find(groups, group) == groups.end())
    groups.push_back(group);
}

}  // namespace

void placer::on_topology(const topology& members, replica_id router) {
  workers_.on_topology(members);
  filter_ = route_filter{members, router};
  lenders_.on_topology(filter_.map(), workers_);
  const auto models = filter_.map().models();
  std::erase_if(mean_outputs_, [&](const auto& entry) { return !models.contains(entry.first); });
  for (const auto& model : models)
    mean_outputs_.try_emplace(model, first_guess_of_output);
  slots_.clear();
  for (const auto& group : filter_.map().groups())
    if (is_worker(group.sample->role()))
      for (const auto* worker : group.usable)
        slots_[&group].push_back(workers_.slot_of(worker->id()));
}

void placer::note_output(const std::string& model, int tokens) {
  if (const auto found = mean_outputs_.find(model); found != mean_outputs_.end())
    found->second += (tokens - found->second) / outputs_remembered;
}

inline placer::prospect placer::screen::operator()(const worker_view& worker) const {
  using enum prospect::rank;
  if (!worker.heard)
    return {none};
  if (only != 0)
    return worker.id == only ? prospect{ready, worker.is_full() && only != source} : prospect{none};
  if (!shunned.empty() && std::ranges::find(shunned, worker.id) != shunned.end())
    return {avoided, worker.is_full()};
  return {worker.draining ? draining : ready, worker.is_full()};
}

placer::screen placer::screen_for(worker_task part) const {
  return {.only = part == pb::Candidate::PREFILL ? open_.only_prefill : open_.only_decode,
          .source = job_->kv_source(),
          .shunned = {job_->avoid().data(), static_cast<std::size_t>(job_->avoid_size())}};
}

placer::prospect placer::survey(worker_task part, const group_list& groups) const {
  const auto rate = screen_for(part);
  if (rate.only != 0 && !groups.empty())
    return rate(views_[workers_.slot_of(rate.only)]);
  constexpr prospect perfect{prospect::rank::ready};
  prospect best;
  for (const auto* group : groups)
    for (const auto slot : slots_.at(group))
      if (best = std::min(best, rate(views_[slot])); best == perfect)
        return best;
  return best;
}

absl::StatusOr<placement> placer::place(const pb::Job& job, std::uint64_t number, std::uint64_t passes) {
  const auto started = now_();
  job_ = &job;
  standing_ = {urgency::of(job.sequence().hints()), number, passes};
  if (passes != 0 && !workers_.outranks_some(standing_.worth))
    return absl::ResourceExhaustedError("");
  views_ = workers_.views_for(standing_, own_views_);
  if (!outlooks_.empty())
    spare_holdings_ = std::move(outlooks_.front().holdings);
  outlooks_.clear();
  routing_.Clear();
  DYNAMO_ASSIGN_OR_RETURN(open_, filter_.routes_for(job));
  auto chosen = decide();
  if (!chosen.ok() && open_.moves) {
    // Rather than wait for room, the stream goes on where it is and tries again later.
    open_ = filter_.stay(job);
    chosen = decide();
  }
  DYNAMO_RETURN_IF_ERROR(chosen.status());
  if (!standing_.worth.awaited && !suits_idle_job(*chosen))
    return absl::ResourceExhaustedError("");
  auto result = conclude(*chosen);
  auto& routing = result.routing;
  routing.set_choosing_ms(
      std::max(to_milliseconds(now_() - started) - routing.hashing_ms() - routing.matching_ms(), 0.0));
  return result;
}

absl::StatusOr<placer::choice> placer::decide() {
  // What can be had is settled before anything is hashed, so that a job which must wait mostly costs little.
  group_list whole;
  prospect split;
  for (const auto& route : open_.routes) {
    if (route.prefill == nullptr)
      add_once(whole, route.decode);
    else
      split = std::min(split, prospect_of(route));
  }
  const auto aggregated = survey(pb::Candidate::AGGREGATED, whole);
  const auto best = std::min(aggregated, split);
  if (best.best == prospect::rank::none)
    return absl::UnavailableError("no worker has reported to the router yet");

  std::optional<choice> chosen;
  if (!best.full && aggregated == best)
    if (const auto picked = choose(pb::Candidate::AGGREGATED, whole))
      chosen = {.decode = picked->first, .seconds = predict_seconds(pb::Candidate::AGGREGATED, picked->first)};
  if (const auto other = !best.full && split == best ? choose_disaggregated(best) : std::nullopt) {
    if (chosen) {
      routing_.set_aggregated_seconds(chosen->seconds);
      routing_.set_disaggregated_seconds(other->seconds);
    }
    if (!chosen || other->seconds < chosen->seconds)
      chosen = other;
  }
  if (!chosen)
    return absl::ResourceExhaustedError("");
  return *chosen;
}

placer::prospect placer::prospect_of(const worker_route& route) const {
  const auto first = survey(pb::Candidate::PREFILL, {route.prefill});
  const auto second = survey(pb::Candidate::DECODE, {route.decode});
  return {std::max(first.best, second.best), first.full || second.full};
}

std::optional<placer::choice> placer::choose_disaggregated(prospect best) {
  std::erase_if(open_.routes,
                [&](const worker_route& each) { return each.prefill == nullptr || prospect_of(each) != best; });
  group_list groups;
  for (const auto& route : open_.routes)
    add_once(groups, route.decode);
  const auto decode = choose(pb::Candidate::DECODE, groups);
  if (!decode)
    return std::nullopt;
  groups.clear();
  for (const auto& route : open_.routes)
    if (route.decode == decode->second)
      add_once(groups, route.prefill);
  const auto prefill = choose(pb::Candidate::PREFILL, groups);
  if (!prefill)
    return std::nullopt;
  const auto first = prefer_near(prefill->first, decode->first);
  return choice{first, decode->first,
                predict_seconds(pb::Candidate::PREFILL, first) + predict_seconds(pb::Candidate::DECODE, decode->first)};
}

candidate placer::prefer_near(const candidate& chosen, const candidate& decode) {
  const auto domain = decode.worker->link_domain;
  if (domain == 0 || chosen.worker->link_domain == domain)
    return chosen;
  std::vector<candidate> near;
  std::ranges::copy_if(std::span{options_}.first(option_count_), std::back_inserter(near),
                       [domain](const candidate& option) { return option.worker->link_domain == domain; });
  if (near.empty())
    return chosen;
  const auto& best = policy_->pick(near);
  const auto seconds = [](const candidate& option) { return predict_seconds(pb::Candidate::PREFILL, option); };
  return seconds(best) <= near_allowance * seconds(chosen) ? best : chosen;
}

std::size_t placer::gather(worker_task part, const replica_group& group, prospect best, std::span<candidate> options,
                           std::vector<candidate>* full) {
  const auto& seen = outlook_for(*group.sample);
  const auto rate = screen_for(part);
  const auto* views = views_.data();
  const auto* holdings = seen.holdings.data();
  const int blocks = seen.wanted.blocks();
  const auto fill = [&](const auto& candidate_of) {
    auto* next = options.data();
    const auto& slots = slots_.at(&group);
    // Most jobs need none of the tests further down.
    const bool is_plain = rate.only == 0 && rate.source == 0 && rate.shunned.empty() && full == nullptr &&
                          best == prospect{prospect::rank::ready};
    if (is_plain) {
      for (const auto slot : slots)
        if (const auto& worker = views[slot]; worker.heard && !worker.draining && !worker.is_full() &&
                                              worker.has_room_for(blocks - static_cast<int>(holdings[slot].device)))
          *next++ = candidate_of(worker, holdings[slot]);
      return next - options.data();
    }
    for (const auto slot : slots) {
      const auto& worker = views[slot];
      const auto option = candidate_of(worker, holdings[slot]);
      const auto own = rate(worker);
      if (own == best && (worker.has_room_for(option.new_blocks()) || worker.id == rate.source))
        *next++ = option;
      else if (full != nullptr && own.best == best.best)
        full->push_back(option);
    }
    return next - options.data();
  };
  const auto* wanted = &seen.wanted;
  if (part == pb::Candidate::DECODE)
    return fill(
        [wanted](const worker_view& worker, const holding& held) { return candidate{&worker, wanted, held.device}; });
  return fill([wanted, peer = seen.peer](const worker_view& worker, const holding& held) {
    return candidate{&worker, wanted, held.device, held.host, held.disk, worker.pulls ? peer.adds_to(held) : 0};
  });
}

std::optional<std::pair<candidate, const replica_group*>> placer::choose(worker_task part, const group_list& groups) {
  const auto best = survey(part, groups);
  const bool explains = job_->sequence().explain_routing();
  std::vector<candidate> full;
  std::vector<std::size_t> ends;
  options_.resize(views_.size());
  std::size_t count = 0;
  for (const auto* group : groups) {
    count += gather(part, *group, best, std::span{options_}.subspan(count), explains ? &full : nullptr);
    ends.push_back(count);
  }
  const auto options = std::span{options_}.first(option_count_ = count);
  policy_->score(part, options, workers_);
  if (explains) {
    policy_->score(part, full, workers_);
    explain(part, options, /*full=*/false);
    explain(part, full, /*full=*/true);
  }
  if (options.empty())
    return std::nullopt;
  const auto& picked = policy_->pick(options);
  const auto place = static_cast<std::size_t>(&picked - options_.data());
  return std::pair{picked, groups[std::ranges::upper_bound(ends, place) - ends.begin()]};
}

const placer::outlook& placer::outlook_for(const pb::Replica& worker) {
  const auto& format = worker.kv_format();
  for (const auto& known : outlooks_)
    if (check_same_format(*known.format, format).ok())
      return known;
  const auto& sequence = job_->sequence();
  const auto started = now_();
  auto chain = std::make_shared<const block_chain>(hash_blocks(sequence, format));
  const auto hashed = now_();
  auto& added = outlooks_.emplace_back(outlook{.format = &format, .holdings = std::exchange(spare_holdings_, {})});
  workers_.match(*chain, added.holdings);
  // A peer can lend only what it has now.
  added.peer = lenders_.find(worker, *job_, added.holdings);
  workers_.add_promised(*chain, added.holdings);
  routing_.set_hashing_ms(routing_.hashing_ms() + to_milliseconds(hashed - started));
  routing_.set_matching_ms(routing_.matching_ms() + to_milliseconds(now_() - hashed));
  const auto& lent = added.peer.held;
  added.wanted = {.tokens = sequence.prompt_size() + sequence.output_size(),
                  .block_size = static_cast<int>(format.block_size()),
                  .expected_output = expected_output(),
                  .usual_output = mean_outputs_.at(sequence.model()),
                  .peer_disk_share = static_cast<double>(lent.disk) / std::max(lent.blocks(), 1U),
                  .explained = sequence.explain_routing(),
                  .chain = std::move(chain)};
  return added;
}

double placer::expected_output() const {
  const auto& sequence = job_->sequence();
  const double usual = mean_outputs_.at(sequence.model());
  if (!standing_.worth.awaited)
    return usual;  // It stands in for its conversation's next turn.
  const double done = sequence.output_size();
  const double hinted = sequence.hints().expected_output() - done;
  return std::min(sequence.stop().max_tokens() - done, hinted > 0 ? hinted : usual);
}

void placer::explain(worker_task part, std::span<const candidate> options, bool full) {
  for (const auto& option : options) {
    auto& entry = *routing_.add_candidates();
    entry.set_worker(option.worker->id);
    entry.set_task(part);
    entry.set_overlap_blocks(option.overlap);
    entry.set_host_blocks(option.host);
    entry.set_disk_blocks(option.disk);
    entry.set_peer_blocks(option.peer);
    entry.set_cost(option.cost);
    entry.set_full(full);
  }
}

bool placer::suits_idle_job(const choice& chosen) const {
  const auto suits = [this](const candidate& option) {
    const auto& worker = workers_.views()[option.worker->slot];
    return !worker.draining && !worker.is_full() && worker.has_room_for(option.new_blocks());
  };
  return suits(chosen.decode) && (!chosen.prefill || suits(*chosen.prefill));
}

void placer::book(worker_task part, const candidate& chosen) {
  if (!standing_.worth.awaited)
    return;
  const auto& sequence = job_->sequence();
  const auto& wanted = *chosen.wanted;
  share what{.load = {.sequences = 1, .blocks = chosen.new_blocks()}, .chain = wanted.chain, .standing = standing_};
  if (part != pb::Candidate::PREFILL) {
    what.load.work.add_stream(wanted.tokens);
    if (sequence.hints().expected_output() > 0)
      what.brevity = std::max(1 - wanted.expected_output / mean_outputs_.at(sequence.model()), 0.0);
  }
  if (part != pb::Candidate::DECODE)
    what.load.work.add_prompt(chosen.cached_tokens() + predict_restore(chosen).tokens, wanted.tokens);
  workers_.book(chosen.worker->id, sequence.id(), std::move(what));
}

placement placer::conclude(const choice& chosen) {
  const auto decode_task = chosen.prefill ? pb::Candidate::DECODE : pb::Candidate::AGGREGATED;
  placement result{.decode = chosen.decode.worker->id, .last_resort = chosen.decode.worker->draining};
  book(decode_task, chosen.decode);
  if (chosen.prefill) {
    result.prefill = chosen.prefill->worker->id;
    book(pb::Candidate::PREFILL, *chosen.prefill);
  }
  for (auto& entry : *routing_.mutable_candidates())
    entry.set_chosen(entry.task() == pb::Candidate::PREFILL
                         ? entry.worker() == result.prefill
                         : entry.task() == decode_task && entry.worker() == result.decode);
  const auto& computing = chosen.prefill.value_or(chosen.decode);
  for (const auto& seen : outlooks_) {
    if (computing.peer == 0 || &seen.wanted != computing.wanted)
      continue;
    result.peer = seen.peer.id;
    result.peer_blocks = seen.peer.held.blocks();
    lenders_.note_loan(workers_.slot_of(result.peer));
  }
  routing_.set_prompt_blocks(computing.wanted->blocks());
  routing_.set_overlap_blocks(computing.overlap);
  result.routing = std::move(routing_);
  return result;
}

}  // namespace dynamo
