#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "actors/gateway/http/message.hpp"

namespace dynamo::http {

/// The work behind a reply. It is destroyed when the reply has been sent or the client has gone, and must then stop.
class producer {
public:
  virtual ~producer() = default;

  /// Called on the server's thread when the client falls behind, and again when it has caught up.
  virtual void set_paused(bool paused) = 0;
};

/// Carries one reply from any thread to the server's. No method blocks, and all are harmless once the client has gone
/// or the server has stopped.
class responder {
public:
  /// What has been queued since the connection last looked.
  struct output {
    std::optional<response> head;
    std::string stream_data;
    bool streams = false;
    bool finished = false;
    std::unique_ptr<producer> work;
  };

  /// `wake` makes the connection call `take` soon. It is called once for any number of writes before that.
  explicit responder(std::function<void()> wake) : wake_{std::move(wake)} {}

  /// Sends a whole reply.
  void reply(response whole);

  /// Starts a reply of unknown length, with `head.body` as its first piece.
  void open_stream(response head);
  void write(std::string_view data);
  void close_stream(std::string_view last_data);

  /// Ties `work` to the client.
  void follow(std::unique_ptr<producer> work);

  /// Whether nobody waits for more.
  bool closed() const;

  // The connection's side.
  output take();
  void close();

private:
  template <class Change>
  void queue(Change change);

  const std::function<void()> wake_;
  mutable std::mutex mutex_;
  output queued_;
  bool started_ = false;
  bool woken_ = false;
  bool closed_ = false;
};

/// What a server serves. Its methods are called from several threads at once.
class service {
public:
  virtual ~service() = default;

  /// Answers through `client`, now or later. A request without a body is handled on the server's one I/O thread, so
  /// that it is answered however busy the others are, and must not block.
  virtual void handle(request message, const std::shared_ptr<responder>& client) = 0;

  /// Whether to turn a request down before more of a large body is read. On the I/O thread.
  virtual std::optional<refusal> screen(const request& /*so_far*/) const { return std::nullopt; }

  /// Puts the server's own errors in the service's shape. `so_far` is what is known of the request.
  virtual response describe(const refusal& why, const request& so_far) const = 0;
};

}  // namespace dynamo::http
