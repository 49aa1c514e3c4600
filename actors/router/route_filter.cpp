#include "actors/router/route_filter.hpp"

#include <algorithm>
#include <functional>

namespace dynamo {
namespace {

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

std::int64_t longest_of(const pb::Sequence& sequence) {
  return std::int64_t{sequence.prompt_size()} + sequence.stop().max_tokens();
}

}  // namespace

route_filter::route_filter(const topology& members, replica_id router) : map_{members} {
  for (const auto& model : map_.models())
    by_model_[model] = map_.routes_from(*members.find(router), model);
  for (const auto& group : map_.groups())
    for (const auto* replica : group.usable)
      groups_[replica->id()] = &group;
}

const replica_group* route_filter::group_of(replica_id worker) const {
  const auto found = groups_.find(worker);
  return found == groups_.end() ? nullptr : found->second;
}

absl::StatusOr<open_routes> route_filter::routes_for(const pb::Job& job) const {
  const auto& sequence = job.sequence();
  const auto found = by_model_.find(sequence.model());
  if (found == by_model_.end() || found->second.empty())
    return map_.no_path(sequence.model());
  open_routes open{.routes = found->second};
  DYNAMO_RETURN_IF_ERROR(apply_pins(sequence, open));
  if (!apply_move(job, open))
    DYNAMO_RETURN_IF_ERROR(apply_size(job, open.routes));
  return open;
}

open_routes route_filter::stay(const pb::Job& job) const {
  return {.routes = {{.decode = group_of(job.kv_source())}}, .only_decode = job.kv_source()};
}

absl::Status route_filter::apply_pins(const pb::Sequence& sequence, open_routes& open) const {
  open.only_decode = sequence.pinned_decode_worker();
  const bool pinned_to_one = open.only_decode != 0 && sequence.pinned_prefill_worker() == open.only_decode;
  open.only_prefill = pinned_to_one ? 0 : sequence.pinned_prefill_worker();
  for (const auto& [worker, end] :
       {std::pair{open.only_decode, &worker_route::decode}, {open.only_prefill, &worker_route::prefill}}) {
    if (worker == 0)
      continue;
    const auto* group = group_of(worker);
    if (group == nullptr)
      return make_error(absl::StatusCode::kUnavailable, "the worker {} is not ready", worker);
    if (!prefer(open.routes, [group, side = end](const worker_route& way) { return way.*side == group; }))
      return invalid("the graph has no way for the request through the worker {}", worker);
  }
  if (pinned_to_one)
    prefer(open.routes, [](const worker_route& way) { return way.prefill == nullptr; });
  return absl::OkStatus();
}

/// The draining worker stands in for a prefill worker, whatever the edges say.
bool route_filter::apply_move(const pb::Job& job, open_routes& open) const {
  const auto* source = group_of(job.kv_source());
  open.moves = source != nullptr && prefer(open.routes, [&](const worker_route& way) {
                 return way.decode->has_ready &&
                        way.max_total_tokens >= std::min(longest_of(job.sequence()), pool_tokens(*source->sample)) &&
                        check_same_format(source->sample->kv_format(), way.decode->sample->kv_format()).ok();
               });
  if (!open.moves)
    return false;
  open.only_prefill = job.kv_source();
  for (auto& way : open.routes)
    way.prefill = source;
  return true;
}

absl::Status route_filter::apply_size(const pb::Job& job, std::vector<worker_route>& routes) const {
  const auto& sequence = job.sequence();
  const auto holds_it = [&](const worker_route& way) {
    return way.max_total_tokens >= sequence.prompt_size() + sequence.output_size();
  };
  if (std::ranges::none_of(routes, holds_it) && map_.awaits_node(sequence.model()))
    return map_.no_path(sequence.model());
  // A larger pool that drains is the past: to prefer it would keep it from ever ending.
  if (!job.resumed())
    prefer(routes, [&](const worker_route& way) {
      return holds_it(way) && way.decode->has_ready && (way.prefill == nullptr || way.prefill->has_ready);
    });
  keep_large_enough(routes, &worker_route::max_prompt_tokens, sequence.prompt_size());
  keep_large_enough(routes, &worker_route::max_total_tokens, longest_of(sequence));
  return absl::OkStatus();
}

}  // namespace dynamo
