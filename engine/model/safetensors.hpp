#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "base/status.hpp"
#include "base/unique_fd.hpp"
#include "kernels/dtype.hpp"

namespace dynamo {

struct tensor_file {
  std::filesystem::path path;
  unique_fd fd;
};

/// A tensor whose bytes lie within its file, apart from all others.
struct stored_tensor {
  std::string type_name;      ///< As the file spells it.
  std::optional<dtype> type;  ///< If it is one that we compute with. Then shape and size agree.
  std::vector<std::uint64_t> shape;
  std::uint64_t bytes = 0;
  std::uint64_t file_offset = 0;
  std::shared_ptr<const tensor_file> file;

  /// Thread-safe. It reads rather than maps, so the file adds nothing to resident memory, and one that shrinks
  /// meanwhile is an error and not a signal.
  absl::Status read(std::uint64_t offset, std::span<std::byte> to) const;
};

using checkpoint = std::map<std::string, stored_tensor>;

/// model.safetensors, or else the shards that model.safetensors.index.json names.
absl::StatusOr<std::set<std::string>> checkpoint_files(const std::filesystem::path& folder);

/// Reads the headers of those files.
absl::StatusOr<checkpoint> open_checkpoint(const std::filesystem::path& folder);

/// A name from a model file as it may appear in a message: quoted, escaped and short.
std::string printable_name(const std::string& name);

}  // namespace dynamo
