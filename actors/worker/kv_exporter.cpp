#include "actors/worker/kv_exporter.hpp"

#include <spdlog/spdlog.h>

#include <utility>

namespace dynamo {

void kv_exporter::on_topology() {
  const auto& members = parts_.context.members();
  for (auto next = exports_.begin(); next != exports_.end();) {
    if (const auto& [id, open] = *next++; !members.has(open.peer)) {
      parts_.jobs.give_back(id, {open.peer});  // The router may still see the peer, which may never have had the offer.
      close(id, pb::KvClosed::CANCELLED);
    }
  }
}

void kv_exporter::offer(pb::Job& job) {
  const auto id = job.sequence().id();
  const auto peer = job.decode_worker();
  if (!parts_.context.members().has(peer)) {
    parts_.jobs.give_back(id, {parts_.context.id(), peer});
    return;
  }
  parts_.links.greet(peer);
  const auto now = parts_.context.now();
  exports_[id] = {.peer = peer,
                  .sequence = job.sequence(),
                  .hint = peer_hint_of(job, parts_.context),
                  .offered = now,
                  .expires = now + parts_.lease};
  tell<pb::ToWorker>(parts_.context, peer, [&](auto& message) { *message.mutable_kv_offer() = std::move(job); });
}

void kv_exporter::on_want(const pb::KvWant& want) {
  const auto found = exports_.find(want.id());
  if (found == exports_.end())
    return;
  auto& open = found->second;
  open.acknowledged = true;
  if (!parts_.engine.add(std::exchange(open.sequence, {}), duty::export_kv, 0, open.offered, open.hint).ok()) {
    close(want.id(), pb::KvClosed::LAPSED);  // It does not fit this pool, but the decode worker has found room.
    return;
  }
  computing_[want.id()] = static_cast<int>(want.first_block());
  parts_.jobs.note_arrival(want.id());
}

void kv_exporter::on_done(replica_id from, sequence_id id) {
  if (const auto found = exports_.find(id); found != exports_.end() && found->second.peer == from)
    close(id, found->second.all_announced ? pb::KvClosed::HELD : pb::KvClosed::LAPSED);
}

void kv_exporter::on_renew(const pb::KvRenew& renewal) {
  for (const auto id : renewal.ids()) {
    if (const auto found = exports_.find(id); found != exports_.end()) {
      found->second.expires = parts_.context.now() + parts_.lease;
      found->second.acknowledged = true;
    }
  }
}

void kv_exporter::cancel(sequence_id id) {
  if (exports_.contains(id))
    close(id, pb::KvClosed::CANCELLED);
}

void kv_exporter::abandon(sequence_id id) {
  if (exports_.contains(id))
    close(id, pb::KvClosed::LAPSED);
}

void kv_exporter::announce_blocks() {
  const int size = parts_.engine.limits().block_size;
  for (auto next = computing_.begin(); next != computing_.end();) {
    auto& [id, next_block] = *next++;
    const auto* table = parts_.engine.table(id);
    if (table == nullptr)
      continue;
    const bool complete = table->computed() == table->length() - 1;
    const int finished = (table->computed() + (complete ? size - 1 : 0)) / size;
    if (finished <= next_block && !complete)
      continue;
    auto& open = exports_.at(id);
    pb::ToWorker message;
    auto& chunk = *message.mutable_kv_blocks();
    chunk.set_id(id);
    for (; next_block < finished; ++next_block)
      chunk.add_blocks(table->blocks()[next_block]);
    if (complete) {
      *chunk.mutable_prefill() = parts_.engine.finish_prompt(id, parts_.context.now());
      open.all_announced = true;
      computing_.erase(chunk.id());
    }
    parts_.context.send(open.peer, std::move(message));
  }
}

void kv_exporter::tick() {
  for (auto next = exports_.begin(); next != exports_.end();) {
    if (const auto& [id, open] = *next++; open.expires <= parts_.context.now()) {
      spdlog::warn("decode worker {} has let the lease on a prompt's KV lapse", open.peer);
      if (!open.acknowledged)
        parts_.jobs.give_back(id, {open.peer});
      close(id, open.acknowledged ? pb::KvClosed::LAPSED : pb::KvClosed::CANCELLED);
    }
  }
  send_renewals(parts_.context, exports_);
}

void kv_exporter::close(sequence_id id, pb::KvClosed::Outcome outcome) {
  tell<pb::ToWorker>(parts_.context, exports_.at(id).peer, [&](auto& message) {
    message.mutable_kv_closed()->set_id(id);
    message.mutable_kv_closed()->set_outcome(outcome);
  });
  parts_.engine.remove(id);
  parts_.jobs.hand_over(id);
  computing_.erase(id);
  exports_.erase(id);
}

}  // namespace dynamo
