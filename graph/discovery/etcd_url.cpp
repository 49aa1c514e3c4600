#include "graph/discovery/etcd_url.hpp"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <arpa/inet.h>

#include <algorithm>
#include <charconv>

#include "graph/file/wording.hpp"
#include "transport/web/message.hpp"

namespace dynamo {
namespace {

using graph_file::quote;

bool is_name_character(char letter) {
  return absl::ascii_isalnum(static_cast<unsigned char>(letter)) || letter == '.' || letter == '-' || letter == '_';
}

bool is_ipv6_address(const std::string& text) {
  in6_addr ignored{};
  return ::inet_pton(AF_INET6, text.c_str(), &ignored) == 1;
}

absl::StatusOr<etcd_endpoint> parse_endpoint(std::string_view text) {
  const bool has_brackets = text.starts_with('[') && text.find(']') != std::string_view::npos;
  const auto host_end = has_brackets ? text.find(']') + 1 : std::min(text.find(':'), text.size());
  etcd_endpoint result{.host = std::string{has_brackets ? text.substr(1, host_end - 2) : text.substr(0, host_end)}};
  const auto rest = text.substr(host_end);
  const bool is_host =
      has_brackets ? is_ipv6_address(result.host) : std::ranges::all_of(result.host, is_name_character);
  if (!is_host || result.host.empty() || (!rest.empty() && rest.rfind(':') != 0))
    return invalid("--discovery: {} is not HOST, HOST:PORT or [IPV6]:PORT", quote(text));
  if (rest.empty())
    return result;
  const auto [end, error] = std::from_chars(rest.data() + 1, rest.data() + rest.size(), result.port);
  if (error != std::errc{} || end != rest.data() + rest.size() || result.port == 0)
    return invalid("--discovery: the port of {} must be a whole number from 1 to 65535", quote(text));
  return result;
}

}  // namespace

std::string etcd_endpoint::text() const {
  return web::authority(host, port);
}

absl::StatusOr<etcd_url> parse_etcd_url(std::string_view text) {
  // This comes first, as the other errors quote the text.
  if (text.find('@') != std::string_view::npos)
    return invalid("--discovery takes no user or password; etcds:// shows etcd the certificate in --certs");
  etcd_url result{.uses_tls = text.starts_with("etcds://")};
  if (!result.uses_tls && !text.starts_with("etcd://"))
    return invalid(
        "--discovery takes etcd://HOST[:PORT][,HOST[:PORT]...][/PREFIX], or etcds:// for TLS, or kubernetes://NAME or "
        "grove://NAME in a pod, not {}",
        quote(text));
  text.remove_prefix(text.find("//") + 2);
  while (text.ends_with('/'))
    text.remove_suffix(1);
  const auto slash = text.find('/');
  if (slash != std::string_view::npos)
    result.prefix = text.substr(slash);
  if (!std::ranges::all_of(result.prefix, [](char letter) { return letter == '/' || is_name_character(letter); }))
    return invalid("--discovery: the prefix {} may hold only letters, digits and '/', '.', '-' or '_'",
                   quote(result.prefix));
  const std::vector<std::string> parts = absl::StrSplit(std::string{text.substr(0, slash)}, ',');
  for (const auto& part : parts) {
    DYNAMO_ASSIGN_OR_RETURN(result.endpoints.emplace_back(), parse_endpoint(part));
  }
  return result;
}

}  // namespace dynamo
