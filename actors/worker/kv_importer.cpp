#include "actors/worker/kv_importer.hpp"

#include <spdlog/spdlog.h>

#include <iterator>
#include <utility>

namespace dynamo {

void kv_importer::on_topology() {
  const auto& members = parts_.context.members();
  for (auto next = imports_.begin(); next != imports_.end();)
    if (const auto& [id, open] = *next++; !members.has(open.peer))
      compute_here(id, "it has left the graph");
}

void kv_importer::on_offer(replica_id from, const pb::Job& job) {
  const auto id = job.sequence().id();
  const auto now = parts_.context.now();
  const auto status =
      parts_.engine.add(job.sequence(), duty::import_kv, job.credit(), now, peer_hint_of(job, parts_.context));
  if (!status.ok()) {
    parts_.jobs.fail(id, status);
    send_done(from, id);
    return;
  }
  parts_.jobs.note_arrival(id);
  imports_[id] = {.peer = from, .expires = now + parts_.lease};
  if (!parts_.links.can_read(from))
    compute_here(id, "it has not passed the handshake");
}

void kv_importer::request_reserved() {
  for (const auto id : parts_.engine.take_reserved()) {
    auto& open = imports_.at(id);
    const auto* table = parts_.engine.table(id);
    if (table->computed() == table->length() - 1) {
      auto record = parts_.engine.prefill_record(id, parts_.context.now());
      record.set_prefill_worker(open.peer);
      parts_.engine.finish_import(id, record);
      send_done(open.peer, id);
      imports_.erase(id);
      continue;
    }
    open.next_block = table->computed() / parts_.engine.limits().block_size;
    tell<pb::ToWorker>(parts_.context, open.peer, [&](auto& message) {
      message.mutable_kv_want()->set_id(id);
      message.mutable_kv_want()->set_first_block(*open.next_block);
    });
  }
}

void kv_importer::on_blocks(const pb::KvBlocks& chunk) {
  const auto found = imports_.find(chunk.id());
  if (found == imports_.end())
    return;
  auto& open = found->second;
  DYNAMO_ASSERT(open.next_block.has_value());
  open.expires = parts_.context.now() + parts_.lease;
  const auto remaining = parts_.engine.table(chunk.id())->blocks().subspan(*open.next_block);
  DYNAMO_ASSERT(chunk.blocks_size() <= std::ssize(remaining));
  if (!chunk.blocks().empty())
    read(chunk.id(), open, chunk, remaining.first(chunk.blocks_size()));
  if (chunk.has_prefill()) {
    open.record = chunk.prefill();
    open.last_announced = parts_.context.now();
  }
  confirm_if_complete(chunk.id(), open);
}

void kv_importer::read(sequence_id id, transfer& open, const pb::KvBlocks& chunk, std::span<const block_id> targets) {
  *open.next_block += chunk.blocks_size();
  open.blocks_read += chunk.blocks_size();
  ++open.reads_in_flight;
  parts_.links.read(open.peer, chunk.blocks(), targets,
                    [this, id](const absl::Status& status) { on_read(id, status); });
}

void kv_importer::on_read(sequence_id id, const absl::Status& status) {
  const auto found = imports_.find(id);
  if (found == imports_.end())
    return;
  if (!status.ok()) {
    compute_here(id, message_of(status));
    return;
  }
  --found->second.reads_in_flight;
  confirm_if_complete(id, found->second);
}

void kv_importer::confirm_if_complete(sequence_id id, const transfer& open) {
  if (open.record && open.reads_in_flight == 0)
    send_done(open.peer, id);
}

void kv_importer::on_closed(const pb::KvClosed& closed) {
  const auto id = closed.id();
  const auto found = imports_.find(id);
  if (found == imports_.end())
    return;
  const auto& open = found->second;
  if (closed.outcome() == pb::KvClosed::CANCELLED) {
    cancel(id);
    parts_.engine.remove(id);
    parts_.jobs.close(id);
  } else if (closed.outcome() == pb::KvClosed::HELD) {
    DYNAMO_ASSERT(open.record && open.reads_in_flight == 0);
    auto record = *open.record;
    record.set_prefill_worker(open.peer);
    record.set_transferred_blocks(open.blocks_read);
    const auto waited = parts_.context.now() - open.last_announced;
    record.set_transfer_ms(to_milliseconds(waited));
    parts_.routers.add_transfer(open.blocks_read * parts_.engine.limits().block_size, waited);
    parts_.engine.finish_import(id, record);
    imports_.erase(found);
  } else {
    compute_here(id, "the lease has lapsed, or it cannot compute the prompt");
  }
}

/// After a change of roles two workers may each hold blocks for the other's prompt, and lack the room to compute their
/// own. So such a transfer is kept alive by its progress alone.
bool kv_importer::may_be_awaited_by(replica_id peer) const {
  const auto& members = parts_.context.members();
  const auto& source = *members.find(peer);
  return members.find(parts_.context.id())->role() == pb::PREFILL ||
         (source.role() == pb::DECODE && source.state() != pb::Replica::DRAINING);
}

void kv_importer::on_renew(const pb::KvRenew& renewal) {
  for (const auto id : renewal.ids())
    if (const auto found = imports_.find(id); found != imports_.end() && !may_be_awaited_by(found->second.peer))
      found->second.expires = parts_.context.now() + parts_.lease;
}

void kv_importer::cancel(sequence_id id) {
  if (const auto entry = imports_.extract(id))
    send_done(entry.mapped().peer, id);
}

void kv_importer::tick() {
  const auto now = parts_.context.now();
  for (auto next = imports_.begin(); next != imports_.end();)
    if (const auto& [id, open] = *next++; open.expires <= now)
      compute_here(id, may_be_awaited_by(open.peer) ? "it has made no progress since a change of roles"
                                                    : "it has fallen silent");
  send_renewals(parts_.context, imports_);
}

void kv_importer::compute_here(sequence_id id, std::string_view reason) {
  spdlog::warn("computing a prompt here, since its KV cannot come from worker {}: {}", imports_.at(id).peer, reason);
  cancel(id);
  parts_.engine.abandon_import(id);
}

void kv_importer::send_done(replica_id peer, sequence_id id) {
  tell<pb::ToWorker>(parts_.context, peer, [id](auto& message) { message.set_kv_done(id); });
}

}  // namespace dynamo
