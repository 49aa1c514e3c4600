#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <utility>

#include "transport/web/message.hpp"

namespace dynamo::web {

class client;
class event_loop;
struct inbox;

/// An exchange under way. Destroying it closes the connection, and its handler is not called again.
class call {
public:
  call() = default;
  call(client& owner, std::uint64_t number) : owner_{&owner}, number_{number} {}
  call(call&& other) noexcept : owner_{std::exchange(other.owner_, nullptr)}, number_{other.number_} {}
  call& operator=(call other) noexcept {
    std::swap(owner_, other.owner_);
    std::swap(number_, other.number_);
    return *this;
  }
  ~call();

  /// Lets it run to its end with nobody listening, so that its connection can be used again.
  void ignore() const;

  bool is_running() const;

private:
  client* owner_ = nullptr;
  std::uint64_t number_ = 0;
};

/// HTTP for one actor. Handlers run in turn with its messages, and may start or drop any call, their own included. It
/// must outlive its calls.
class client {
public:
  using handler = std::function<void(reply&)>;

  /// `post` is called on another thread. It runs its task on the actor, or never if that has stopped. One task handles
  /// all that has arrived.
  explicit client(std::function<void(std::function<void()>)> post);
  client(const client&) = delete;
  client& operator=(const client&) = delete;
  ~client();

  [[nodiscard]] call fetch(request what, handler on_whole) {
    return start(std::move(what), false, std::move(on_whole));
  }
  [[nodiscard]] call stream(request what, handler on_piece) {
    return start(std::move(what), true, std::move(on_piece));
  }

  /// For a request whose reply does not matter. It needs a timeout.
  void send(request what);

private:
  friend class call;

  call start(request what, bool streams, handler on_reply);
  void handle_replies();

  std::shared_ptr<event_loop> loop_;
  std::shared_ptr<inbox> inbox_;
  std::map<std::uint64_t, std::shared_ptr<handler>> handlers_;  // Null for one that is ignored.
};

}  // namespace dynamo::web
