#include "actors/gateway/http/server.hpp"

#include <absl/container/flat_hash_map.h>
#include <httplib.h>
#include <spdlog/spdlog.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <span>
#include <vector>

namespace dynamo::http {
namespace {

using namespace std::chrono_literals;
using std::chrono::steady_clock;

constexpr std::chrono::milliseconds least_flush_time = 1s;
constexpr auto tick_period = 100ms;
constexpr int accepts_per_turn = 64;
constexpr std::size_t small_body_threads = 4;
constexpr std::size_t large_body_threads = 2;

/// When descriptors run out, connections that have been quiet for this long make room.
constexpr auto idle_time_when_full = 2s;

/// Epoll's name for a socket. Never reused, so a late wake-up cannot reach another client.
using socket_key = std::uint64_t;
constexpr socket_key listener_key = 0;
constexpr socket_key doorbell_key = 1;

/// How other threads tell the loop which connections have output. Responders keep it alive after the loop has ended.
class doorbell {
public:
  explicit doorbell(unique_fd event) : event_{std::move(event)} {}

  int fd() const { return event_.get(); }

  void ring(socket_key key) {
    std::unique_lock lock{mutex_};
    keys_.push_back(key);
    const bool first = keys_.size() == 1;
    lock.unlock();
    if (first)
      ::eventfd_write(fd(), 1);
  }

  std::vector<socket_key> answer() {
    eventfd_t count = 0;
    ::eventfd_read(fd(), &count);
    const std::scoped_lock lock{mutex_};
    return std::exchange(keys_, {});
  }

private:
  unique_fd event_;
  std::mutex mutex_;
  std::vector<socket_key> keys_;
};

}  // namespace

class server::event_loop {
public:
  event_loop(unique_fd listening, unique_fd epoll, unique_fd event, const limits& bounds, service& routes)
      : listening_{std::move(listening)},
        epoll_{std::move(epoll)},
        doorbell_{std::make_shared<doorbell>(std::move(event))},
        routes_{routes},
        context_{bounds, routes, [this](exchange work) { dispatch(std::move(work)); }} {
    watch(EPOLL_CTL_ADD, listening_.get(), listener_key, EPOLLIN);
    watch(EPOLL_CTL_ADD, doorbell_->fd(), doorbell_key, EPOLLIN);
  }

  void run() {
    while (!stop_requested_)
      turn();
    watch(EPOLL_CTL_DEL, listening_.get(), listener_key, 0);
    listening_.reset();
    for_each_connection([](connection& client) { client.wind_down(); });
    for (const auto deadline = steady_clock::now() + flush_time_; !clients_.empty() && now_ < deadline;)
      turn();
    clients_.clear();
    small_bodies_.shutdown();
    large_bodies_.shutdown();
  }

  void request_stop(std::chrono::milliseconds flush_time) {
    flush_time_ = std::max(flush_time, least_flush_time);
    stop_requested_ = true;
    doorbell_->ring(doorbell_key);
  }

private:
  struct watched_connection {
    std::unique_ptr<connection> link;
    std::uint32_t interest = 0;
  };

  void turn() {
    std::array<epoll_event, 256> events;
    const bool needs_ticks = !clients_.empty() || !accepting_;
    const int count = ::epoll_wait(epoll_.get(), events.data(), events.size(),
                                   needs_ticks ? static_cast<int>(tick_period.count()) : -1);
    now_ = steady_clock::now();
    for (const auto& event : std::span{events}.first(static_cast<std::size_t>(std::max(count, 0)))) {
      if (event.data.u64 == listener_key) {
        accept_clients();
      } else if (event.data.u64 == doorbell_key) {
        for (const auto key : doorbell_->answer())
          with_connection(key, [&](connection& client) { client.on_output(now_); });
      } else {
        with_connection(event.data.u64, [&](connection& client) { client.on_events(event.events, now_); });
      }
    }
    if (now_ >= next_tick_)
      tick();
  }

  void tick() {
    next_tick_ = now_ + tick_period;
    if (now_ >= next_sweep_) {
      next_sweep_ = now_ + std::min<std::chrono::milliseconds>(context_.bounds.idle_timeout / 4, 1s);
      for_each_connection([&](connection& client) { client.on_tick(now_); });
    }
    if (!std::exchange(accepting_, true) && listening_)
      watch(EPOLL_CTL_MOD, listening_.get(), listener_key, EPOLLIN);
  }

