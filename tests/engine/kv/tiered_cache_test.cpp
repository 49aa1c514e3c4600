#include "engine/kv/tiers/tiered_cache.hpp"

#include <condition_variable>
#include <deque>
#include <fstream>
#include <mutex>

#include "engine/echo_executor.hpp"
#include "engine/kv/eviction/policies.hpp"
#include "support/captured_log.hpp"
#include "support/environment.hpp"
#include "support/sequences.hpp"

namespace dynamo::test {
namespace {

namespace fs = std::filesystem;

constexpr int block_size = 4;
constexpr std::uint64_t block_bytes = 4096;
constexpr std::uint64_t file_bytes = 8192;  // With its header, in whole pages.

/// An echo device under other weights.
class relabelled final : public executor {
public:
  explicit relabelled(const std::string& weights) { info_.weights_fingerprint = weights; }

  const executor_info& info() const override { return info_; }
  std::span<std::byte> kv_memory() override { return device_->kv_memory(); }
  void launch(const batch_plan& plan, completion done) override { device_->launch(plan, std::move(done)); }

private:
  std::unique_ptr<executor> device_ =
      must(make_echo_executor({.kv_cache_bytes = 16 * block_bytes, .block_size = block_size}));
  executor_info info_ = device_->info();
};

/// One life of a worker's cache, on real threads and a real disk. A block's bytes follow from its hash.
class cache_rig {
public:
  cache_rig(const fs::path& folder, int host_blocks, int disk_blocks, const std::string& weights = "first")
      : device_{weights},
        cache{{.now = [] { return time_point{}; },
               .post =
                   [this](std::function<void()> task) {
                     const std::scoped_lock lock{mutex_};
                     tasks_.push_back(std::move(task));
                     wake_.notify_one();
                   },
               .post_after = [](auto&&...) {}},
              must(open_tiers(settings(folder, host_blocks, disk_blocks), "decode", device_)),
              {.device = pool, .policy = *policy_, .steps = steps_, .block_size = block_size}} {}

  std::unique_ptr<block_table> table_of(int blocks, token_id first = 0) {
    auto table = std::make_unique<block_table>(pool, block_size, block_hash{});
    for (const auto token : counting(blocks * block_size + 1, first))
      table->append(token);
    table->set_use(policy_->on_arrival(table->hashes(), {}, {}));
    table->reuse_cached();
    table->allocate_missing();
    return table;
  }

  std::span<std::byte> bytes_of(const block_table& table, int index) {
    return device_.kv_memory().subspan(table.blocks()[index] * block_bytes, block_bytes);
  }

  static std::vector<std::byte> content_of(const block_hash& hash) {
    std::mt19937_64 random{hash.low};
    std::vector<std::byte> bytes(block_bytes);
    std::ranges::generate(bytes, [&] { return static_cast<std::byte>(random()); });
    return bytes;
  }

  void compute(block_table& table, int blocks) {
    for (int index = table.computed_blocks(); index < blocks; ++index)
      std::ranges::copy(content_of(table.hashes()[index]), bytes_of(table, index).begin());
    table.advance(blocks * block_size - table.computed());
  }

  /// Computes a chain and waits until the disk has it.
  void store(int blocks, token_id first = 0) {
    const auto table = table_of(blocks, first);
    compute(*table, blocks);
    cache.keep(*table);
    run_until([&] { return disk().run_of(table->hashes()) == blocks && disk().used() == 0; });
  }

  /// Empties the device, restores the chain, and returns how many blocks came. Each must be exact.
  int restore(int blocks, token_id first = 0) {
    while (pool.cached() > 0)
      pool.evict();
    std::ranges::fill(device_.kv_memory(), std::byte{});
    const auto table = table_of(blocks, first);
    bool over = false;
    if (cache.restore(*table, {}, [&](const pb::Restored& /*record*/) { over = true; }))
      run_until([&] { return over; });
    for (int index = 0; index < table->computed_blocks(); ++index)
      CHECK(std::ranges::equal(bytes_of(*table, index), content_of(table->hashes()[index])));
    return table->computed_blocks();
  }

  void run_until(const std::function<bool()>& condition) {
    while (!condition()) {
      std::unique_lock lock{mutex_};
      REQUIRE(wake_.wait_for(lock, std::chrono::minutes{1}, [this] { return !tasks_.empty(); }));
      const auto task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
    }
  }

