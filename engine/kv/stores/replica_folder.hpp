#pragma once

#include <filesystem>
#include <stop_token>
#include <string>
#include <vector>

#include "base/status.hpp"
#include "base/unique_fd.hpp"
#include "transport/block_hash.hpp"

namespace dynamo {

/// The file that a block is written to before it gets its name. A folder has one writer, so one name will do.
constexpr const char* unfinished_block_name = "unfinished";

/// A folder under `disk_cache_dir` that no other replica can take while this lives. A default one is no folder,
/// and holds no blocks. Errors for a full disk are kResourceExhausted.
class replica_folder {
public:
  struct request {
    std::filesystem::path root;
    std::string node;
    std::string format_folder;
  };

  /// Prefers the node's folders that hold the format, and of those the one last used. Makes one if none is free.
  static absl::StatusOr<replica_folder> take(const request& wanted);

  /// One that holds no blocks.
  static absl::StatusOr<replica_folder> make(const request& wanted);

  /// The folder of the format, open. It stays ours even if another takes its name.
  int blocks() const { return blocks_.get(); }
  const std::filesystem::path& blocks_path() const { return blocks_path_; }

  /// Least recently used first.
  std::vector<block_hash> list() const;

  /// Keeps the folder from being taken for abandoned once its replica has ended.
  void mark_used() const;

  /// Deletes an unfinished block, the blocks of other formats, and the abandoned folders of any node.
  void tidy(const std::stop_token& stop) const;

private:
  static absl::StatusOr<replica_folder> enter(unique_fd lock, std::filesystem::path blocks_path);

  unique_fd lock_;
  unique_fd blocks_;
  std::filesystem::path blocks_path_;
};

}  // namespace dynamo
