#include "engine/kv/tiers/transport_medium.hpp"

#include <deque>
#include <mutex>
#include <optional>
#include <utility>

namespace dynamo {
namespace {

/// Makes writes end in the order in which they began.
class write_queue {
public:
  std::uint64_t add(block_medium::completion done) {
    const std::lock_guard lock{mutex_};
    writes_.push_back({std::move(done)});
    return ended_ + writes_.size() - 1;
  }

  void end(std::uint64_t write, transfer_result result) {
    const std::lock_guard lock{mutex_};
    writes_[write - ended_].result = std::move(result);
    for (; !writes_.empty() && writes_.front().result; ++ended_) {
      writes_.front().done(writes_.front().result.value_or(transfer_result{}));
      writes_.pop_front();
    }
  }

private:
  struct pending {
    block_medium::completion done;
    std::optional<transfer_result> result;
  };

  std::mutex mutex_;
  std::deque<pending> writes_;
  std::uint64_t ended_ = 0;
};

class transport_medium final : public block_medium {
public:
  transport_medium(replica_id self, block_map map, const rank_transports& transports)
      : self_{self}, map_{std::move(map)}, transports_{transports} {}

  void read(batch blocks, completion done) override { copy(blocks, /*down=*/false, std::move(done)); }

  void write(batch blocks, completion done) override {
    copy(blocks, /*down=*/true, std::bind_front(&write_queue::end, writes_, writes_->add(std::move(done))));
  }

private:
  void copy(const batch& blocks, bool down, completion done) const {
    rank_copies copies;
    for (const auto& block : blocks) {
      const auto slot = map_.place_of_slot(block.there);
      map_.add_copies(map_, down ? block.here : slot, down ? slot : block.here, copies);
    }
    transports_.read(self_, std::move(copies),
                     [count = static_cast<int>(blocks.size()), done = std::move(done)](const absl::Status& status) {
                       done({status.ok() ? count : 0, status});
                     });
  }

  replica_id self_;
  block_map map_;
  const rank_transports& transports_;
  std::shared_ptr<write_queue> writes_ = std::make_shared<write_queue>();
};

}  // namespace

absl::StatusOr<std::unique_ptr<block_medium>> make_transport_medium(replica_id self, const kv_layout& kv,
                                                                    rank_transports& transports) {
  block_map map{kv};
  auto pairs = map.pairs_with(map, /*to_host_tier=*/true);
  std::erase_if(pairs, [](rank_pair pair) { return pair.reader != 0 && pair.source != 0; });
  DYNAMO_ASSIGN_OR_RETURN(const auto ways, transports.add_reader(self, pairs));
  transports.add_peer(self, ways);
  return std::make_unique<transport_medium>(self, std::move(map), transports);
}

}  // namespace dynamo
