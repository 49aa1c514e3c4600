#include "actors/host/wire.hpp"

#include <sys/socket.h>

#include <cerrno>

namespace dynamo::host {
namespace {

class plain_wire final : public wire {
public:
  explicit plain_wire(int socket) : socket_{socket} {}

  absl::StatusOr<std::size_t> read(std::span<char> into) override {
    const auto count = ::recv(socket_, into.data(), into.size(), 0);
    if (count == 0)
      return absl::UnavailableError("it closed the connection");
    return outcome(count);
  }

  absl::StatusOr<std::size_t> write(std::span<const char> from) override {
    return outcome(::send(socket_, from.data(), from.size(), MSG_NOSIGNAL));
  }

  bool holds(std::size_t /*bytes*/) override { return false; }

private:
  static absl::StatusOr<std::size_t> outcome(ssize_t count) {
    if (count >= 0)
      return count;
    if (errno == EAGAIN || errno == EINTR)
      return 0;
    return system_error("the connection failed", errno);
  }

  int socket_;
};

}  // namespace

std::unique_ptr<wire> make_plain_wire(int socket) {
  return std::make_unique<plain_wire>(socket);
}

}  // namespace dynamo::host
