#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "base/status.hpp"

namespace dynamo::host {

/// Reads and writes a connected, non-blocking socket that it does not own. A count of 0 means "not now", and the end of
/// the stream is an error.
class wire {
public:
  virtual ~wire() = default;
  virtual absl::StatusOr<std::size_t> read(std::span<char> into) = 0;
  virtual absl::StatusOr<std::size_t> write(std::span<const char> from) = 0;

  /// Whether it has taken this many bytes off the socket already, so that polling will not announce them.
  virtual bool holds(std::size_t bytes) = 0;
};

std::unique_ptr<wire> make_plain_wire(int socket);

}  // namespace dynamo::host
