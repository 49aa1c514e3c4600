#include "actors/router/block_feed.hpp"

#include "actors/worker_status.hpp"

namespace dynamo {
namespace {

constexpr std::chrono::seconds snapshot_patience{1};

std::optional<prefix_index::tier> indexed(pb::Tier tier) {
  switch (tier) {
    case pb::DEVICE:
      return prefix_index::tier::device;
    case pb::HOST:
      return prefix_index::tier::host;
    case pb::DISK:
      return prefix_index::tier::disk;
    default:
      return std::nullopt;
  }
}

}  // namespace

block_feed::outcome block_feed::apply(const pb::BlockEvents& batch, prefix_index& index, prefix_index::slot worker,
                                      time_point now) {
  // A batch with no events repeats the last number, which shows the loss of the batch that had it.
  const auto expected = applied_ + (batch.events().empty() ? 0 : 1);
  outcome result;
  if (batch.snapshot()) {
    if (batch.number() < applied_)
      return result;
    index.clear(worker);
    asked_.reset();
  } else if (asked_ || batch.number() > expected) {
    result.found_gap = !asked_;
    result.needs_snapshot = !asked_ || now - *asked_ >= snapshot_patience;
    if (result.found_gap)
      index.clear(worker);
    if (result.needs_snapshot)
      asked_ = now;
    return result;
  } else if (batch.number() < expected) {
    return result;
  }

  applied_ = batch.number();
  for (const auto& event : batch.events()) {
    const auto tier = indexed(event.tier());
    if (!tier)
      continue;
    const auto run = from_proto(event);
    if (run.stored)
      index.store(worker, run.hashes, *tier);
    else
      index.remove(worker, run.hashes, *tier);
    const auto count = batch.snapshot() ? 0 : run.hashes.size();
    (run.stored ? result.stored : result.removed) += count;
    result.stored_on_device += run.stored && event.tier() == pb::DEVICE ? count : 0;
  }
  return result;
}

}  // namespace dynamo
