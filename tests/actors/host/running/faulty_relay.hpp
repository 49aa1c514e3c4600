#pragma once

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <atomic>
#include <list>
#include <thread>
#include <vector>

#include "support/environment.hpp"
#include "support/loopback.hpp"

namespace dynamo::test {

/// Passes loopback connections on to a port, and fails as a network does.
class faulty_relay {
public:
  explicit faulty_relay(std::uint16_t target) : target_{target} {
    REQUIRE(::listen(listener_.socket.get(), SOMAXCONN) == 0);
    thread_ = std::jthread{[this](const std::stop_token& stop) { run(stop); }};
  }

  std::uint16_t port() const { return listener_.number; }

  /// While it is stalled no byte passes, and no end learns that the other has closed.
  void stall(bool stalled) {
    in_turn([&] { stalled_ = stalled; });
  }

  void cut() {
    in_turn([&] { pairs_.clear(); });
  }

  /// The end that was dialled notices nothing.
  void cut_dialler() {
    in_turn([&] {
      for (auto& ends : pairs_)
        stranded_.push_back(std::move(ends[1]));
      pairs_.clear();
    });
  }

private:
  using pair = std::array<unique_fd, 2>;

  void in_turn(const std::function<void()>& work) {
    request_ = &work;
    request_.wait(&work);
  }

  void run(const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      std::vector<pollfd> sockets{{listener_.socket.get(), POLLIN}};
      for (const auto& ends : pairs_)
        sockets.insert(sockets.end(), {{ends[0].get(), POLLIN}, {ends[1].get(), POLLIN}});
      ::poll(sockets.data(), stalled_ ? 0 : sockets.size(), 5);
      if (!stalled_)
        pairs_.remove_if([](const pair& ends) { return !pass(ends[0], ends[1]) || !pass(ends[1], ends[0]); });
      if (sockets[0].revents != 0)
        pairs_.push_back(
            {unique_fd{::accept4(sockets[0].fd, nullptr, nullptr, SOCK_CLOEXEC)}, connect_to_loopback(target_)});
      if (const auto* work = request_.load()) {
        (*work)();
        request_ = nullptr;
        request_.notify_one();
      }
    }
  }

  static bool pass(const unique_fd& from, const unique_fd& to) {
    std::array<char, 16384> buffer{};
    const auto count = ::recv(from.get(), buffer.data(), buffer.size(), MSG_DONTWAIT);
    return count > 0 ? ::send(to.get(), buffer.data(), count, MSG_NOSIGNAL) == count : count < 0 && errno == EAGAIN;
  }

  std::uint16_t target_;
  reserved_port listener_;
  std::atomic<const std::function<void()>*> request_ = nullptr;
  bool stalled_ = false;
  std::list<pair> pairs_;
  std::vector<unique_fd> stranded_;
  std::jthread thread_;
};

}  // namespace dynamo::test
