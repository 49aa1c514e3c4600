#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "actors/gateway/http/request_reader.hpp"
#include "actors/gateway/http/responder.hpp"
#include "actors/gateway/http/tls.hpp"
#include "base/types.hpp"
#include "base/unique_fd.hpp"

namespace dynamo::http {

struct limits {
  std::uint64_t max_body_bytes = 0;
  std::chrono::milliseconds idle_timeout{};
  std::shared_ptr<const tls_identity> tls;  ///< Null for plain HTTP.
};

/// Bodies up to this size never wait for larger ones, and are never refused because of them.
inline constexpr std::size_t small_body_bytes = std::size_t{256} << 10;

/// All larger bodies in memory share this many times `max_body_bytes`.
inline constexpr std::uint64_t max_full_bodies = 8;

/// A body must grow by this much within each `idle_timeout`, so that trickling it in buys no time.
inline constexpr std::size_t min_body_progress_bytes = std::size_t{4} << 10;

/// A producer is paused while more than this waits to be sent.
inline constexpr std::size_t max_unsent_bytes = std::size_t{128} << 10;

/// Counts one body towards a total for as long as it lives.
class body_charge {
public:
  explicit body_charge(std::atomic<std::uint64_t>& total_bytes) : total_bytes_{total_bytes} {}
  body_charge(body_charge&& other) noexcept
      : total_bytes_{other.total_bytes_}, bytes_{std::exchange(other.bytes_, 0)} {}
  ~body_charge() { total_bytes_ -= bytes_; }

  /// Returns the new total.
  std::uint64_t grow_to(std::uint64_t bytes) { return total_bytes_ += bytes - std::exchange(bytes_, bytes); }

private:
  std::atomic<std::uint64_t>& total_bytes_;
  std::uint64_t bytes_ = 0;
};

/// A whole request on its way to the service.
struct exchange {
  request message;
  std::shared_ptr<responder> client;
  body_charge charge;
};

/// What the connections of one server share.
struct connection_context {
  limits bounds;
  const service& routes;
  std::function<void(exchange)> dispatch;
  std::atomic<std::uint64_t> body_bytes = 0;
  time_point last_lacked_room;  ///< When a large body was last refused because of the others.
};

/// One client's non-blocking socket: reads a request, sends its reply, and starts over. Only the server's I/O thread
/// uses it.
class connection {
public:
  /// `wake` may be called from any thread, even after this object is gone, to ask for `on_output`.
  connection(unique_fd socket, connection_context& context, std::function<void()> wake, time_point now);
  connection(const connection&) = delete;
  connection& operator=(const connection&) = delete;
  ~connection();

  void on_events(std::uint32_t epoll_events, time_point now);
  void on_output(time_point now) { advance(now); }
  void on_tick(time_point now);

  /// Closes the connection if it owes no reply and the client has not made progress since `cutoff`.
  void close_if_quiet_since(time_point cutoff);

  /// Takes no more requests, and closes as soon as no reply is owed.
  void wind_down();

  int fd() const { return socket_.get(); }
  bool closed() const { return phase_ == phase::closed; }

  /// The epoll events that it waits for.
  std::uint32_t interest() const;

private:
  /// A lingering connection discards what the client still sends, since closing on unread bytes would reset the
  /// connection and could destroy the reply.
  enum class phase : std::uint8_t { reading, answering, lingering, closed };

  void receive();
  void decrypt(std::string_view received);
  void note_progress(time_point now);
  void advance(time_point now);
  void parse(time_point now);
  void begin_reply();
  void refuse(const refusal& why);
  void collect(time_point now);
  void queue_head(const response& head, bool streams);
  void encrypt();
  void send(time_point now);
  void end_reply(time_point now);
  std::size_t unsent_bytes() const { return outbox_.size() - sent_bytes_; }

  unique_fd socket_;
  connection_context& context_;
  std::function<void()> wake_;
  phase phase_ = phase::reading;
  time_point last_progress_;
  time_point large_since_;         // Of the body that is being read, if it is large.
  std::size_t progress_mark_ = 0;  // Of the request, at the last progress.
  bool winding_down_ = false;
  std::unique_ptr<tls_session> tls_;
  bool has_received_ = false;

  std::string inbox_;  // Received and not yet parsed: the start of a pipelined request.
  request_reader reader_;
  body_charge charge_;

  /// The reply that is under way.
  struct reply_state {
    std::shared_ptr<responder> source;
    std::unique_ptr<producer> work;
    bool keep_alive = false;
    bool chunked = false;
    bool omits_body = false;
    bool paused = false;
    bool finished = false;
  } reply_;
  std::string outbox_;
  std::size_t sent_bytes_ = 0;
  std::size_t sealed_bytes_ = 0;  // With TLS, the rest of `outbox_` has yet to be encrypted.
};

}  // namespace dynamo::http
