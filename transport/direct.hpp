/// Reads that need nothing of the source but its memory: memcpy in one process, process_vm_readv between two, and
/// copies by our GPU from one that it has mapped.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "base/status.hpp"
#include "transport/bulk.hpp"
#include "transport/proto/ucx.pb.h"
#include "transport/ranges.hpp"
#include "transport/staged_copies.hpp"

namespace dynamo {

struct direct_seal;

/// At the source. One reader's direct reads work for as long as this lives.
class direct_grant {
public:
  direct_grant();
  direct_grant(const direct_grant&) = delete;
  direct_grant& operator=(const direct_grant&) = delete;
  /// After this the memory may be freed: a copy in this process has ended, and one in another will fail.
  ~direct_grant();

  void describe(pb::MemoryHandle& handle, pb::SourceAddress& ways) const;

private:
  std::uint64_t region_ = random_id();
  std::shared_ptr<direct_seal> seal_;
};

/// At the reader: its direct reads from one source, in order. For one thread.
class direct_reader {
public:
  /// With `mapped`, which is the source's first range, it reads that range alone.
  direct_reader(const pb::MemoryHandle& source, const pb::SourceAddress& ways, memory_ranges theirs, memory_ranges ours,
                std::shared_ptr<std::byte> mapped = nullptr);
  direct_reader(const direct_reader&) = delete;
  direct_reader& operator=(const direct_reader&) = delete;
  ~direct_reader() { abort(); }

  bool in_this_process() const { return local_seal_ != nullptr; }

  /// An error says why the source cannot be read directly.
  absl::Status probe() const;

  /// Every copy must lie within the ranges.
  void read(std::vector<bulk_copy> copies, bulk_transport::completion done);

  bool busy() const { return !reads_.empty(); }

  /// Copies for about a millisecond, so that a long read holds up neither its abort nor other peers. An error has
  /// failed one read; after kPermissionDenied no other will work.
  absl::Status advance();

  /// Fails the reads in flight.
  void abort();

private:
  struct pending_read {
    std::vector<bulk_copy> copies;  ///< Each shrinks as it is done.
    std::size_t next = 0;
    bulk_transport::completion done;
  };

  bool shares_pids() const;
  absl::Status copy_turn(std::span<const bulk_copy> copies);
  absl::Status copy_addressable(std::span<const bulk_copy> copies) const;
  absl::Status copy_across(std::span<const device_copy> copies) const;
  void finish_first(const absl::Status& status);

  std::uint64_t region_;
  pb::SourceProcess process_;
  std::shared_ptr<direct_seal> local_seal_;
  memory_ranges theirs_;
  memory_ranges ours_;
  std::shared_ptr<std::byte> mapped_;
  bool can_see_seal_ = false;
  staged_copies staged_;
  std::deque<pending_read> reads_;
};

}  // namespace dynamo
