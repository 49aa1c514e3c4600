#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/status.hpp"
#include "transport/bulk.hpp"
#include "transport/proto/memory.pb.h"
#include "transport/proto/ucx.pb.h"
#include "transport/ranges.hpp"

namespace dynamo {

/// Our end of the reads between one reader and one source. For one thread at a time.
///
/// Each is a whole UCX worker, since nothing less can be cleaned up after a peer. A source answers through an endpoint
/// that UCX makes and hides, and over shared memory all of a worker's peers write to one queue, which stops for good if
/// one dies halfway through an entry.
class ucx_channel {
public:
  /// Fails the reads in flight, and frees all that was kept for the peer, without a word from it.
  virtual ~ucx_channel() = default;

  /// At the source. Fills in the UCX fields.
  virtual absl::Status describe(pb::MemoryHandle& handle, pb::SourceAddress& ways) const = 0;

  /// At the reader. Connects if need be. Calls `done`, now or later, unless it returns an error.
  virtual absl::Status read(const pb::MemoryHandle& source, const pb::SourceAddress& ways,
                            std::span<const bulk_copy> copies, const bulk_transport::completion& done) = 0;

  /// At the reader, after a read: the transport and device, as "tcp/eth0".
  virtual std::string lane() const = 0;

  /// Likewise: whether a GPU's memory is read by RDMA, with no help from the source.
  virtual bool gets_into_device() const = 0;

  /// Fails the reads in flight.
  virtual void disconnect() = 0;

  /// Serves the peer and completes reads for a moment. True if there is no more to do until `events` is readable.
  virtual bool advance() = 0;

  virtual int events() const = 0;
};

struct ucx_memory;

/// UCX over some ranges of memory. It must outlive its channels.
class ucx_context {
public:
  static absl::StatusOr<std::unique_ptr<ucx_context>> create(const memory_ranges& memory, const std::string& host);

  virtual ~ucx_context() = default;

  /// Any thread may call this.
  virtual absl::StatusOr<std::unique_ptr<ucx_channel>> open_channel() const = 0;

  virtual const ucx_memory& shared() const = 0;
};

struct ucx_facts {
  std::string version;
  std::vector<std::string> transports;  ///< Those that it would use, as "tcp/eth0".
  bool reaches_device = false;
};

absl::StatusOr<ucx_facts> survey_ucx(const std::string& host);

/// Merely loading UCX makes it catch SIGHUP, which then no longer ends the process. This undoes that.
void reclaim_sighup_from_ucx();

}  // namespace dynamo
