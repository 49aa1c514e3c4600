#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

#include "transport/block_hash.hpp"

namespace dynamo {

/// Maps blocks to 32-bit addresses. An entry keeps 32 bits of its block and not the block itself, which the caller has
/// at the address. A bucket is one cache line, and spills into the next when it is full. Erasing leaves no tombstone.
class address_table {
public:
  using address = std::uint32_t;
  static constexpr address nowhere = ~address{0};

  address_table();
  address_table(const address_table&) = delete;
  address_table& operator=(const address_table&) = delete;
  ~address_table();

  // Left to itself, GCC finds that this function has no effect and drops the calls.
  [[gnu::always_inline]] void prefetch(const block_hash& block) const {
    __builtin_prefetch(&buckets_[home_of(tag_of(block))]);
  }

  /// The address of the block, or `nowhere`. `block_at` gives the block at an address.
  template <class Reader>
  address find(const block_hash& block, const Reader& block_at) const {
    const auto tag = tag_of(block);
    for (auto at = home_of(tag);; at = after(at)) {
      const auto& here = buckets_[at];
      for (auto alike = lanes_with(here.tags, tag); alike != 0; alike &= alike - 1) {
        if (const auto where = here.addresses[std::countr_zero(alike)]; block_at(where) == block)
          return where;
      }
      if (!here.is_full())
        return nowhere;
    }
  }

  /// For a block that is absent.
  void insert(const block_hash& block, address where) {
    if (++size_ > buckets_.size() * lanes / 2)
      resize(buckets_.size() * 2);
    place(tag_of(block), where);
  }

  void move(const block_hash& block, address from, address to) {
    const auto [at, lane] = position_of(block, from);
    buckets_[at].addresses[lane] = to;
  }

  void erase(const block_hash& block, address where) {
    const auto hole = position_of(block, where);
    if (buckets_[hole.at].is_full())
      refill(hole);
    else
      buckets_[hole.at].set(hole.lane, no_tag, nowhere);
    --size_;
  }

  /// Gives memory back if most of the table is empty.
  void trim();

  std::size_t size() const { return size_; }
  std::size_t heap_bytes() const { return buckets_.size_bytes(); }

private:
  static constexpr int lanes = 8;
  static constexpr std::uint32_t no_tag = 0;
  using row = std::array<std::uint32_t, lanes>;

  /// A bit for each lane that holds the value. It has no branch, as none could be predicted.
  static unsigned lanes_with(const row& values, std::uint32_t value) {
    using quad [[gnu::vector_size(16)]] = std::uint32_t;
    const auto [left, right] = std::bit_cast<std::array<quad, 2>>(values);
    const quad bits = ((left == value) & quad{1, 2, 4, 8}) | ((right == value) & quad{16, 32, 64, 128});
    const auto [low, high] = std::bit_cast<std::array<std::uint64_t, 2>>(bits);
    return static_cast<unsigned>(low | high | (low | high) >> 32U);
  }

  struct bucket {
    row tags{};
    row addresses{nowhere, nowhere, nowhere, nowhere, nowhere, nowhere, nowhere, nowhere};

    bool is_full() const { return lanes_with(tags, no_tag) == 0; }

    void set(int lane, std::uint32_t tag, address where) {
      tags[lane] = tag;
      addresses[lane] = where;
    }
  };

  struct position {
    std::size_t at = 0;
    int lane = 0;
  };

  std::uint32_t tag_of(const block_hash& block) const {
    return static_cast<std::uint32_t>((block.low ^ std::rotl(block.high, 32)) * multiplier_ >> 32U) | 1U;
  }

  /// In the order of the tags, so that resizing reads and writes memory in sequence.
  std::size_t home_of(std::uint32_t tag) const { return tag * buckets_.size() >> 32U; }

  std::size_t after(std::size_t at) const { return (at + 1) & (buckets_.size() - 1); }

  position position_of(const block_hash& block, address where) const {
    for (auto at = home_of(tag_of(block));; at = after(at)) {
      if (const auto found = lanes_with(buckets_[at].addresses, where); found != 0)
        return {at, std::countr_zero(found)};
    }
  }

  void place(std::uint32_t tag, address where) {
    auto at = home_of(tag);
    while (buckets_[at].is_full())
      at = after(at);
    buckets_[at].set(std::countr_zero(lanes_with(buckets_[at].tags, no_tag)), tag, where);
  }

  /// Erases from a full bucket, and pulls back what had spilled past it.
  void refill(position hole);

  void resize(std::size_t bucket_count);

  std::uint64_t multiplier_;   // Random, so that clients cannot choose prompts that crowd one spot.
  std::span<bucket> buckets_;  // Owned. A power of two.
  std::size_t size_ = 0;
};

}  // namespace dynamo
