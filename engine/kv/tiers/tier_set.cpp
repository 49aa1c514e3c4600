#include "engine/kv/tiers/tier_set.hpp"

#include <algorithm>
#include <cstring>
#include <limits>
#include <utility>

#include "base/task_thread.hpp"
#include "base/units.hpp"

namespace dynamo {
namespace {

constexpr std::uint64_t staging_bytes = std::uint64_t{64} << 20U;
constexpr std::uint64_t least_staging_blocks = 32;
constexpr std::uint64_t most_batch_bytes = std::uint64_t{32} << 20U;
constexpr std::uint64_t most_batch_blocks = 256;

/// Two stores, each with a write and two reads under way, and some slots still being copied to the device.
constexpr std::uint64_t batches_at_once = 8;

class host_medium final : public block_medium {
public:
  explicit host_medium(host_copier copier) : copier_{std::move(copier)} {}

  void read(batch blocks, completion done) override {
    reader_.post([this, blocks = std::move(blocks), done = std::move(done)] { done(copier_.to_device(blocks)); });
  }

  void write(batch blocks, completion done) override {
    writer_.post([this, blocks = std::move(blocks), done = std::move(done)] { done(copier_.to_host(blocks)); });
  }

private:
  host_copier copier_;
  task_thread reader_;
  task_thread writer_;
};

}  // namespace

absl::StatusOr<host_sizes> size_host_tier(const pb::TierSettings& settings, const kv_layout& kv) {
  const std::uint64_t block_bytes = block_map{kv}.block_bytes();
  for (const auto& [key, bytes] : {std::pair{"a host_cache", settings.host_bytes()},
                                   {"a disk_cache", settings.disk_bytes()},
                                   {"an object_cache", settings.object_bytes()}})
    if (bytes > 0 && bytes < block_bytes)
      return invalid("{} of {} is too small for one block of {} tokens, which takes {}", key, format_bytes(bytes),
                     kv.block_size, format_bytes(block_bytes));

  const std::uint64_t cache = settings.host_bytes() / block_bytes;
  const std::uint64_t half = (cache > 0 ? cache : kv.blocks) / 2;
  const auto quota = settings.has_pin_bytes() ? settings.pin_bytes() / block_bytes : half;
  DYNAMO_ASSERT(cache == 0 || quota <= cache);
  const bool has_store = settings.disk_bytes() > 0 || settings.object_bytes() > 0;
  const auto staging = has_store ? std::max(staging_bytes / block_bytes, least_staging_blocks) : 0;
  const auto slots = cache > 0 ? cache : quota + staging;
  if (slots + kv.blocks > std::numeric_limits<block_id>::max())
    return invalid("{} of host memory for KV is more blocks than can be numbered", format_bytes(slots * block_bytes));
  const auto batch = std::min({most_batch_bytes / block_bytes, most_batch_blocks, (slots - quota) / batches_at_once});
  return host_sizes{.slots = static_cast<int>(slots),
                    .caches = cache > 0,
                    .pin_quota = static_cast<int>(quota),
                    .batch = std::max(static_cast<int>(batch), 1),
                    .block_bytes = block_bytes};
}

absl::StatusOr<tier_set> open_tiers(const pb::TierSettings& settings, const std::string& node, executor& device) {
  const auto& kv = device.info().kv;
  block_map map{kv};
  DYNAMO_ASSERT(map.device_bytes() == device.kv_memory().size());
  tier_set tiers;
  DYNAMO_ASSIGN_OR_RETURN(tiers.sizes, size_host_tier(settings, kv));
  if (const auto bytes = tiers.sizes.slots * map.block_bytes(); bytes > 0) {
    auto memory = map_pages(bytes);
    if (!memory.ok())
      return make_error(memory.status().code(), "a {} of {} is more memory than this host can provide",
                        tiers.sizes.caches ? "host_cache" : "pin_quota", format_bytes(bytes));
    tiers.memory = *std::move(memory);
    prefer_huge_pages(tiers.memory, bytes);
  }
  const host_blocks blocks{tiers.host_memory(), map.block_bytes(), format_of(device.info())};
  tiers.host = std::make_unique<host_medium>(host_copier{std::move(map), device.kv_memory(), blocks.memory});
  if (settings.disk_bytes() > 0) {
    DYNAMO_ASSIGN_OR_RETURN(tiers.disk, open_disk_store(settings, node, blocks));
  }
  if (settings.object_bytes() > 0) {
    DYNAMO_ASSIGN_OR_RETURN(tiers.object.medium, open_object_store(settings, blocks));
  }
  return tiers;
}

transfer_result host_copier::copy(const block_medium::batch& blocks, bool down) const {
  rank_copies pieces;
  for (const auto& block : blocks)
    map.add_copies(map, map.place_of_slot(block.there), block.here, pieces);
  for (const auto& piece : pieces[{}]) {
    auto* on_host = &slots[piece.from - map.device_bytes()];
    auto* on_device = &device[piece.to];
    std::memcpy(down ? on_host : on_device, down ? on_device : on_host, piece.bytes);
  }
  return {.blocks = static_cast<int>(blocks.size())};
}

}  // namespace dynamo
