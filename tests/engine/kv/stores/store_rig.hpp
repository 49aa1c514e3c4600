#pragma once

#include <algorithm>
#include <future>
#include <random>
#include <vector>

#include "engine/kv/stores/stores.hpp"
#include "support/environment.hpp"

namespace dynamo::test {

/// Host memory for a store, whose slot n is for block n. A block's hash and bytes follow from its number.
class store_rig {
public:
  explicit store_rig(int slots = 32, std::size_t block_bytes = 5000)
      : memory_(static_cast<std::size_t>(slots) * block_bytes), blocks{memory_, block_bytes} {
    blocks.format.set_weights("weights");
    blocks.format.set_dtype("f16");
    blocks.format.set_layout("layout");
    blocks.format.set_block_size(16);
  }
  store_rig(const store_rig&) = delete;
  store_rig& operator=(const store_rig&) = delete;
  ~store_rig() = default;

  static block_hash hash_of(int block) { return {.low = static_cast<std::uint64_t>(block) * 7919 % 10007, .high = 1}; }

  /// Of the blocks from `first` up to `end`.
  static std::vector<block_hash> hashes(int first, int end) {
    std::vector<block_hash> chain;
    for (int block = first; block < end; ++block)
      chain.push_back(hash_of(block));
    return chain;
  }

  static block_medium::batch batch_of(int first, int end) {
    block_medium::batch batch;
    for (int block = first; block < end; ++block)
      batch.push_back({.hash = hash_of(block), .here = block});
    return batch;
  }

  /// Passes a completion to `start`, and waits for it.
  static transfer_result await(const std::function<void(block_medium::completion)>& start) {
    const auto result = std::make_shared<std::promise<transfer_result>>();
    start([result](transfer_result ended) { result->set_value(std::move(ended)); });
    return result->get_future().get();
  }

  static transfer_result find(block_medium& store, int first, int end) {
    return await([&](const auto& done) { store.find(hashes(first, end), done); });
  }

  transfer_result write(block_medium& store, int first, int end) const {
    for (int block = first; block < end; ++block)
      std::ranges::copy(content_of(block), slot(block).begin());
    return await([&](const auto& done) { store.write(batch_of(first, end), done); });
  }

  /// Also checks the bytes of each block that is said to be read.
  transfer_result read(block_medium& store, int first, int end) const {
    for (int block = first; block < end; ++block)
      std::ranges::fill(slot(block), std::byte{});
    auto result = await([&](const auto& done) { store.read(batch_of(first, end), done); });
    for (int block = first; block < first + result.blocks; ++block)
      CHECK(std::ranges::equal(slot(block), content_of(block)));
    CHECK(result.status.ok() == (result.blocks == end - first));
    return result;
  }

  std::span<std::byte> slot(int block) const {
    return blocks.memory.subspan(static_cast<std::size_t>(block) * blocks.block_bytes, blocks.block_bytes);
  }

private:
  std::vector<std::byte> content_of(int block) const {
    std::minstd_rand random{static_cast<unsigned>(block) + 1};
    std::vector<std::byte> content(blocks.block_bytes);
    std::ranges::generate(content, [&] { return static_cast<std::byte>(random()); });
    return content;
  }

  std::vector<std::byte> memory_;

public:
  host_blocks blocks;
};

}  // namespace dynamo::test
