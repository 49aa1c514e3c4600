#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.hpp"

namespace dynamo {

struct etcd_endpoint {
  std::string host;  ///< A name or an address, without brackets.
  std::uint16_t port = 2379;

  /// "HOST:PORT", with an IPv6 address in brackets.
  std::string text() const;
};

struct etcd_url {
  bool uses_tls = false;
  std::vector<etcd_endpoint> endpoints;  ///< At least one.
  std::string prefix = "/dynamo";        ///< Starts with a slash and does not end with one.
};

/// Reads the value of --discovery.
absl::StatusOr<etcd_url> parse_etcd_url(std::string_view text);

}  // namespace dynamo
