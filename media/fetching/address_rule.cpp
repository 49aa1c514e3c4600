#include "media/fetching/address_rule.hpp"

#include <absl/strings/ascii.h>
#include <arpa/inet.h>

#include <algorithm>
#include <charconv>
#include <cstring>

#include "media/fetcher.hpp"

namespace dynamo::media {
namespace {

constexpr auto nowhere = std::string_view::npos;
constexpr address_range ipv4_range{{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xFF, 0xFF}, 96};

bool has_prefix(const ip_address& address, const address_range& range) {
  for (int bit = 0; bit < range.bits; ++bit)
    if (((address[bit / 8] ^ range.start[bit / 8]) & (0x80 >> bit % 8)) != 0)
      return false;
  return true;
}

/// A range of IPv6 addresses holds none of IPv4, although it may span their place.
bool in_range(const ip_address& address, const address_range& range) {
  return has_prefix(address, range) && (range.bits >= ipv4_range.bits || !has_prefix(address, ipv4_range));
}

std::optional<int> parse_number(std::string_view text, unsigned most) {
  unsigned value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{} || end != text.data() + text.size() || value > most)
    return std::nullopt;
  return static_cast<int>(value);
}

std::optional<address_range> parse_range(std::string_view text) {
  const auto slash = text.find('/');
  const auto start = parse_address(text.substr(0, slash));
  const int width = text.find(':') == nowhere ? 32 : 128;
  const auto bits = slash == nowhere ? width : parse_number(text.substr(slash + 1), width);
  if (!start || !bits)
    return std::nullopt;
  return address_range{*start, 128 - width + *bits};
}

std::string canonical_name(std::string_view name) {
  if (name.ends_with('.'))
    name.remove_suffix(1);
  return absl::AsciiStrToLower({name.data(), name.size()});
}

/// A last label that starts with a digit is taken for a mistyped address, unless it is the only one and has letters.
bool is_host_name(std::string_view name) {
  if (name.empty() || name.starts_with('.') || name.ends_with('.') || name.find("..") != nowhere ||
      name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789-_.") != nowhere)
    return false;
  const auto dot = name.rfind('.');
  return dot == nowhere ? name.find_first_not_of("0123456789") != nowhere : !absl::ascii_isdigit(name[dot + 1]);
}

struct special_range {
  special_range(std::string_view text, std::string_view name) : range{*parse_range(text)}, kind{name} {}

  address_range range;
  std::string_view kind;
};

}  // namespace

ip_address map_ipv4(const void* four_bytes) {
  auto address = ipv4_range.start;
  std::memcpy(&address[12], four_bytes, 4);
  return address;
}

std::optional<ip_address> parse_address(std::string_view text) {
  if (text.find('\0') != nowhere)
    return std::nullopt;
  const std::string terminated{text};
  ip_address address{};
  if (::inet_pton(AF_INET, terminated.c_str(), address.data()) == 1)
    return map_ipv4(address.data());
  if (::inet_pton(AF_INET6, terminated.c_str(), address.data()) == 1)
    return address;
  return std::nullopt;
}

std::string_view non_public_kind(const ip_address& address) {
  // NAT64 and 6to4 lead to the IPv4 address within them.
  if (has_prefix(address, {{0, 0x64, 0xFF, 0x9B}, 96}))
    return non_public_kind(map_ipv4(&address[12]));
  if (has_prefix(address, {{0x20, 0x02}, 16}))
    return non_public_kind(map_ipv4(&address[2]));

  // The first that fits counts.
  static const special_range ranges[] = {
      {"0.0.0.0/8", "unspecified"},
      {"10.0.0.0/8", "private"},
      {"100.64.0.0/10", "carrier-grade NAT"},
      {"127.0.0.0/8", "loopback"},
      {"168.63.129.16", "reserved"},  // Azure's services to its own machines.
      {"169.254.0.0/16", "link-local"},
      {"172.16.0.0/12", "private"},
      {"192.0.0.0/24", "reserved"},
      {"192.0.2.0/24", "reserved"},
      {"192.88.99.0/24", "reserved"},
      {"192.168.0.0/16", "private"},
      {"198.18.0.0/15", "reserved"},
      {"198.51.100.0/24", "reserved"},
      {"203.0.113.0/24", "reserved"},
      {"224.0.0.0/4", "multicast"},
      {"240.0.0.0/4", "reserved"},
      {"0.0.0.0/0", ""},
      {"::", "unspecified"},
      {"::1", "loopback"},
      {"fc00::/7", "private"},
      {"fe80::/10", "link-local"},
      {"fec0::/10", "private"},
      {"ff00::/8", "multicast"},
      {"2001::/23", "reserved"},  // With Teredo.
      {"2001:db8::/32", "reserved"},
      {"3fff::/20", "reserved"},
      {"2000::/3", ""},
  };
  for (const auto& [range, kind] : ranges)
    if (in_range(address, range))
      return kind;
  return "reserved";
}

std::optional<address_rule::entry> address_rule::parse_entry(std::string_view text) {
  entry result;
  if (const auto colon = text.rfind(':'); colon != nowhere && (colon == text.find(':') || text[colon - 1] == ']')) {
    result.port = parse_number(text.substr(colon + 1), 65'535).value_or(0);
    if (result.port == 0)
      return std::nullopt;
    text = text.substr(0, colon);
  }
  const bool bracketed = text.starts_with('[') && text.ends_with(']');
  if (const auto range = parse_range(bracketed ? text.substr(1, text.size() - 2) : text)) {
    result.range = *range;
    return result;
  }
  result.name = canonical_name(text);
  return is_host_name(result.name) ? std::optional{result} : std::nullopt;
}

absl::StatusOr<address_rule> address_rule::make(const std::vector<std::string>& allowed_hosts) {
  address_rule rule;
  for (const auto& text : allowed_hosts) {
    auto parsed = parse_entry(text);
    if (!parsed)
      return invalid(
          "'{}' is not a host name, an address or a CIDR range, with or without a port, as in images.internal, "
          "10.0.0.0/8 or [::1]:8080",
          text);
    rule.allowed_.push_back(*std::move(parsed));
  }
  return rule;
}

bool address_rule::admits(std::string_view host, const ip_address& address, std::uint16_t port) const {
  const auto name = canonical_name(host);
  return non_public_kind(address).empty() || std::ranges::any_of(allowed_, [&](const entry& allowed) {
           return (allowed.port == 0 || allowed.port == port) &&
                  (allowed.name.empty() ? in_range(address, allowed.range) : allowed.name == name);
         });
}

absl::Status check_allowed_host(std::string_view entry) {
  return address_rule::make({std::string{entry}}).status();
}

}  // namespace dynamo::media
