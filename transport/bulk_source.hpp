#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transport/direct.hpp"
#include "transport/ucx.hpp"

namespace dynamo {

/// A channel, and whether it is waiting for an event.
struct watched_channel {
  std::shared_ptr<ucx_channel> ucx;
  bool asleep = false;

  ucx_channel& use() {
    asleep = false;
    return *ucx;
  }
};

/// A peer that a transport reads from. The first read from its host memory, and the first from its GPU, choose their
/// paths, and until then nothing is open.
class bulk_source {
public:
  bulk_source(replica_id id, pb::MemoryHandle handle, const memory_ranges& ours, const ucx_context& ucx,
              bool cross_memory);

  /// Calls `done`, now or later.
  void read(const std::vector<bulk_copy>& copies, const bulk_transport::completion& done);

  void abort_reads();

  /// Gives direct reads a turn. True if they want another.
  bool advance_direct();

  watched_channel& channel() { return channel_; }

private:
  /// The way to one kind of the peer's memory.
  struct path {
    std::unique_ptr<direct_reader> direct;
    absl::Status obstacle;  // To direct reads.
    bool has_logged_lane = false;
  };

  absl::Status read_by(path& way, const std::vector<bulk_copy>& copies, const bulk_transport::completion& done);
  absl::Status open_direct();
  absl::Status open_mapping();

  std::string name_;
  pb::MemoryHandle handle_;
  pb::SourceAddress ways_;
  memory_ranges theirs_;
  const memory_ranges& ours_;
  const ucx_context& ucx_;
  bool cross_memory_;
  path to_host_;
  path to_device_;
  watched_channel channel_;
};

}  // namespace dynamo
