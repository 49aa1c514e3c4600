#pragma once

#include <array>
#include <chrono>
#include <functional>
#include <map>
#include <set>
#include <vector>

#include "actors/node.hpp"
#include "actors/worker/image_hardware.hpp"
#include "engine/kv/tiers/tier_parts.hpp"
#include "transport/bulk.hpp"
#include "transport/proto/embeddings.pb.h"

namespace dynamo {

/// Copies embeddings out of encoders' memory. A read holds a slot of the landing area only while a piece is in flight,
/// so reads cannot wait for each other for ever, and an encoder that stalls holds one slot.
class embedding_reader {
public:
  using completion = std::function<void(absl::StatusOr<std::vector<float>>)>;

  embedding_reader(node_context& context, const home_thread& home, bulk_transport& transport, landing_area landing,
                   std::chrono::milliseconds stall_limit)
      : context_{context},
        home_{home},
        transport_{transport},
        landing_{std::move(landing)},
        stall_limit_{stall_limit} {}

  bool busy() const { return pieces_in_flight_ > 0; }

  void on_hello(replica_id encoder, const pb::MemoryHandle& memory);
  void on_topology();

  /// `done` runs later, on the actor, unless the offer's id is cancelled first.
  void read(replica_id encoder, const pb::EmbeddingOffer& offer, std::size_t bytes, completion done);
  void cancel(std::uint64_t id) { reads_.erase(id); }

  /// Aborts the pieces that make no progress.
  void tick();

private:
  struct transfer {
    replica_id encoder = 0;
    pb::EmbeddingOffer offer;
    std::size_t bytes = 0;
    std::size_t bytes_read = 0;
    std::vector<float> values;
    completion done;
  };

  struct slot {
    replica_id encoder = 0;  // 0 if it is free. A late byte may land in it until its piece has ended.
    time_point due;
  };

  void start_pieces();
  void on_piece(std::size_t place, std::uint64_t id, std::size_t bytes, const absl::Status& status);

  node_context& context_;
  const home_thread& home_;
  bulk_transport& transport_;
  landing_area landing_;
  std::chrono::milliseconds stall_limit_;
  std::set<replica_id> encoders_;
  std::map<std::uint64_t, transfer> reads_;
  std::array<slot, landing_area::slots> slots_;
  int pieces_in_flight_ = 0;
};

}  // namespace dynamo
