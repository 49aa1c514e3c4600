#pragma once

#include <absl/container/flat_hash_map.h>

#include <cstdint>
#include <map>

#include "actors/topology.hpp"
#include "transport/proto/messages.pb.h"

namespace dynamo {

/// Names an encoder for each image: the one that it was sent to before, whose cache may have it, or else the one with
/// the least work.
class encoder_table {
public:
  /// It remembers at least this many images, and at most twice as many.
  static constexpr std::size_t images_remembered = 32768;

  void on_topology(const topology& members);

  /// False if the sender is no encoder.
  bool on_status(replica_id encoder, const pb::WorkerStatus& status);

  /// Fills in the job's encoders, unless none is ready, and books the new images on them.
  void assign(pb::Job& job, replica_id worker);

  /// The sequence will ask for no more than it has. An unknown id is ignored.
  void release(sequence_id id);

private:
  struct account {
    std::uint64_t reported = 0;
    std::map<sequence_id, std::uint64_t> unseen;  // Booked here, and not in `reported`.
    std::uint64_t unseen_tokens = 0;

    void forget(sequence_id id);
  };

  replica_id recall(std::uint64_t digest) const;
  void remember(std::uint64_t digest, replica_id encoder);

  topology members_;
  std::map<replica_id, account> accounts_;
  absl::flat_hash_map<std::uint64_t, replica_id> recent_;
  absl::flat_hash_map<std::uint64_t, replica_id> older_;
};

}  // namespace dynamo
