#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/status.hpp"
#include "base/types.hpp"
#include "transport/device_link.hpp"
#include "transport/proto/memory.pb.h"

namespace dynamo {

/// A run of bytes to copy, by offsets into the peer's registered ranges, laid end to end, and into our own. It lies
/// within one range on each side.
struct bulk_copy {
  std::size_t from = 0;
  std::size_t to = 0;
  std::size_t bytes = 0;
};

inline bool lies_within(std::size_t offset, std::size_t bytes, std::size_t size) {
  return offset <= size && bytes <= size - offset;
}

inline constexpr unsigned rank_shift = 53;

/// Names one rank of a replica to a transport. That of the first is the replica's own id.
constexpr replica_id rank_id(replica_id replica, int rank) {
  return replica + (static_cast<replica_id>(rank) << rank_shift);
}

/// A completion that must be called `parts` times, on any threads, and then calls `done` with the first error.
std::function<void(absl::Status)> join_completions(std::size_t parts, std::function<void(absl::Status)> done);

/// Moves bytes between registered ranges of memory, off the caller's thread. The reader starts every copy, so nobody
/// else decides when its memory is written.
class bulk_transport {
public:
  /// Called once no more of the read's bytes can land, whether it worked or not, on the transport's thread.
  using completion = std::function<void(absl::Status)>;

  virtual ~bulk_transport() = default;

  /// Lets one peer read our ranges, through a handle that is its alone. An earlier handle of that peer stops working.
  virtual absl::StatusOr<pb::MemoryHandle> add_reader(replica_id reader) = 0;

  /// Frees all that is kept for a reader. Until then, one that died or froze in mid-read may keep a thread busy.
  virtual void remove_reader(replica_id reader) = 0;

  virtual void add_peer(replica_id peer, const pb::MemoryHandle& memory) = 0;

  /// Aborts the peer's reads and forgets it.
  virtual void remove_peer(replica_id peer) = 0;

  virtual void read(replica_id peer, std::vector<bulk_copy> copies, completion done) = 0;

  /// Fails every read from a peer that has stalled. The next read connects again.
  virtual void abort_reads(replica_id peer) = 0;
};

/// Registers `ranges`, which must outlive the transport. A range may be empty, or read-only if no copy leads into it.
/// Registering makes no page resident, except that an RDMA device pins the first range.
///
/// A peer on this host is read directly if the kernel allows it, any other over UCX. `host` is our address in a
/// cluster; unless it is empty or loopback, peers on other hosts can read too. With `device`, the first range lies on
/// that GPU, which copies from any other that it can map.
absl::StatusOr<std::unique_ptr<bulk_transport>> make_bulk_transport(std::vector<std::span<std::byte>> ranges,
                                                                    const std::string& host = "",
                                                                    std::unique_ptr<device_link> device = nullptr);

inline absl::StatusOr<std::unique_ptr<bulk_transport>> make_bulk_transport(std::span<std::byte> memory,
                                                                           const std::string& host = "") {
  return make_bulk_transport(std::vector<std::span<std::byte>>{memory}, host);
}

}  // namespace dynamo