  const block_pool& disk() { return *cache.pools().at(2).second; }

private:
  static pb::TierSettings settings(const fs::path& folder, int host_blocks, int disk_blocks) {
    pb::TierSettings chosen;
    chosen.set_host_bytes(host_blocks * block_bytes);
    chosen.set_disk_bytes(disk_blocks * file_bytes);
    chosen.set_disk_dir(folder.string());
    return chosen;
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::function<void()>> tasks_;
  std::unique_ptr<eviction_policy> policy_ = make_eviction_policy(pb::LRU, block_size);
  step_fit steps_;
  relabelled device_;

public:
  block_pool pool{16, *policy_};
  tiered_cache cache;
};

std::vector<fs::path> block_files(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const auto& entry : fs::recursive_directory_iterator{folder})
    if (entry.is_regular_file() && entry.file_size() >= block_bytes)
      files.push_back(entry.path());
  return files;
}

}  // namespace

TEST_CASE("copy race: only finished blocks are copied, nobody gets them meanwhile, and they show once they are there") {
  const scratch_folder folder;
  cache_rig rig{folder.path(), 32, 0};
  auto table = rig.table_of(8);
  rig.compute(*table, 5);
  table->advance(2);  // The sixth block is still being written.
  rig.cache.keep(*table);
  table.reset();
  CHECK(rig.pool.used() == 5);
  CHECK(rig.cache.host_pool().stored() == 0);
  rig.run_until([&] { return rig.pool.used() == 0; });
  CHECK(rig.restore(8) == 5);
}

TEST_CASE("pin leak: a lookup that loads nothing, or is cancelled, leaves nothing held") {
  const scratch_folder folder;
  cache_rig rig{folder.path(), 32, 32};
  rig.store(8);
  const auto never = [](const pb::Restored& /*record*/) { FAIL("called back"); };
  auto table = rig.table_of(8);
  CHECK(rig.cache.on_arrival(table->hashes(), {}) == 8);
  CHECK(!rig.cache.restore(*table, {}, never));
  CHECK(rig.cache.host_pool().used() == 0);

  table.reset();
  while (rig.pool.cached() > 0)
    rig.pool.evict();
  table = rig.table_of(8);
  REQUIRE(rig.cache.restore(*table, {}, never));
  rig.cache.cancel_restore(*table);
  table.reset();
  CHECK(rig.pool.used() == 8);
  rig.run_until([&] { return rig.pool.used() == 0; });
  CHECK(rig.cache.host_pool().used() == 0);
}

TEST_CASE("restart with a full directory: the newest blocks are found again, and the cap holds across runs") {
  const scratch_folder folder;
  token_id first = 0;
  for (int run = 0; run < 4; ++run) {
    cache_rig rig{folder.path(), 0, 20};
    if (run > 0)
      CHECK(rig.restore(8, first) == 8);
    for (int chain = 0; chain < 3; ++chain)
      rig.store(8, first += 1000);
    CHECK(block_files(folder.path()).size() == 20);
  }
}

TEST_CASE("changed weights: the same hashes in the same directory are a miss") {
  const scratch_folder folder;
  cache_rig{folder.path(), 0, 20}.store(8);
  CHECK(cache_rig{folder.path(), 0, 20}.restore(8) == 8);
  CHECK(cache_rig{folder.path(), 0, 20, "second"}.restore(8) == 0);
}

TEST_CASE("damaged file: the blocks before it are restored, the rest are written again, and the log has one line") {
  const scratch_folder folder;
  cache_rig{folder.path(), 0, 20}.store(5);
  const auto head = block_files(folder.path());
  cache_rig{folder.path(), 0, 20}.store(8);
  for (const auto& file : block_files(folder.path()))
    if (std::ranges::count(head, file) == 0)
      fs::resize_file(file, block_bytes);

  const captured_log log{log_format::text, spdlog::level::warn};
  {
    cache_rig rig{folder.path(), 0, 20};
    CHECK(rig.restore(8) == 5);
    CHECK(rig.restore(8) == 5);
    rig.store(8);
  }
  CHECK(cache_rig{folder.path(), 0, 20}.restore(8) == 8);
  CHECK(log.lines().size() == 1);
  CHECK(log.count("damaged") == 1);
}

TEST_CASE("a size that holds no block is refused by name") {
  const auto kv = relabelled{"any"}.info().kv;
  pb::TierSettings settings;
  settings.set_disk_bytes(100);
  CHECK(fails_with(size_host_tier(settings, kv).status(), "disk_cache of 100"));
}

}  // namespace dynamo::test
