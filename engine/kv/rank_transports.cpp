#include "engine/kv/rank_transports.hpp"

#include <utility>

namespace dynamo {

absl::StatusOr<rank_transports::ways> rank_transports::add_reader(replica_id reader, std::span<const rank_pair> pairs) {
  ways given;
  for (const auto pair : pairs) {
    readers_[reader].push_back(pair);
    auto& way = *given.Add();
    way.set_reader_rank(pair.reader);
    way.set_source_rank(pair.source);
    DYNAMO_ASSIGN_OR_RETURN(*way.mutable_memory(), all_[pair.source]->add_reader(rank_id(reader, pair.reader)));
  }
  return given;
}

void rank_transports::remove_reader(replica_id reader) {
  for (const auto pair : readers_[reader])
    all_[pair.source]->remove_reader(rank_id(reader, pair.reader));
  readers_.erase(reader);
}

void rank_transports::add_peer(replica_id peer, const ways& given) {
  auto& pairs = peers_[peer] = {};
  for (const auto& way : given) {
    if (way.reader_rank() >= all_.size())
      continue;
    const auto pair =
        pairs.emplace_back(rank_pair{static_cast<int>(way.reader_rank()), static_cast<int>(way.source_rank())});
    all_[pair.reader]->add_peer(rank_id(peer, pair.source), way.memory());
  }
}

void rank_transports::remove_peer(replica_id peer) {
  for (const auto pair : peers_[peer])
    all_[pair.reader]->remove_peer(rank_id(peer, pair.source));
  peers_.erase(peer);
}

void rank_transports::read(replica_id peer, rank_copies copies, const bulk_transport::completion& done) const {
  if (copies.empty())
    return done(absl::OkStatus());
  const auto part_done = copies.size() == 1 ? done : join_completions(copies.size(), done);
  for (auto& [pair, part] : copies)
    all_[pair.reader]->read(rank_id(peer, pair.source), std::move(part), part_done);
}

void rank_transports::abort_reads(replica_id peer) {
  if (const auto found = peers_.find(peer); found != peers_.end())
    for (const auto pair : found->second)
      all_[pair.reader]->abort_reads(rank_id(peer, pair.source));
}

}  // namespace dynamo
