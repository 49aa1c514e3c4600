#pragma once

#include <string>
#include <string_view>

#include "base/status.hpp"

namespace dynamo {

struct bucket_url {
  std::string bucket;  ///< "http://host:port/name".
  std::string prefix;  ///< Of the keys. Empty, or ends with a slash. It needs no escaping in a path.
};

/// Reads `object_cache_url`. Errors do not repeat the text, which may hold a secret.
absl::StatusOr<bucket_url> parse_bucket_url(std::string_view text);

}  // namespace dynamo
