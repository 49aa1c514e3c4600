/// The scheduler's choice of the images whose embeddings it needs.
#include <algorithm>
#include <utility>

#include "engine/scheduler/scheduled_sequence.hpp"

namespace dynamo {

std::vector<image_need> scheduler::needed_images(time_point now) {
  std::vector<image_need> needs;
  for (auto* who : admitted_) {
    if (who->images.empty() || who->in_transit())
      continue;
    const auto missing_from = [who](int first) {
      return who->images.missing(first, who->kv.computed() + who->pending_tokens());
    };
    auto missing = missing_from(who->kv.computed());
    if (!missing.empty()) {
      if (who->in_step == 0)
        who->reuse_cached();
      missing = missing_from(tokens_to_come(*who));
    }
    who->images.drop_before(who->kv.computed());
    who->images.set_waiting(!missing.empty(), now);
    for (const int image : missing)
      needs.push_back({who->id, image});
  }
  return needs;
}

/// How much of a sequence's KV is in place, or will be in the cache once those admitted before it have computed theirs.
int scheduler::tokens_to_come(const sequence& who) const {
  const int size = limits_.block_size;
  int tokens = who.kv.computed();
  for (const auto* other : admitted_) {
    if (other == &who)
      break;
    // What the other has computed already, and the cache does not have, will not come.
    if (other->pending_tokens() == 0 || other->rank < who.rank || other->kv.group() != who.kv.group() ||
        other->kv.computed_blocks() > who.kv.computed_blocks())
      continue;
    const auto shared = static_cast<int>(common_blocks(other->kv.hashes(), who.kv.hashes()));
    tokens = std::max(tokens, size * std::min({shared, (who.kv.length() - 1) / size, (other->kv.length() - 1) / size}));
  }
  return tokens;
}

void scheduler::supply_image(const image_need& need, image_embeddings embeddings, time_point now) {
  if (const auto found = sequences_.find(need.sequence); found != sequences_.end() && found->second->admitted)
    found->second->images.supply(need.image, std::move(embeddings), now);
}

}  // namespace dynamo
