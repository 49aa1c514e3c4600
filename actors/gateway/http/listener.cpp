#include "actors/gateway/http/listener.hpp"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cerrno>
#include <memory>

namespace dynamo::http {
namespace {

constexpr int backlog = 4096;

/// Without this bound the kernel would buffer megabytes for a client that does not read, and hide it from us.
constexpr int max_kernel_unsent_bytes = 128 << 10;

std::string authority(const std::string& host, std::uint32_t port) {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port) : fmt::format("[{}]:{}", host, port);
}

void set_option(const unique_fd& socket, int level, int name, int value) {
  ::setsockopt(socket.get(), level, name, &value, sizeof value);
}

/// A name such as localhost has both kinds of address, and more clients try IPv4 first.
const addrinfo* prefer_ipv4(const addrinfo* first) {
  for (const auto* entry = first; entry != nullptr; entry = entry->ai_next)
    if (entry->ai_family == AF_INET)
      return entry;
  return first;
}

std::uint16_t bound_port(const unique_fd& socket) {
  sockaddr_in6 address{};  // An IPv4 address is shorter, and has its port in the same place.
  socklen_t size = sizeof address;
  ::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin6_port);
}

}  // namespace

bool is_loopback(const sockaddr& address) {
  if (address.sa_family == AF_INET)
    return ntohl(reinterpret_cast<const sockaddr_in&>(address).sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
  const auto& ipv6 = reinterpret_cast<const sockaddr_in6&>(address).sin6_addr;
  return IN6_IS_ADDR_LOOPBACK(&ipv6) || (IN6_IS_ADDR_V4MAPPED(&ipv6) && ipv6.s6_addr[12] == IN_LOOPBACKNET);
}

absl::StatusOr<listener> listen_on(std::string host, std::uint32_t port) {
  if (host.starts_with('[') && host.ends_with(']'))
    host = host.substr(1, host.size() - 2);
  const auto failure = "cannot listen on " + authority(host, port);

  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = ::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found); error != 0)
    return make_error(absl::StatusCode::kFailedPrecondition, "{}: {}", failure, ::gai_strerror(error));
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> addresses{found, &::freeaddrinfo};
  const auto& address = *prefer_ipv4(addresses.get());

  unique_fd socket{::socket(address.ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)};
  if (!socket)
    return system_error(failure, errno);
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (address.ai_family == AF_INET6)
    set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  // Accepted sockets inherit these. Keep-alive probes find a client that vanished while it waited for its reply.
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, max_kernel_unsent_bytes);
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, 60);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, 10);

  if (::bind(socket.get(), address.ai_addr, address.ai_addrlen) != 0 || ::listen(socket.get(), backlog) != 0) {
    if (errno == EADDRINUSE)
      return make_error(absl::StatusCode::kFailedPrecondition,
                        "{}: the port is already in use; choose another with --http-port", failure);
    return system_error(failure, errno);
  }
  auto url = "http://" + authority(host, bound_port(socket));
  return listener{std::move(socket), std::move(url), is_loopback(*address.ai_addr)};
}

}  // namespace dynamo::http
