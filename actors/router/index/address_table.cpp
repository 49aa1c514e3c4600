#include "actors/router/index/address_table.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <memory>
#include <new>
#include <utility>

#include "base/types.hpp"

namespace dynamo {
namespace {

constexpr std::size_t least_buckets = 64;

}  // namespace

address_table::address_table() : multiplier_{(random_id() << 32U ^ random_id()) | 1U} {
  resize(least_buckets);
}

address_table::~address_table() {
  ::munmap(buckets_.data(), buckets_.size_bytes());
}

void address_table::trim() {
  if (buckets_.size() > least_buckets && size_ < buckets_.size() * lanes / 8)
    resize(std::max(least_buckets, std::bit_ceil(size_ * 3 / lanes)));
}

void address_table::refill(position hole) {
  const auto mask = buckets_.size() - 1;
  for (auto at = after(hole.at);; at = after(at)) {
    const auto& next = buckets_[at];
    const auto* spilled = std::ranges::find_if(next.tags, [&](std::uint32_t tag) {
      return tag != no_tag && ((at - home_of(tag)) & mask) >= ((at - hole.at) & mask);
    });
    if (spilled != next.tags.end()) {
      const auto lane = static_cast<int>(spilled - next.tags.begin());
      buckets_[hole.at].set(hole.lane, *spilled, next.addresses[lane]);
      hole = {at, lane};
    }
    if (!next.is_full())
      break;
  }
  buckets_[hole.at].set(hole.lane, no_tag, nowhere);
}

void address_table::resize(std::size_t bucket_count) {
  const auto bytes = bucket_count * sizeof(bucket);
  void* memory = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED)
    throw std::bad_alloc{};
  // Probes land at random, so with small pages nearly each would miss the TLB.
  ::madvise(memory, bytes, MADV_HUGEPAGE);
  const auto old = std::exchange(buckets_, {static_cast<bucket*>(memory), bucket_count});
  std::ranges::uninitialized_fill(buckets_, bucket{});
  for (const auto& kept : old) {
    for (auto used = lanes_with(kept.tags, no_tag) ^ ((1U << lanes) - 1); used != 0; used &= used - 1)
      place(kept.tags[std::countr_zero(used)], kept.addresses[std::countr_zero(used)]);
  }
  if (!old.empty())
    ::munmap(old.data(), old.size_bytes());
}

}  // namespace dynamo
