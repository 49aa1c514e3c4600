#pragma once

#include <chrono>
#include <functional>
#include <span>

#include "engine/kv/block_table.hpp"
#include "transport/proto/sequence.pb.h"

namespace dynamo {

/// Another worker that, as a router sees it, holds the first so many blocks of a prompt.
struct peer_hint {
  replica_id peer = 0;
  int blocks = 0;
};

/// What a scheduler asks of everything that stands behind its device's pool.
class cache_backing {
public:
  virtual ~cache_backing() = default;

  /// A sequence has come. Returns how many of its leading blocks need probably not be computed.
  virtual int on_arrival(std::span<const block_hash> chain, const peer_hint& hint) = 0;

  /// Starts to fill the next blocks of a table that has all of its blocks, if they can be had more cheaply than
  /// computed. Then it returns true and calls `done` later, in bounded time; until then the table is its own.
  virtual bool restore(block_table& table, const peer_hint& hint, std::function<void(pb::Restored)> done) = 0;

  /// Gives the table back at once. `done` is not called.
  virtual void cancel_restore(const block_table& table) = 0;

  /// Passes the table's whole, computed blocks down.
  virtual void keep(const block_table& table) = 0;

  /// How many blocks of the device nobody holds but such a copy. They are available again in a moment.
  virtual int blocks_held_for_copies() const = 0;

  /// Promises not to drop the first `blocks` of those, as far as the quota goes.
  virtual pb::Pin pin(const block_table& table, int blocks, std::chrono::milliseconds ttl) = 0;
};

}  // namespace dynamo
