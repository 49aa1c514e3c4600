#pragma once

#include <openssl/err.h>

#include <caf/io/network/default_multiplexer.hpp>
#include <caf/io/network/stream_impl.hpp>
#include <caf/io/scribe.hpp>
#include <caf/openssl/session.hpp>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "actors/host/wire.hpp"

// A header, so that runtime.cpp stays the one file that pays for compiling CAF.
namespace dynamo::host {

class tls_wire final : public wire {
public:
  static absl::StatusOr<std::unique_ptr<wire>> open(caf::actor_system& system, int socket, bool accepted) {
    try {
      if (auto session = caf::openssl::make_session(system, socket, accepted))
        return std::make_unique<tls_wire>(std::move(session));
    } catch (const std::exception& error) {  // With no descriptor to spare, it cannot read the certificates.
      return make_error(absl::StatusCode::kUnavailable, "TLS failed: {}", error.what());
    }
    return failure();
  }

  explicit tls_wire(caf::openssl::session_ptr session) : session_{std::move(session)} {}

  // The session does not clear OpenSSL's errors, which belong to the thread. One left by a refused or dead peer would
  // fail the next read from a healthy one.
  absl::StatusOr<std::size_t> read(std::span<char> into) override {
    ERR_clear_error();
    std::size_t count = 0;
    if (session_->read_some(count, unused_socket, into.data(), into.size()) == caf::io::network::rw_state::failure)
      return failure();
    return count;
  }

  absl::StatusOr<std::size_t> write(std::span<const char> from) override {
    ERR_clear_error();
    std::size_t count = 0;
    if (session_->write_some(count, unused_socket, from.data(), from.size()) == caf::io::network::rw_state::failure)
      return failure();
    return count;
  }

  bool holds(std::size_t bytes) override { return session_->must_read_more(unused_socket, bytes); }

private:
  static constexpr int unused_socket = -1;  // The session has had its own from the start.

  static absl::Status failure() {
    const char* reason = ERR_reason_error_string(ERR_peek_error());
    return make_error(absl::StatusCode::kUnavailable, "TLS failed: {}",
                      reason != nullptr ? reason : "it closed the connection");
  }

  caf::openssl::session_ptr session_;
};

/// Lets CAF's broker use a connection that we have made. CAF's own dialling blocks on a silent peer, and cannot be
/// called off.
class wire_scribe final : public caf::io::scribe {
public:
  wire_scribe(caf::io::network::default_multiplexer& loop, std::uint64_t link, unique_fd socket,
              std::unique_ptr<wire> bytes)
      : scribe{caf::io::connection_handle::from_int(static_cast<std::int64_t>(link))},
        stream_{loop, socket.release(), policy{std::move(bytes)}} {}

  void configure_read(caf::io::receive_policy::config wanted) override {
    stream_.configure_read(wanted);
    if (!std::exchange(reading_, true))
      stream_.start(this);
  }

  void graceful_shutdown() override {
    stream_.graceful_shutdown();
    detach(&stream_.backend(), false);
  }

  void ack_writes(bool enable) override { stream_.ack_writes(enable); }
  std::vector<char>& wr_buf() override { return stream_.wr_buf(); }
  std::vector<char>& rd_buf() override { return stream_.rd_buf(); }
  void flush() override { stream_.flush(this); }
  void add_to_loop() override { stream_.activate(this); }
  void remove_from_loop() override { stream_.passivate(); }

  std::string addr() const override {
    const auto found = caf::io::network::remote_addr_of_fd(stream_.fd());
    return found ? *found : std::string{};
  }

  std::uint16_t port() const override {
    const auto found = caf::io::network::remote_port_of_fd(stream_.fd());
    return found ? *found : 0;
  }

private:
  struct policy {
    using rw_state = caf::io::network::rw_state;

    static rw_state report(const absl::StatusOr<std::size_t>& outcome, std::size_t& count) {
      count = outcome.value_or(0);
      return outcome.ok() ? rw_state::success : rw_state::failure;
    }

    rw_state read_some(std::size_t& count, int /*socket*/, void* into, std::size_t size) const {
      return report(bytes->read({static_cast<char*>(into), size}), count);
    }

    rw_state write_some(std::size_t& count, int /*socket*/, const void* from, std::size_t size) const {
      return report(bytes->write({static_cast<const char*>(from), size}), count);
    }

    bool must_read_more(int /*socket*/, std::size_t wanted) const { return bytes->holds(wanted); }

    std::unique_ptr<wire> bytes;
  };

  bool reading_ = false;
  caf::io::network::stream_impl<policy> stream_;
};

}  // namespace dynamo::host
