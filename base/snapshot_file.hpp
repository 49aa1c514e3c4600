/// The bytes of one snapshot, as docs/stored-formats.md lays them out. `snapshot_store` decides where and when.
#pragma once

#include "base/pages.hpp"
#include "base/snapshot.hpp"

namespace dynamo {

/// Maps and verifies a file, with the errors of `snapshot_store::open`.
absl::StatusOr<snapshot> read_snapshot_file(int file, const snapshot_id& id);

/// Whether the file starts as a snapshot of any version does.
bool is_snapshot_file(int file);

/// A writable mapping with all but the payload and the checksums in place.
class snapshot_image {
public:
  /// Replaces what `file` holds. The disk's space is taken at once, so that writing to the payload cannot fail.
  static absl::StatusOr<snapshot_image> in_file(int file, const snapshot_id& id, std::string_view manifest,
                                                std::size_t payload_bytes);
  static absl::StatusOr<snapshot_image> in_memory(const snapshot_id& id, std::string_view manifest,
                                                  std::size_t payload_bytes);

  std::span<std::byte> payload() const;

  /// Adds the checksums and makes the mapping read-only.
  snapshot seal() &&;

private:
  explicit snapshot_image(memory_block memory) : memory_{std::move(memory)} {}

  memory_block memory_;
};

}  // namespace dynamo
