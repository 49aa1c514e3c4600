#pragma once

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "engine/kv/block_chain.hpp"
#include "engine/kv/tiers/tier_set.hpp"
#include "support/environment.hpp"

namespace dynamo::test {

/// The tiers of a virtual graph's workers. Their bytes move when the graph gets round to it, not when they are asked.
class virtual_tiers {
public:
  using runner = std::function<void(std::function<void()>)>;
  using contents = absl::flat_hash_map<block_hash, std::vector<std::byte>>;

  /// `later` runs tasks in order.
  tier_set make(const pb::TierSettings& settings, executor& device, const runner& later) {
    const auto& kv = device.info().kv;
    tier_set tiers{.sizes = must(size_host_tier(settings, kv))};
    tiers.memory = must(map_pages(tiers.sizes.slots * tiers.sizes.block_bytes));
    const host_blocks blocks{tiers.host_memory(), tiers.sizes.block_bytes};
    tiers.host = std::make_unique<host>(host_copier{block_map{kv}, device.kv_memory(), blocks.memory}, later);
    if (settings.disk_bytes() > 0)
      tiers.disk = {std::make_unique<store>(*this, disks[disks.size()], blocks, later),
                    static_cast<int>(settings.disk_bytes() / blocks.block_bytes)};
    if (settings.object_bytes() > 0)
      tiers.object.medium = std::make_unique<store>(*this, bucket, blocks, later);
    return tiers;
  }

  /// While the stores are stalled, what they are asked to do waits.
  void set_stalled(bool stalled) {
    stalled_ = stalled;
    if (!stalled)
      for (const auto& task : std::exchange(backlog_, {}))
        task();
  }

  std::map<std::size_t, contents> disks;
  contents bucket;
  absl::Status fault;  ///< What the stores answer.

private:
  class host final : public block_medium {
  public:
    host(host_copier copier, runner later) : copier_{std::move(copier)}, later_{std::move(later)} {}

    void read(batch blocks, completion done) override {
      later_([this, blocks, done] { done(copier_.to_device(blocks)); });
    }
    void write(batch blocks, completion done) override {
      later_([this, blocks, done] { done(copier_.to_host(blocks)); });
    }

  private:
    host_copier copier_;
    runner later_;
  };

  class store final : public block_medium {
  public:
    store(virtual_tiers& owner, contents& held, host_blocks blocks, runner later)
        : owner_{owner}, held_{held}, blocks_{std::move(blocks)}, later_{std::move(later)} {}

    void read(batch blocks, completion done) override {
      serve(blocks, done, [this](const block_descriptor& block) {
        const auto found = held_.find(block.hash);
        if (found != held_.end())
          std::ranges::copy(found->second, slot(block).begin());
        return found != held_.end();
      });
    }
    void write(batch blocks, completion done) override {
      serve(blocks, done, [this](const block_descriptor& block) {
        held_[block.hash].assign(slot(block).begin(), slot(block).end());
        return true;
      });
    }
    void find(const block_chain& chain, const completion& done) override {
      batch blocks;
      for (const auto& hash : chain)
        blocks.push_back({hash});
      serve(blocks, done, [this](const block_descriptor& block) { return held_.contains(block.hash); });
    }
    void erase(const block_chain& hashes) override {
      for (const auto& hash : hashes)
        held_.erase(hash);
    }

  private:
    std::span<std::byte> slot(const block_descriptor& block) const {
      return blocks_.memory.subspan(block.here * blocks_.block_bytes, blocks_.block_bytes);
    }

    void serve(const batch& blocks, const completion& done, const std::function<bool(const block_descriptor&)>& act) {
      const auto task = [this, blocks, done, act] {
        transfer_result result{.status = owner_.fault};
        for (const auto& block : blocks) {
          if (result.status.ok() && !act(block))
            result.status = absl::NotFoundError("no such block");
          result.blocks += result.status.ok() ? 1 : 0;
        }
        done(result);
      };
      if (owner_.stalled_)
        owner_.backlog_.emplace_back([this, task] { later_(task); });
      else
        later_(task);
    }

    virtual_tiers& owner_;
    contents& held_;
    host_blocks blocks_;
    runner later_;
  };

  bool stalled_ = false;
  std::vector<std::function<void()>> backlog_;
};

}  // namespace dynamo::test
