#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "base/status.hpp"
#include "transport/bulk.hpp"
#include "transport/proto/memory.pb.h"

namespace dynamo {

/// A UCX context and worker with one registered range. It and its links are for one thread at a time.
class ucx_worker {
public:
  /// A connection to one peer's range. Destroying it fails the reads in flight.
  class link {
  public:
    virtual ~link() = default;
    virtual bool broken() const = 0;
    virtual void read(std::span<const bulk_copy> copies, bulk_transport::completion done) = 0;
  };

  static absl::StatusOr<std::unique_ptr<ucx_worker>> create(std::span<std::byte> memory, const std::string& host);

  virtual ~ucx_worker() = default;

  /// Fills in the UCX fields.
  virtual absl::Status describe(pb::MemoryHandle& handle) const = 0;

  virtual absl::StatusOr<std::unique_ptr<link>> connect(const pb::MemoryHandle& peer) = 0;

  /// Serves peers and completes reads, then sleeps until there is more of that to do or `wake` is called.
  virtual void progress_and_wait() = 0;

  /// The one method that any thread may call.
  virtual void wake() = 0;
};

/// Merely loading UCX makes it catch SIGHUP, which then no longer ends the process. This undoes that.
void reclaim_sighup_from_ucx();

}  // namespace dynamo
