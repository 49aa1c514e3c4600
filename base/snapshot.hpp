/// Prepared state that is built once, saved, and mapped by every later start on the host.
#pragma once

#include <absl/functional/function_ref.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "base/status.hpp"

namespace dynamo {

struct snapshot_id {
  std::string kind;           ///< Such as "tokenizer": up to 16 lower-case letters.
  std::uint32_t version = 1;  ///< Of the kind's manifest and payload.
  std::string name;           ///< Any text, such as a model's folder. A kind has one file for each name.
  std::string key;            ///< All that the content depends on. A file with another key or version is stale.
};

/// Copies share the bytes, which last as long as any copy, even if the file is replaced or removed.
struct snapshot {
  std::string_view manifest;
  std::span<const std::byte> payload;  ///< Starts on a page, and in the file on a huge page if it fills several.
  std::uint64_t payload_checksum = 0;  ///< As `checksum` gives it.
  std::filesystem::path file;          ///< Empty if the bytes are this process's own.
  bool restored = false;               ///< Was found, not built.
  std::shared_ptr<const std::byte> memory;
};

/// A snapshot while it is built.
class snapshot_draft {
public:
  /// Zeroed room to fill, which becomes the snapshot's payload at the same address. It is in the file if the disk has
  /// room for all of it, and otherwise, after one log line, in memory. A second call discards the first one's room.
  virtual absl::StatusOr<std::span<std::byte>> reserve(std::string_view manifest, std::size_t payload_bytes) = 0;

protected:
  ~snapshot_draft() = default;
};

/// A folder of snapshots, which any number of threads and processes may use at once.
class snapshot_store {
public:
  /// Must call `reserve` and fill what it gets, or fail.
  using builder = absl::FunctionRef<absl::Status(snapshot_draft&)>;

  /// Keeps nothing: each snapshot is built in memory.
  snapshot_store() = default;

  /// As the graph keys `snapshot` and `snapshot_dir` say. An empty `folder` stands for `default_snapshot_folder()`.
  snapshot_store(bool enabled, std::filesystem::path folder);

  /// Empty if it keeps nothing.
  const std::filesystem::path& folder() const { return folder_; }
  std::filesystem::path file_of(const snapshot_id& id) const;

  /// Maps the file, read-only and shared, and verifies all of it. Fails with kNotFound if there is none,
  /// kFailedPrecondition if it is stale and kDataLoss if it is damaged.
  absl::StatusOr<snapshot> open(const snapshot_id& id) const;

  /// Opens the snapshot, or else builds it and publishes it in one step. It fails only if `build` does: a stale or
  /// damaged file, or a folder that cannot be written, costs one log line.
  ///
  /// While another thread or process builds the same name, this waits and then opens the result. `gives_up`, if there
  /// is one, is asked every few milliseconds meanwhile. Once it says so, `build` runs after all, into memory.
  absl::StatusOr<snapshot> open_or_build(const snapshot_id& id, builder build,
                                         const std::function<bool()>& gives_up = {}) const;

  /// Removes the snapshots that nobody has opened for 30 days, and what killed builders left. Each build does this.
  void remove_unused() const;

private:
  std::filesystem::path folder_;
};

/// $DYNAMO_SNAPSHOT_DIR, or else dynamo/snapshots in $XDG_CACHE_HOME or ~/.cache. Empty if there is no home either.
std::filesystem::path default_snapshot_folder();

/// Text for a key that changes whenever the file does, without reading it: its size, inode and times. Follows links.
/// Take it before reading the file.
absl::StatusOr<std::string> file_identity(const std::filesystem::path& file);

}  // namespace dynamo
