#pragma once

#include <cstdint>
#include <string>

#include "base/status.hpp"
#include "base/unique_fd.hpp"

struct sockaddr;

namespace dynamo::http {

/// A bound, listening, non-blocking socket.
struct listener {
  unique_fd socket;
  std::string url;  ///< With the port that was bound.
  bool loopback = false;
};

/// `host` is a name or an address; an IPv6 address may be in brackets. Port 0 takes any that is free.
absl::StatusOr<listener> listen_on(std::string host, std::uint32_t port);

/// Whether only this machine can reach `address`.
bool is_loopback(const sockaddr& address);

}  // namespace dynamo::http
