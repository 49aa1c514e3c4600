#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "support/environment.hpp"
#include "support/loopback.hpp"

namespace dynamo::test {

/// Answers each path with given bytes, on loopback. Unlike an HTTP library it can break the protocol, and counts
/// connections on which nothing is sent.
class mock_site {
public:
  enum ending { closes, stalls, goes_on };

  mock_site() {
    REQUIRE(::listen(port_.socket.get(), 256) == 0);
    acceptor_ = std::thread{[this] { accept_all(); }};
  }
  mock_site(const mock_site&) = delete;
  mock_site& operator=(const mock_site&) = delete;
  ~mock_site() {
    ::shutdown(port_.socket.get(), SHUT_RDWR);
    acceptor_.join();
    for (auto& [socket, thread] : peers_) {
      ::shutdown(socket.get(), SHUT_RDWR);
      thread.join();
    }
  }

  std::string authority(std::string_view host = "127.0.0.1") const { return fmt::format("{}:{}", host, port_.number); }
  std::string url(std::string_view path) const { return fmt::format("http://{}{}", authority(), path); }

  void raw(const std::string& path, std::string bytes, ending end = closes) {
    const std::lock_guard lock{mutex_};
    answers_[path] = {std::move(bytes), end};
  }
  void file(const std::string& path, std::string_view body) {
    raw(path, fmt::format("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{}", body.size(), body), stalls);
  }
  void redirect(const std::string& path, std::string_view to, int status = 302) {
    raw(path, fmt::format("HTTP/1.1 {} Moved\r\nLocation: {}\r\n\r\nA body that never ends", status, to), stalls);
  }

  int connections() const {
    const std::lock_guard lock{mutex_};
    return static_cast<int>(peers_.size());
  }
  int closed_connections() const {
    const std::lock_guard lock{mutex_};
    return closed_;
  }
  std::string last_request() const {
    const std::lock_guard lock{mutex_};
    return last_request_;
  }

private:
  struct answer {
    std::string bytes = "HTTP/1.1 404 Not Found\r\nContent-Length: 4\r\n\r\nnope";
    ending end = closes;
  };

  void accept_all() {
    while (unique_fd socket{::accept4(port_.socket.get(), nullptr, nullptr, SOCK_CLOEXEC)}) {
      const std::lock_guard lock{mutex_};
      std::thread thread{[this, peer = socket.get()] { serve(peer); }};
      peers_.emplace_back(std::move(socket), std::move(thread));
    }
  }

  void serve(int peer) {
    std::array<char, 4096> buffer{};
    // On loopback a request this small arrives in one piece.
    const auto count = ::recv(peer, buffer.data(), buffer.size(), 0);
    const auto [bytes, end] = answer_to({buffer.data(), static_cast<std::size_t>(std::max<ssize_t>(count, 0))});
    ::send(peer, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    for (int i = 0; end == goes_on && i < 10'000; ++i)
      if (::send(peer, buffer.data(), buffer.size(), MSG_NOSIGNAL) < 0)
        break;
    if (end != closes)
      ::recv(peer, buffer.data(), buffer.size(), 0);
    ::shutdown(peer, SHUT_RDWR);
    const std::lock_guard lock{mutex_};
    ++closed_;
  }

  answer answer_to(const std::string& request) {
    const std::lock_guard lock{mutex_};
    last_request_ = request;
    return answers_[request.starts_with("GET ") ? request.substr(4, request.find_first_of(" ?", 4) - 4) : ""];
  }

  reserved_port port_;
  mutable std::mutex mutex_;
  std::map<std::string, answer> answers_;
  std::vector<std::pair<unique_fd, std::thread>> peers_;
  int closed_ = 0;
  std::string last_request_;
  std::thread acceptor_;
};

}  // namespace dynamo::test
