/// For tests that talk to other threads and programs over real sockets.
#pragma once

#include <cstdint>
#include <functional>

#include "base/unique_fd.hpp"

namespace dynamo::test {

/// Whether the condition comes true. The deadline only keeps a failing test from hanging.
bool eventually(const std::function<bool()>& condition);

/// Keeps a loopback port from other programs. Connections are refused until a server that reuses addresses listens.
struct reserved_port {
  reserved_port();

  unique_fd socket;
  std::uint16_t number = 0;
};

/// A blocking socket. It is empty if nothing listens on that port.
unique_fd connect_to_loopback(std::uint16_t port);

}  // namespace dynamo::test
