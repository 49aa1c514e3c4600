/// The one way in which KV blocks move: between devices, host memory, files, an object store and other workers.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "base/status.hpp"
#include "base/types.hpp"
#include "transport/block_hash.hpp"

namespace dynamo {

struct block_descriptor {
  block_hash hash;
  block_id here = 0;   ///< In the memory that the medium was made for.
  block_id there = 0;  ///< In the medium, if it is memory too. The others go by the hash.
};

struct transfer_result {
  int blocks = 0;  ///< The batch's first so many have been dealt with. What the rest were read into holds any bits.
  absl::Status status;  ///< Why not the next: kNotFound for a plain miss, kDataLoss for damage, or else a fault.
};

/// A place that blocks are copied to and from, in batches. No call waits for it.
class block_medium {
public:
  using batch = std::vector<block_descriptor>;

  /// Called once, on any thread, when no more of the batch's bytes will be touched. Not called if the medium ends
  /// first.
  using completion = std::function<void(transfer_result)>;

  /// Waits only until its memory is no longer touched.
  virtual ~block_medium() = default;

  /// Reads do not wait for writes.
  virtual void read(batch blocks, completion done) = 0;

  /// A block can be read, by anyone, only once all of it has been written.
  virtual void write(batch blocks, completion done) = 0;

  /// Counts the leading blocks of a chain that it holds, for a medium that others fill too. The rest say "all".
  virtual void find(const std::vector<block_hash>& chain, const completion& done) {
    done({.blocks = static_cast<int>(chain.size())});
  }

  /// Frees the room of blocks that are not being read or written, before any later write begins.
  virtual void erase(const std::vector<block_hash>& /*blocks*/) {}
};

}  // namespace dynamo
