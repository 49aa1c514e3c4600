#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <string>
#include <thread>

#include "discovery/local_etcd.hpp"

namespace dynamo::test {

/// Stands between a host and etcd on loopback, and fails as a network does.
class tcp_proxy {
public:
  enum class mode : std::uint8_t {
    open,
    cut,            ///< Closes every connection, old or new.
    silent,         ///< Swallows every byte.
    hold_watches,   ///< Keeps back requests for a watch until the mode changes.
    hold_listings,  ///< Likewise.
  };

  explicit tcp_proxy(std::uint16_t target);

  std::uint16_t port() const { return listener_.number; }

  /// In force by the time it returns.
  void set(mode next);

  /// From now on the watches that are open get no byte, and stay open. Other connections work.
  void mute_watches() { muted_ = watches_.load(); }

  /// Bytes, while silent.
  std::size_t swallowed() const { return swallowed_; }

private:
  struct link {
    unique_fd client;
    unique_fd server;
    int watch = 0;  // Counted from 1.
    std::string held;
  };

  void run(const std::stop_token& stop);
  void accept();
  bool relay(link& pair, mode now);

  std::uint16_t target_;
  reserved_port listener_;
  std::atomic<mode> wanted_ = mode::open;
  std::atomic<mode> applied_ = mode::open;
  std::atomic<int> watches_ = 0;
  std::atomic<int> muted_ = 0;
  std::atomic<std::size_t> swallowed_ = 0;
  std::list<link> links_;
  std::jthread thread_;
};

}  // namespace dynamo::test
