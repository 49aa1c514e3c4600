#pragma once

#include <filesystem>
#include <string>

#include "base/status.hpp"
#include "base/unique_fd.hpp"

namespace dynamo::host {

/// Checked copies, in memory, of a folder's ca.pem, node.pem and node.key. CAF reads its files again for each
/// connection and throws if it cannot, so it gets paths that last as long as this object.
class credentials {
public:
  static absl::StatusOr<credentials> load(const std::filesystem::path& folder);

  std::string authority_path() const;
  std::string certificate_path() const;
  std::string key_path() const;

private:
  unique_fd authority_;
  unique_fd certificate_;
  unique_fd key_;
};

}  // namespace dynamo::host
