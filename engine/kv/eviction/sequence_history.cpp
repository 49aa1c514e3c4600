#include "engine/kv/eviction/sequence_history.hpp"

#include <algorithm>
#include <bit>
#include <iterator>
#include <utility>

namespace dynamo {
namespace {

// A sequence counts half as much once this many have come after it.
constexpr float half_weight_rank = 4096;

constexpr float output_share_step = 1.0F / 32;
constexpr int many_sharers = 1 << (reuse_model::shared_traits - 1);

std::uint32_t key_of(const block_hash& hash) {
  return static_cast<std::uint32_t>(hash.low);
}

int octave_of(int count) {
  return static_cast<int>(std::bit_width(static_cast<unsigned>(count)));
}

/// Where to mark the blocks after `shared` up to `length`. Marks are dense at both ends, where chains tend to part,
/// and each new sharer of a prefix narrows down where it ends.
std::vector<int> mark_places(int shared, int surely_new_from, int length) {
  std::vector<int> places{shared, std::min(surely_new_from, length), length};
  for (int step = 1; step < length - shared; step *= 2)
    places.push_back(shared + step);
  for (int step = 1; step < length - shared; step *= 4)
    places.push_back(length - step);
  std::ranges::sort(places);
  places.erase(std::ranges::unique(places).begin(), places.end());
  std::erase(places, 0);
  return places;
}

}  // namespace

chain_claim sequence_history::arrive(std::span<const block_hash> chain, int boost, bool idle, std::uint64_t now) {
  if (chain.empty())
    return {.boost = boost};
  const int length = static_cast<int>(chain.size());
  const auto found = follow(chain, !idle, now);
  record added{.arrived = now,
               .last_used = now,
               .claim = {.boost = boost, .prompt_blocks = length},
               .sharers = found.sharers,
               .new_blocks = length - found.blocks,
               .surely_new_from = found.blocks_at_most + 1,
               .length = length};
  int maybe_shared = 0;
  if (found.with != nullptr && is_next_turn(found)) {
    found.with->continued = true;
    learn_of_output(found, length);
    added.claim.shared_blocks = maybe_shared = found.with->claim.shared_blocks;
    added.turn = found.with->turn + (idle ? 0 : 1);
    if (idle) {
      added.new_blocks = found.with->new_blocks;
      added.claim.boost = found.with->claim.boost;
    }
  } else if (found.with != nullptr) {
    added.claim.shared_blocks = found.blocks;
    maybe_shared = found.blocks_at_most;
    // A head that has grown by much is another one, whose sharers are only these two.
    if (2 * found.blocks > 3 * found.with->claim.shared_blocks)
      added.sharers = 1;
  }
  added.settled_blocks = added.claim.shared_blocks;
  added.head_settled = added.claim.shared_blocks == 0;
  classify(added, boost > 0 || idle);

  if (records_.size() == capacity)
    drop_oldest();
  const auto places = mark_places(added.claim.shared_blocks, added.surely_new_from, length);
  added.marks.reserve(places.size() + 1);
  for (const int blocks : places)
    add_mark(added, first_serial_ + static_cast<std::uint32_t>(records_.size()), chain, blocks);
  auto claim = added.claim;
  claim.shared_blocks = maybe_shared;
  records_.push_back(std::move(added));
  // A fit reads every record, so this keeps its cost for each sequence constant.
  if (++since_fit_ > records_.size() / 128)
    refit(now);
  return claim;
}

void sequence_history::depart(std::uint64_t arrived, std::span<const block_hash> chain, std::uint64_t now) {
  const auto found = std::ranges::lower_bound(records_, arrived, {}, &record::arrived);
  if (found == records_.end() || found->arrived != arrived)
    return;
  found->last_used = now;
  const int output = static_cast<int>(chain.size()) - found->length;
  if (output <= 0)
    return;
  const auto serial = first_serial_ + static_cast<std::uint32_t>(found - records_.begin());
  add_mark(*found, serial, chain, found->length + (output + 1) / 2);
  found->length += output;
}

/// Settles each record whose marks are in the chain.
sequence_history::match sequence_history::follow(std::span<const block_hash> chain, bool reused, std::uint64_t now) {
  match deepest;
  for (int blocks = 1; blocks <= std::ssize(chain); ++blocks) {
    const auto owner = owners_.find(key_of(chain[blocks - 1]));
    if (owner == owners_.end())
      continue;
    auto& earlier = records_[owner->second - first_serial_];
    const auto place = std::ranges::find(earlier.marks, blocks, &mark::blocks);
    if (place == earlier.marks.end() || place->key != owner->first)
      continue;  // Short keys collide.
    const int at_most = std::next(place) == earlier.marks.end() ? earlier.length : std::next(place)->blocks - 1;
    const bool is_head = blocks == earlier.claim.shared_blocks;
    deepest = {.with = &earlier,
               .blocks = blocks,
               .blocks_at_most = std::min(at_most, static_cast<int>(chain.size())),
               .sharers = is_head ? std::min(earlier.sharers + 1, many_sharers) : deepest.sharers};
    settle(earlier, blocks, reused, now);
  }
  return deepest;
}

/// A template may rewrite the end of the last prompt, so most of it is enough. But a chain that parts from it where
/// that one parted from another only shares a head with both.
bool sequence_history::is_next_turn(const match& found) {
  const auto& last = *found.with;
  const int prompt = last.claim.prompt_blocks;
  if (found.blocks > prompt)
    return true;
  if (last.continued || found.blocks == last.claim.shared_blocks)
    return false;
  const int rewritten = (prompt - last.claim.shared_blocks) / 4;
  return found.blocks == prompt || (found.blocks >= last.surely_new_from && found.blocks_at_most >= prompt - rewritten);
}

void sequence_history::learn_of_output(const match& found, int length) {
  const int last_mark = found.with->marks.back().blocks;
  if (last_mark > found.with->claim.prompt_blocks && last_mark <= length)
    output_share_ += output_share_step * ((found.blocks == last_mark ? 1.0F : 0.0F) - output_share_);
}

void sequence_history::settle(record& earlier, int blocks, bool reused, std::uint64_t now) {
  const auto& claim = earlier.claim;
  const auto bin = static_cast<std::uint8_t>(reuse_model::bin_of(now - earlier.last_used));
  auto& outcomes = earlier.outcomes;
  if (!std::exchange(earlier.head_settled, true))
    outcomes.push_back({claim.shared_class, bin, reused, 1});
  const int gained = std::min(blocks, claim.prompt_blocks) - earlier.settled_blocks;
  if (gained <= 0)
    return;
  earlier.settled_blocks += gained;
  if (outcomes.empty() || outcomes.back().which != claim.own_class || outcomes.back().bin != bin ||
      outcomes.back().reused != reused)
    outcomes.push_back({claim.own_class, bin, reused, 0});
  outcomes.back().share += static_cast<float>(gained) / static_cast<float>(claim.prompt_blocks - claim.shared_blocks);
}

void sequence_history::classify(record& added, bool hinted) {
  added.claim.shared_class = model_.refine(reuse_model::shared, std::max(octave_of(added.sharers) - 1, 0));
  const auto by_kind = model_.refine(reuse_model::own, (hinted ? 2 : 0) + (added.turn > 0 ? 1 : 0));
  const auto by_turn = model_.refine(by_kind, std::min(octave_of(added.turn), 4));
  added.claim.own_class = model_.refine(by_turn, std::min(octave_of(added.new_blocks) / 2, 6));
}

void sequence_history::add_mark(record& owner, std::uint32_t serial, std::span<const block_hash> chain, int blocks) {
  owner.marks.push_back({key_of(chain[blocks - 1]), blocks});
  owners_[owner.marks.back().key] = serial;
}

void sequence_history::drop_oldest() {
  for (const auto& each : records_.front().marks)
    if (const auto owner = owners_.find(each.key); owner != owners_.end() && owner->second == first_serial_)
      owners_.erase(owner);
  records_.pop_front();
  ++first_serial_;
}

void sequence_history::refit(std::uint64_t now) {
  auto rank = static_cast<float>(records_.size());
  for (const auto& each : records_) {
    const float weight = half_weight_rank / (half_weight_rank + --rank);
    for (const auto& [which, bin, reused, share] : each.outcomes)
      model_.observe(which, bin, reused, weight * share);
    const auto& claim = each.claim;
    const int bin = reuse_model::bin_of(now - each.last_used);
    if (!each.head_settled)
      model_.observe(claim.shared_class, bin, false, weight);
    if (const int open = claim.prompt_blocks - each.settled_blocks; open > 0)
      model_.observe(claim.own_class, bin, false,
                     weight * static_cast<float>(open) / static_cast<float>(claim.prompt_blocks - claim.shared_blocks));
  }
  model_.fit();
  since_fit_ = 0;
}

}  // namespace dynamo