  void accept_clients() {
    for (int accepted = 0; accepted < accepts_per_turn; ++accepted) {
      unique_fd socket{::accept4(listening_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)};
      if (!socket) {
        if (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM)
          pause_accepting(errno);
        return;
      }
      const auto key = next_key_++;
      auto link =
          std::make_unique<connection>(std::move(socket), context_, [bell = doorbell_, key] { bell->ring(key); }, now_);
      if (const auto interest = link->interest(); watch(EPOLL_CTL_ADD, link->fd(), key, interest))
        clients_[key] = {std::move(link), interest};
    }
  }

  /// New clients wait in the backlog until the next tick. The listener stays readable, so watching it would spin.
  void pause_accepting(int error_number) {
    accepting_ = false;
    next_tick_ = now_ + tick_period;
    watch(EPOLL_CTL_MOD, listening_.get(), listener_key, 0);
    for_each_connection([&](connection& client) { client.close_if_quiet_since(now_ - idle_time_when_full); });
    if (now_ >= next_warning_) {
      next_warning_ = now_ + 1min;
      spdlog::warn(message_of(system_error("new HTTP connections must wait", error_number)));
    }
  }

  bool watch(int operation, int fd, socket_key key, std::uint32_t interest) {
    epoll_event event{.events = interest, .data = {.u64 = key}};
    return ::epoll_ctl(epoll_.get(), operation, fd, &event) == 0;
  }

  /// Runs `action` if the connection still exists, then brings epoll up to date with it.
  template <class Action>
  void with_connection(socket_key key, const Action& action) {
    const auto found = clients_.find(key);
    if (found == clients_.end())
      return;
    auto& [link, interest] = found->second;
    action(*link);
    if (link->closed()) {
      // Closing is not enough while a child process that is being started holds a copy of the descriptor.
      watch(EPOLL_CTL_DEL, link->fd(), key, 0);
      clients_.erase(found);
    } else if (interest != link->interest()) {
      interest = link->interest();
      watch(EPOLL_CTL_MOD, link->fd(), key, interest);
    }
  }

  template <class Action>
  void for_each_connection(const Action& action) {
    for (auto next = clients_.begin(); next != clients_.end();)
      with_connection((next++)->first, action);
  }

  void dispatch(exchange work) {
    const auto& message = work.message;
    if (message.body.empty()) {
      serve(work);
      return;
    }
    const bool small = message.body.size() <= small_body_bytes && message.header("content-encoding").empty();
    // A pool takes only jobs that can be copied.
    auto job = [this, shared = std::make_shared<exchange>(std::move(work))] { serve(*shared); };
    (small ? small_bodies_ : large_bodies_).enqueue(std::move(job));
  }

  void serve(exchange& work) {
    if (work.client->closed())
      return;
    try {
      auto why = work.message.header("content-encoding").empty() ? std::nullopt : routes_.screen(work.message);
      if (!why)
        why = decompress_body(work.message, context_.bounds.max_body_bytes);
      if (why)
        work.client->reply(routes_.describe(*why, work.message));
      else
        routes_.handle(std::move(work.message), work.client);
    } catch (const std::exception&) {  // Such as memory running out. Its text might quote the request.
      spdlog::error("an HTTP request ended in an exception");
      work.client->reply(routes_.describe({500, "the server failed while handling this request"}, {}));
    }
  }

  unique_fd listening_;
  unique_fd epoll_;
  std::shared_ptr<doorbell> doorbell_;
  service& routes_;
  connection_context context_;
  absl::flat_hash_map<socket_key, watched_connection> clients_;
  socket_key next_key_ = doorbell_key + 1;
  bool accepting_ = true;
  std::chrono::milliseconds flush_time_{};  // Set before `stop_requested_`.
  std::atomic<bool> stop_requested_ = false;
  time_point now_;
  time_point next_tick_;
  time_point next_sweep_;
  time_point next_warning_;
  httplib::ThreadPool small_bodies_{small_body_threads};
  httplib::ThreadPool large_bodies_{large_body_threads};
};

absl::StatusOr<std::unique_ptr<server>> server::start(unique_fd listening, const limits& bounds, service& routes) {
  unique_fd epoll{::epoll_create1(EPOLL_CLOEXEC)};
  unique_fd event{::eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)};
  if (!epoll || !event)
    return system_error("cannot start the HTTP server", errno);
  auto loop = std::make_unique<event_loop>(std::move(listening), std::move(epoll), std::move(event), bounds, routes);
  return std::unique_ptr<server>{new server{std::move(loop)}};
}

server::server(std::unique_ptr<event_loop> loop) : loop_{std::move(loop)}, thread_{[this] { loop_->run(); }} {}

server::~server() {
  stop();
}

void server::stop(std::chrono::milliseconds flush_time) {
  std::call_once(stopped_, [&] {
    loop_->request_stop(flush_time);
    thread_.join();
  });
}

}  // namespace dynamo::http
