#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "engine/kv/block_map.hpp"
#include "transport/proto/messages.pb.h"

namespace dynamo {

/// The transports of all the ranks of a replica, as one. The calls are those of `bulk_transport`, for whole replicas.
class rank_transports {
public:
  using ways = google::protobuf::RepeatedPtrField<pb::KvWay>;

  explicit rank_transports(std::unique_ptr<bulk_transport> own,
                           std::vector<std::unique_ptr<bulk_transport>> followers = {})
      : all_{std::move(followers)} {
    all_.insert(all_.begin(), std::move(own));
  }

  bulk_transport& first() const { return *all_.front(); }

  absl::StatusOr<ways> add_reader(replica_id reader, std::span<const rank_pair> pairs);
  void remove_reader(replica_id reader);
  void add_peer(replica_id peer, const ways& given);
  void remove_peer(replica_id peer);
  void read(replica_id peer, rank_copies copies, const bulk_transport::completion& done) const;
  void abort_reads(replica_id peer);

private:
  std::vector<std::unique_ptr<bulk_transport>> all_;
  std::map<replica_id, std::vector<rank_pair>> readers_;
  std::map<replica_id, std::vector<rank_pair>> peers_;
};

}  // namespace dynamo
