#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.hpp"

namespace dynamo {

/// What the holders of a key may do.
struct tenant_terms {
  std::string name;
  double requests_per_minute = 0;  ///< 0 sets no limit on these two.
  double tokens_per_minute = 0;
  double share = 1;
  std::int32_t max_priority = 0;
  std::uint32_t max_strict_priority = 0;
  bool shares_cache = false;

  bool operator==(const tenant_terms&) const = default;
};

struct api_key {
  std::string digest;
  tenant_terms terms;
};

/// SHA-256 in hex.
std::string digest_of_key(std::string_view key);

/// Adds the keys of `text` to `keys`. An entry ends with any of `separators`. Errors name `source` and the entry's
/// number, and quote nothing that might be a key.
absl::Status parse_api_keys(std::string_view text, const char* separators, std::string_view source,
                            std::vector<api_key>& keys);

}  // namespace dynamo
