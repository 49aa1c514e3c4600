#pragma once

#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <string>

#include "base/unique_fd.hpp"
#include "support/environment.hpp"

namespace dynamo::test {

inline bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

inline std::string post_text(std::string_view path, std::string_view body, std::string_view headers = "") {
  return fmt::format("POST {} HTTP/1.1\r\n{}Content-Length: {}\r\n\r\n{}", path, headers, body.size(), body);
}

inline std::string get_text(std::string_view path, std::string_view headers = "") {
  return fmt::format("GET {} HTTP/1.1\r\n{}\r\n", path, headers);
}

struct http_reply {
  int status = 0;
  std::string head;
  std::string body;
};

/// An HTTP client that sends exactly the bytes it is given, and reads only when asked to.
class socket_client {
public:
  explicit socket_client(const std::string& url) {
    auto host = url.substr(7, url.rfind(':') - 7);
    if (host.starts_with('['))
      host = host.substr(1, host.size() - 2);
    const addrinfo hints{.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
    addrinfo* address = nullptr;
    REQUIRE(::getaddrinfo(host.c_str(), url.substr(url.rfind(':') + 1).c_str(), &hints, &address) == 0);
    socket_.reset(::socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const timeval patience{.tv_sec = 30};
    ::setsockopt(socket_.get(), SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    const int outcome = ::connect(socket_.get(), address->ai_addr, address->ai_addrlen);
    ::freeaddrinfo(address);
    REQUIRE(outcome == 0);
  }

  void send(std::string_view bytes) {
    REQUIRE(::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes));
  }

  http_reply ask(std::string_view request) {
    send(request);
    return read_reply();
  }

  http_reply read_head() {
    auto head = read_through("\r\n\r\n");
    const int status = std::stoi(head.substr(9, 3));
    return {status, std::move(head)};
  }

  /// Empty at the end of the body.
  std::string read_chunk() {
    auto data = read_bytes(std::stoul(read_through("\r\n"), nullptr, 16));
    REQUIRE(read_bytes(2) == "\r\n");
    return data;
  }

  std::string read_chunks() {
    std::string body;
    for (auto chunk = read_chunk(); !chunk.empty(); chunk = read_chunk())
      body += chunk;
    return body;
  }

  http_reply read_reply() {
    auto reply = read_head();
    const auto length = reply.head.find("Content-Length: ");
    reply.body = length == std::string::npos ? read_chunks() : read_bytes(std::stoul(reply.head.substr(length + 16)));
    return reply;
  }

  /// Everything until the server closes the connection.
  std::string read_rest() {
    while (receive()) {
    }
    return std::exchange(received_, {});
  }

  bool has_input() const {
    pollfd watched{.fd = socket_.get(), .events = POLLIN};
    return !received_.empty() || ::poll(&watched, 1, 0) > 0;
  }

  void close() { socket_.reset(); }

private:
  bool receive() {
    std::array<char, 65536> buffer;
    const auto count = ::recv(socket_.get(), buffer.data(), buffer.size(), 0);
    REQUIRE(count >= 0);
    received_.append(buffer.data(), static_cast<std::size_t>(count));
    return count > 0;
  }

  std::string read_bytes(std::size_t count) {
    while (received_.size() < count)
      REQUIRE(receive());
    auto bytes = received_.substr(0, count);
    received_.erase(0, count);
    return bytes;
  }

  std::string read_through(std::string_view mark) {
    while (!contains(received_, mark))
      REQUIRE(receive());
    return read_bytes(received_.find(mark) + mark.size());
  }

  unique_fd socket_;
  std::string received_;
};

}  // namespace dynamo::test
