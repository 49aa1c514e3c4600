#include "actors/router/index/block_page.hpp"

#include <bit>
#include <utility>

namespace dynamo {

void block_page::open_run(const worker_set& holders, std::size_t most) {
  blocks_.reserve(std::min<std::size_t>(capacity, std::bit_ceil(size() + most)));
  if (runs_.empty() || runs_.back().holders != holders)
    runs_.push_back({size(), size(), holders});
}

bool block_page::flip(std::size_t run_index, std::uint32_t begin, std::uint32_t end, std::uint32_t worker) {
  auto old = runs_.begin() + static_cast<std::ptrdiff_t>(run_index);
  auto holders = old->holders;
  holders.flip(worker);
  const bool die = holders.empty();
  if (die)
    live_ -= end - begin;

  const bool is_head = begin == old->begin;
  const bool is_tail = end == old->end;
  const bool joins_left = is_head && old != runs_.begin() && old[-1].holders == holders;
  const bool joins_right = is_tail && old + 1 != runs_.end() && old[1].holders == holders;
  if (joins_left && joins_right) {
    old[-1].end = old[1].end;
    runs_.erase(old, old + 2);
  } else if (joins_left || joins_right) {
    if (joins_left)
      old[-1].end = old->begin = end;
    else
      old[1].begin = old->end = begin;
    if (old->begin == old->end)
      runs_.erase(old);
  } else if (is_head && is_tail) {
    old->holders = std::move(holders);
  } else if (is_head) {
    old->begin = end;
    runs_.insert(old, {begin, end, std::move(holders)});
  } else {
    if (!is_tail)
      old = runs_.insert(old + 1, {end, old->end, old->holders}) - 1;
    old->end = begin;
    runs_.insert(old + 1, {begin, end, std::move(holders)});
  }
  if (runs_.capacity() > 8 + 4 * runs_.size())
    runs_.shrink_to_fit();
  return die;
}

std::size_t block_page::heap_bytes() const {
  auto bytes = blocks_.capacity() * sizeof(block_hash) + runs_.capacity() * sizeof(run);
  for (const auto& each : runs_)
    bytes += each.holders.heap_bytes();
  return bytes;
}

}  // namespace dynamo
