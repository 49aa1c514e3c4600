#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "engine/executor.hpp"
#include "engine/model/shard.hpp"
#include "kernels/backend.hpp"
#include "transport/proto/ranks.pb.h"
#include "transport/rank_mesh.hpp"

namespace dynamo {

/// Hands in a rank's card, and waits for those of all.
using roster_exchange = std::function<absl::StatusOr<pb::Roster>(pb::RankCard)>;

/// They must end before the back end that they were made for.
struct rank_communicators {
  std::shared_ptr<communicator> tensor;
  std::shared_ptr<communicator> data;
};

/// One rank's ties to the others of its replica. The first leads: it alone is an actor, and the rest obey its orders.
class rank_group {
public:
  /// `host` is as for `make_bulk_transport`.
  rank_group(const model_shard& shard, std::string host, roster_exchange exchange)
      : shard_{shard}, host_{std::move(host)}, exchange_{std::move(exchange)} {}

  /// Meets the other ranks. It fails unless all have the same `arithmetic`. `device` was made for `options`.
  absl::StatusOr<rank_communicators> join(backend& device, const executor_options& options,
                                          const std::string& arithmetic);

  /// The least of the numbers that the ranks offer. Only while they start.
  absl::StatusOr<std::uint64_t> least(std::uint64_t offer);

  const model_shard& shard() const { return shard_; }
  const std::string& host() const { return host_; }
  const std::vector<int>& pids() const { return pids_; }

  /// Such as "NCCL", or "UCX (tcp/eth0)".
  std::string describe_collectives() const;

  void send(int rank, const google::protobuf::MessageLite& message);
  void send_to_followers(const pb::ToRank& order);

  /// Returns the sender. For one thread at a time.
  absl::StatusOr<int> receive(google::protobuf::MessageLite& message);

  /// Ends whatever waits for another rank. Any thread may call this.
  void abort();

private:
  model_shard shard_;
  std::string host_;
  roster_exchange exchange_;
  std::unique_ptr<rank_mesh> orders_;
  std::vector<std::weak_ptr<communicator>> communicators_;
  std::vector<int> pids_;
  bool is_on_gpu_ = false;
};

}  // namespace dynamo
