#include "actors/gateway/service_view.hpp"

#include <algorithm>

#include "engine/kv/block_pool.hpp"

namespace dynamo {

service_view::service_view(const topology& members, replica_id gateway) : map_{members}, self_{members.find(gateway)} {
  for (const auto& model : map_.models()) {
    auto& known = services_[model] = {.ready = map_.has_path(*self_, model, standing::ready),
                                      .usable = map_.has_path(*self_, model, standing::usable),
                                      .may_come = map_.has_path(*self_, model, standing::asleep),
                                      .complete = !map_.awaits_node(model)};
    if (!known.ready && known.may_come) {
      known.sleeps = !map_.has_path(*self_, model, standing::coming);
      known.wakes = !known.sleeps && map_.has_sleeping_pool(model);
    }
    for (const auto* worker : map_.members().with_role(pb::DECODE))
      if (worker->model() == model && worker->kv_format().block_size() > 0)
        known.format = &worker->kv_format();
    for (const auto& group : map_.groups())
      if (group.sample->role() == pb::ROUTER)
        for (const auto& way : map_.routes_from(*group.sample, model))
          known.max_prompt_tokens = std::max(known.max_prompt_tokens, way.max_prompt_tokens);
  }
}

service_view::service service_view::of(const std::string& model) const {
  const auto found = services_.find(model);
  return found == services_.end() ? service{} : found->second;
}

absl::Status service_view::check(const pb::Sequence& sequence) const {
  const auto known = of(sequence.model());
  if (!known.may_come)
    return no_path(sequence.model());
  const auto decode = sequence.pinned_decode_worker();
  DYNAMO_RETURN_IF_ERROR(check_pin(decode, pb::DECODE, sequence.model()));
  if (sequence.pinned_prefill_worker() != decode)
    DYNAMO_RETURN_IF_ERROR(check_pin(sequence.pinned_prefill_worker(), pb::PREFILL, sequence.model()));
  return known.usable && known.complete ? check_fits_pool(sequence.prompt_size(), known.max_prompt_tokens)
                                        : absl::OkStatus();
}

absl::Status service_view::check_pin(replica_id worker, pb::Role role, const std::string& model) const {
  if (worker == 0)
    return absl::OkStatus();
  const auto* record = members().find(worker);
  if (record == nullptr)
    return invalid("the request is pinned to the worker {}, and the graph has none with that id", worker);
  if (record->role() != role || record->model() != model)
    return invalid("the request is pinned to {} {}, which is not a {} worker of its model", record->node(), worker,
                   role == pb::PREFILL ? "prefill" : "decode");
  if (record->state() != pb::Replica::READY)
    return make_error(absl::StatusCode::kUnavailable, "the request is pinned to {} {}, which is {}", record->node(),
                      worker, record->state() == pb::Replica::STARTING ? "starting" : "draining");
  return absl::OkStatus();
}

std::vector<replica_id> service_view::choose_path(const std::string& model, std::size_t turn) const {
  std::vector<replica_id> path;
  for (const auto* hop = self_; hop != nullptr && hop->role() != pb::ROUTER;) {
    auto next = map_.next_hops(*hop, model);
    // While a reload reorders stages, the old edges and the new may form a cycle.
    std::erase_if(next, [&](const pb::Replica* each) { return std::ranges::find(path, each->id()) != path.end(); });
    if (next.empty())
      return {};
    hop = next[turn % next.size()];
    path.push_back(hop->id());
  }
  return path;
}

}  // namespace dynamo
