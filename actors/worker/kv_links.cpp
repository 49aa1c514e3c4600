#include "actors/worker/kv_links.hpp"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "transport/error.hpp"

namespace dynamo {

kv_links::kv_links(node_context& context, const home_thread& home, rank_transports& transport, block_pool& pool,
                   const executor_info& device, std::chrono::milliseconds stall_limit)
    : context_{context},
      home_{home},
      transport_{transport},
      pool_{pool},
      layout_{device.kv},
      map_{device.kv},
      stall_limit_{stall_limit} {
  *hello_.mutable_format() = format_of(device);
  for (const auto& layer : device.kv.layers) {
    auto& slice = *hello_.add_slices();
    slice.set_offset(layer.offset);
    slice.set_block_stride(layer.block_stride);
    slice.set_block_bytes(layer.block_bytes);
  }
}

kv_layout kv_links::layout_at(const pb::Replica& peer) const {
  auto layout = layout_;
  layout.spread = spread_of(peer);
  layout.blocks = std::max(static_cast<int>(peer.load().total_blocks()), layout.spread.data);
  return layout;
}

bool kv_links::busy() const {
  return std::ranges::any_of(sources_, [](const auto& entry) { return entry.second.reads_in_flight > 0; });
}

void kv_links::on_topology() {
  const auto& members = context_.members();
  const auto& self = *members.find(context_.id());
  if (self.role() == pb::PREFILL)
    for (const auto* peer : members.after(self))
      if (peer->role() == pb::DECODE && peer->model() == self.model())
        greet(peer->id());
  std::erase_if(greeted_, [&](const auto& entry) {
    if (members.has(entry.first))
      return false;
    transport_.remove_reader(entry.first);
    return true;
  });
  std::erase_if(sources_, [&](const auto& entry) {
    if (members.has(entry.first))
      return false;
    transport_.remove_peer(entry.first);
    return true;
  });
}

void kv_links::greet(replica_id peer) {
  if (!greeted_.try_emplace(peer).second)
    return;
  const auto memory =
      transport_.add_reader(peer, block_map{layout_at(*context_.members().find(peer))}.pairs_with(map_));
  if (!memory.ok()) {
    spdlog::warn("worker {} cannot read KV from here: {}", peer, message_of(memory.status()));
    greeted_[peer] = memory.status();
    return;
  }
  tell<pb::ToWorker>(context_, peer, [&](auto& message) {
    *message.mutable_kv_hello() = hello_;
    *message.mutable_kv_hello()->mutable_ways() = *memory;
  });
}

void kv_links::on_hello(replica_id from, const pb::KvHello& hello) {
  const auto* peer = context_.members().find(from);
  if (peer == nullptr)
    return;
  auto verdict = check_same_format(hello.format(), format());
  if (verdict.ok()) {
    auto layout = layout_at(*peer);
    DYNAMO_ASSERT(hello.slices_size() == std::ssize(layout.layers));
    for (auto layer = layout.layers.begin(); const auto& slice : hello.slices()) {
      layer->offset = slice.offset();
      layer++->block_stride = slice.block_stride();
    }
    const block_map theirs{layout};
    sources_.try_emplace(from, source{.map = theirs}).first->second.map = theirs;
    transport_.add_peer(from, hello.ways());
  } else {
    verdict = make_error(verdict.code(), "{} cannot send its KV to {}: {}", peer->node(),
                         context_.members().find(context_.id())->node(), message_of(verdict));
    // Expected while a reload rolls both nodes. A prefill worker that all refuse reports that itself.
    spdlog::info("{}", message_of(verdict));
  }
  tell<pb::ToWorker>(context_, from, [&](auto& message) { *message.mutable_kv_hello_reply() = to_proto(verdict); });
}

void kv_links::on_hello_reply(replica_id from, const pb::Error& reply) {
  if (const auto found = greeted_.find(from); found != greeted_.end())
    found->second = from_proto(reply);
}

std::optional<absl::Status> kv_links::handshake() const {
  absl::Status refusal;
  bool accepted = false;
  for (const auto& [peer, reply] : greeted_) {
    if (!reply)
      return std::nullopt;
    accepted = accepted || reply->ok();
    refusal.Update(*reply);
  }
  return accepted ? absl::OkStatus() : refusal;
}

void kv_links::read(replica_id peer, const google::protobuf::RepeatedField<block_id>& places,
                    std::span<const block_id> targets, std::function<void(const absl::Status&)> done) {
  // The read holds its blocks itself, so that nobody else gets one while a late byte could still land in it.
  auto& from = sources_.at(peer);
  rank_copies copies;
  for (int i = 0; i < places.size(); ++i) {
    pool_.retain(targets[i]);
    map_.add_copies(from.map, places[i], targets[i], copies);
  }
  if (from.reads_in_flight++ == 0)
    from.reads_due = context_.now() + stall_limit_;
  const auto finish = home_.bring([this, peer, held = std::vector<block_id>{targets.begin(), targets.end()},
                                   done = std::move(done)](const transfer_result& result) {
    pool_.release(held);
    if (const auto found = sources_.find(peer); found != sources_.end() && found->second.reads_in_flight > 0) {
      --found->second.reads_in_flight;
      found->second.reads_due = context_.now() + stall_limit_;
    }
    done(result.status);
  });
  transport_.read(peer, std::move(copies), [finish](absl::Status status) { finish({.status = std::move(status)}); });
}

void kv_links::tick() {
  const auto now = context_.now();
  for (auto& [peer, from] : sources_) {
    if (from.reads_in_flight > 0 && from.reads_due <= now) {
      from.reads_due = now + stall_limit_;
      transport_.abort_reads(peer);
    }
  }
}

}  // namespace dynamo
