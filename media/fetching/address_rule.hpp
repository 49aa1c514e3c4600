/// Which addresses an image may be fetched from. Nothing here touches the network.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.hpp"

namespace dynamo::media {

/// IPv6, with IPv4 as ::ffff:a.b.c.d.
using ip_address = std::array<std::uint8_t, 16>;

ip_address map_ipv4(const void* four_bytes);

std::optional<ip_address> parse_address(std::string_view text);

/// Such as "loopback" or "private". Empty for a public address.
std::string_view non_public_kind(const ip_address& address);

struct address_range {
  ip_address start{};
  int bits = 0;
};

class address_rule {
public:
  /// An entry is a name, an address or a CIDR range, with or without ":PORT". IPv6 takes brackets before a port.
  static absl::StatusOr<address_rule> make(const std::vector<std::string>& allowed_hosts);

  /// `host` is what the URL says, and `address` what that resolved to.
  bool admits(std::string_view host, const ip_address& address, std::uint16_t port) const;

private:
  struct entry {
    std::string name;  ///< Empty for a range.
    address_range range;
    int port = 0;  ///< 0 is any.
  };

  static std::optional<entry> parse_entry(std::string_view text);

  std::vector<entry> allowed_;
};

}  // namespace dynamo::media
