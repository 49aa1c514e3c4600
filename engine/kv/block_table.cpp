#include "engine/kv/block_table.hpp"

#include <iterator>
#include <utility>

#include "base/status.hpp"

namespace dynamo {

std::span<const block_hash> block_table::reusable() const {
  if (computed_ % size_ != 0 || computed_ >= length())
    return {};
  return hashes().first((length() - 1) / size_).subspan(computed_ / size_);
}

void block_table::append(token_id token) {
  tokens_.push_back(token);
  hash_full_blocks();
}

void block_table::append(std::span<const token_id> more) {
  constexpr std::size_t room_for_output = 1024;
  tokens_.reserve(tokens_.size() + more.size() + (more.empty() ? 0 : room_for_output));
  tokens_.insert(tokens_.end(), more.begin(), more.end());
  hash_full_blocks();
}

void block_table::hash_full_blocks() {
  for (int first = static_cast<int>(hashes_.size()) * size_; first + size_ <= length(); first += size_)
    hashes_.push_back(
        hash_block(hashes_.empty() ? root_ : hashes_.back(), tokens().subspan(first, size_), first, images_));
}

void block_table::choose_group(absl::FunctionRef<int(int group)> spare) {
  DYNAMO_ASSERT(blocks_.empty());
  if (pool_.groups() == 1)
    return;
  // Every step waits for the fullest group, but a block that is computed costs more than one that is attended to.
  constexpr std::int64_t cost_of_computing = 4;
  std::vector<std::pair<bool, std::int64_t>> costs;
  for (int group = 0; group < pool_.groups(); ++group) {
    const auto cached = reusable().first(pool_.run_of(reusable(), group));
    const auto is_held = [&](const block_hash& hash) { return pool_.holders(pool_.find(hash, group).value()) > 0; };
    const bool lacks_room =
        missing_blocks() - std::ranges::count_if(cached, is_held) + spare(group) > pool_.available(group);
    costs.emplace_back(lacks_room,
                       cost_of_computing * (missing_blocks() - std::ssize(cached)) - pool_.available(group));
  }
  group_ = static_cast<int>(std::ranges::min_element(costs) - costs.begin());
}

void block_table::set_use(const block_use& use) {
  use_ = use;
  for (int index = 0; index < computed_ / size_; ++index)
    pool_.touch(hashes_[index], {use_, index});
}

int block_table::reuse_cached() {
  const int before = computed_;
  while (const auto* hash = block_under_way()) {
    const auto cached = pool_.acquire(*hash, group_);
    if (!cached)
      break;
    const int index = computed_ / size_;
    pool_.touch(*hash, {use_, index});
    if (index < std::ssize(blocks_))
      pool_.release(std::exchange(blocks_[index], *cached));
    else
      blocks_.push_back(*cached);
    computed_ = (index + 1) * size_;
  }
  return computed_ - before;
}

int block_table::cached_tokens() const {
  return pool_.run_of(reusable()) * size_;
}

void block_table::allocate_missing(int more) {
  while (missing_blocks(more) > 0)
    blocks_.push_back(pool_.allocate(group_));
}

void block_table::advance(int count) {
  DYNAMO_ASSERT(count >= 0 && computed_ + count <= length());
  for (int index = computed_ / size_; index < (computed_ + count) / size_; ++index)
    pool_.publish(blocks_[index], hashes_[index], {use_, index});
  computed_ += count;
}

void block_table::release() {
  pool_.release(blocks_);
  blocks_.clear();
  computed_ = 0;
}

}  // namespace dynamo
