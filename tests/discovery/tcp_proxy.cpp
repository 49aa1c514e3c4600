#include "discovery/tcp_proxy.hpp"

#include <netinet/in.h>
#include <poll.h>

#include <array>
#include <cerrno>
#include <vector>

namespace dynamo::test {
namespace {

/// What has arrived, or nothing once the other end has closed.
std::optional<std::string> receive(const unique_fd& socket) {
  std::array<char, 65536> buffer{};
  const auto count = ::recv(socket.get(), buffer.data(), buffer.size(), MSG_DONTWAIT);
  if (count == 0 || (count < 0 && errno != EAGAIN))
    return std::nullopt;
  return std::string(buffer.data(), std::max<ssize_t>(count, 0));
}

bool send_all(const unique_fd& socket, const std::string& bytes) {
  return bytes.empty() || ::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes);
}

}  // namespace

tcp_proxy::tcp_proxy(std::uint16_t target) : target_{target} {
  REQUIRE(::listen(listener_.socket.get(), SOMAXCONN) == 0);
  thread_ = std::jthread{[this](const std::stop_token& stop) { run(stop); }};
}

void tcp_proxy::set(mode next) {
  wanted_ = next;
  REQUIRE(eventually([&] { return applied_ == next; }));
}

void tcp_proxy::run(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    std::vector<pollfd> sockets{{.fd = listener_.socket.get(), .events = POLLIN}};
    for (const auto& pair : links_)
      sockets.insert(sockets.end(), {{pair.client.get(), POLLIN}, {pair.server.get(), POLLIN}});
    ::poll(sockets.data(), sockets.size(), 10);
    if (sockets.front().revents != 0)
      accept();
    const mode now = wanted_;
    links_.remove_if([&](link& pair) { return now == mode::cut || !relay(pair, now); });
    applied_ = now;
  }
}

void tcp_proxy::accept() {
  link pair{.client = unique_fd{::accept4(listener_.socket.get(), nullptr, nullptr, SOCK_CLOEXEC)},
            .server = unique_fd{::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)}};
  const sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(target_), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  if (::connect(pair.server.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0)
    links_.push_back(std::move(pair));
}

bool tcp_proxy::relay(link& pair, mode now) {
  const auto request = receive(pair.client);
  const auto answer = receive(pair.server);
  if (!request || !answer)
    return false;
  if (now == mode::silent) {
    swallowed_ += request->size() + answer->size();
    return true;
  }
  if (request->starts_with("POST /v3/watch"))
    pair.watch = ++watches_;
  pair.held += *request;
  if ((pair.watch != 0 && now == mode::hold_watches) ||
      (pair.held.starts_with("POST /v3/kv/range") && now == mode::hold_listings))
    return send_all(pair.client, *answer);
  const bool is_muted = pair.watch != 0 && pair.watch <= muted_;
  return send_all(pair.server, std::exchange(pair.held, {})) && (is_muted || send_all(pair.client, *answer));
}

}  // namespace dynamo::test
