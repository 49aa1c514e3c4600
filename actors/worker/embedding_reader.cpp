#include "actors/worker/embedding_reader.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

namespace dynamo {
namespace {

/// The copies that bring `bytes` of the offer, from `first` on, to `target`.
std::vector<bulk_copy> piece_of(const pb::EmbeddingOffer& offer, std::size_t first, std::size_t bytes,
                                std::size_t target) {
  std::vector<bulk_copy> copies;
  std::size_t start = 0;
  for (const auto& each : offer.extents()) {
    const auto from = std::max(start, first);
    if (const auto to = std::min<std::size_t>(start + each.bytes(), first + bytes); from < to)
      copies.push_back({.from = each.offset() + from - start, .to = target + from - first, .bytes = to - from});
    start += each.bytes();
  }
  return copies;
}

}  // namespace

void embedding_reader::on_hello(replica_id encoder, const pb::MemoryHandle& memory) {
  encoders_.insert(encoder);
  transport_.add_peer(encoder, memory);
}

void embedding_reader::on_topology() {
  std::erase_if(encoders_, [this](replica_id encoder) {
    if (context_.members().has(encoder))
      return false;
    transport_.remove_peer(encoder);
    return true;
  });
}

void embedding_reader::read(replica_id encoder, const pb::EmbeddingOffer& offer, std::size_t bytes, completion done) {
  reads_[offer.id()] = {.encoder = encoder, .offer = offer, .bytes = bytes, .done = std::move(done)};
  start_pieces();
}

void embedding_reader::start_pieces() {
  for (const auto& [id, open] : reads_) {
    const auto place = static_cast<std::size_t>(std::ranges::find(slots_, 0U, &slot::encoder) - slots_.begin());
    if (place == slots_.size())
      return;
    if (std::ranges::count(slots_, open.encoder, &slot::encoder) > 0)
      continue;
    slots_[place] = {open.encoder, context_.now() + stall_limit_};
    ++pieces_in_flight_;
    const auto bytes = std::min(open.bytes - open.bytes_read, landing_.memory ? landing_area::slot_bytes : open.bytes);
    const auto target = landing_.offset + place * landing_area::slot_bytes;
    transport_.read(open.encoder, piece_of(open.offer, open.bytes_read, bytes, target),
                    [this, post = home_.post, place, id = id, bytes](const absl::Status& status) {
                      post([this, place, id, bytes, status] { on_piece(place, id, bytes, status); });
                    });
  }
}

void embedding_reader::on_piece(std::size_t place, std::uint64_t id, std::size_t bytes, const absl::Status& status) {
  slots_[place] = {};
  --pieces_in_flight_;
  if (const auto found = reads_.find(id); found != reads_.end()) {
    auto& open = found->second;
    if (status.ok() && landing_.memory) {
      open.values.resize(open.bytes / sizeof(float));
      std::memcpy(&open.values[open.bytes_read / sizeof(float)], &landing_.range()[place * landing_area::slot_bytes],
                  bytes);
    }
    open.bytes_read += bytes;
    if (!status.ok() || open.bytes_read == open.bytes) {
      auto ended = std::move(reads_.extract(found).mapped());
      ended.done(status.ok() ? absl::StatusOr<std::vector<float>>{std::move(ended.values)} : status);
    }
  }
  start_pieces();
}

void embedding_reader::tick() {
  for (auto& each : slots_) {
    if (each.encoder != 0 && each.due <= context_.now()) {
      each.due = context_.now() + stall_limit_;
      transport_.abort_reads(each.encoder);
    }
  }
}

}  // namespace dynamo
