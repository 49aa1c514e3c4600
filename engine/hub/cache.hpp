#pragma once

#include <filesystem>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.hpp"
#include "base/unique_fd.hpp"

namespace dynamo::hub {

/// Whether `text` can be one part of a path or URL as it stands: letters, digits, '_', '-' and '.', but no leading dot.
bool is_plain_name(std::string_view text);
bool is_commit(std::string_view text);
bool is_sha256(std::string_view text);

/// One model's part of the Hugging Face cache, laid out as huggingface_hub does it:
///
///     models--OWNER--NAME/blobs/ETAG                 content; ETAG.incomplete while it arrives
///                         snapshots/COMMIT/FILE      a relative link to a blob
///                         refs/REVISION              holds a commit
///                         .no_exist/COMMIT/FILE      an empty file: the commit has no such file
///                         trees/COMMIT.json          all files of the commit; only read here
///     .locks/models--OWNER--NAME/ETAG.lock
///
/// Commits, etags and file names must be plain names, but a file may be in a folder that has one.
class model_cache {
public:
  model_cache(const std::filesystem::path& root, const std::string& repository);

  std::optional<std::string> commit_of(const std::string& revision) const;
  absl::Status set_commit(const std::string& revision, const std::string& commit) const;

  std::filesystem::path snapshot(const std::string& commit) const;
  bool has(const std::string& commit, const std::string& file) const;

  /// Whether the cache records that the hub has no such file.
  bool known_absent(const std::string& commit, const std::string& file) const;
  absl::Status mark_absent(const std::string& commit, const std::string& file) const;

  /// The files that the safetensors index `index_file` names, each once.
  absl::StatusOr<std::vector<std::string>> shards(const std::string& commit, const std::string& index_file) const;

  /// Waits until no other thread or process writes this blob. Closing the result releases it.
  absl::StatusOr<unique_fd> lock_blob(const std::string& etag, const std::stop_token& stop) const;
  std::filesystem::path blob(const std::string& etag) const;
  absl::Status link_blob(const std::string& etag, const std::string& commit, const std::string& file) const;

private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace dynamo::hub
