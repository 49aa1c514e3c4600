#include "actors/router/encoder_table.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "actors/encoder/encoder_choice.hpp"

namespace dynamo {

void encoder_table::account::forget(sequence_id id) {
  if (const auto entry = unseen.extract(id))
    unseen_tokens -= entry.mapped();
}

void encoder_table::on_topology(const topology& members) {
  members_ = members;
  std::erase_if(accounts_, [&](const auto& entry) { return !members.has(entry.first); });
  for (const auto* encoder : members.with_role(pb::ENCODE))
    accounts_.try_emplace(encoder->id());
}

bool encoder_table::on_status(replica_id encoder, const pb::WorkerStatus& status) {
  const auto found = accounts_.find(encoder);
  if (found == accounts_.end())
    return false;
  found->second.reported = status.backlog().prompt_tokens();
  for (const auto id : status.arrived())
    found->second.forget(id);
  return true;
}

void encoder_table::assign(pb::Job& job, replica_id worker) {
  const auto& sequence = job.sequence();
  if (sequence.images().empty())
    return;
  std::vector<replica_id> ready;
  for (const auto* encoder : members_.with_role(pb::ENCODE))
    if (encoder->state() == pb::Replica::READY && can_supply(*encoder, *members_.find(worker)))
      ready.push_back(encoder->id());
  if (ready.empty())
    return;
  for (const auto& image : sequence.images()) {
    const auto digest = image_digest(image.key(), sequence.cache_salt());
    auto chosen = recall(digest);
    if (std::ranges::count(ready, chosen) == 0) {
      chosen = std::ranges::min(ready, {}, [&](replica_id encoder) {
        const auto& known = accounts_.at(encoder);
        return std::pair{known.reported + known.unseen_tokens, encoder_distance(digest, encoder)};
      });
      auto& booked = accounts_.at(chosen);
      booked.unseen[sequence.id()] += image.tokens();
      booked.unseen_tokens += image.tokens();
    }
    remember(digest, chosen);
    job.add_encoders(chosen);
  }
}

void encoder_table::release(sequence_id id) {
  for (auto& [encoder, known] : accounts_)
    known.forget(id);
}

replica_id encoder_table::recall(std::uint64_t digest) const {
  for (const auto* memory : {&recent_, &older_})
    if (const auto found = memory->find(digest); found != memory->end())
      return found->second;
  return 0;
}

void encoder_table::remember(std::uint64_t digest, replica_id encoder) {
  if (recent_.size() >= images_remembered)
    older_ = std::exchange(recent_, {});
  recent_[digest] = encoder;
}

}  // namespace dynamo
