#include "actors/host/connector.hpp"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "transport/protocol.hpp"

namespace dynamo::host {
namespace {

using std::chrono::steady_clock;

constexpr std::chrono::seconds greeting_timeout{3};
constexpr std::chrono::milliseconds accept_pause{100};

/// Further connections wait in the kernel, so that silent ones cannot use up our descriptors.
constexpr std::size_t max_accepted = 256;

/// Anyone can cause a refusal, so each address gets one warning in this time, and only so many addresses do.
constexpr std::chrono::hours warning_memory{1};
constexpr std::size_t max_warned = 32;

using address_list = std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)>;

absl::StatusOr<address_list> resolve(const endpoint& address, int flags) {
  const addrinfo hints{.ai_flags = flags | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = ::getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &found))
    return invalid("cannot find the address '{}': {}", address.host, ::gai_strerror(error));
  return address_list{found, ::freeaddrinfo};
}

unique_fd open_socket(const addrinfo& address) {
  return unique_fd{::socket(address.ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)};
}

absl::StatusOr<endpoint> local_address(int socket) {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (::getsockname(socket, generic, &size) != 0 || ::getnameinfo(generic, size, host.data(), host.size(), port.data(),
                                                                  port.size(), NI_NUMERICHOST | NI_NUMERICSERV) != 0)
    return system_error("cannot read a socket's address", errno);
  return endpoint{host.data(), static_cast<std::uint16_t>(std::stoi(port.data()))};
}

std::string host_of(const sockaddr* address, socklen_t size) {
  std::array<char, NI_MAXHOST> host{};
  const bool is_known = ::getnameinfo(address, size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST) == 0;
  return is_known ? host.data() : "an unknown address";
}

absl::StatusOr<unique_fd> start_connecting(const endpoint& to) {
  // Processes give their addresses in numbers, and a look-up here would hold up every other connection.
  DYNAMO_ASSIGN_OR_RETURN(const auto address, resolve(to, AI_NUMERICHOST));
  auto socket = open_socket(*address);
  if (!socket || (::connect(socket.get(), address->ai_addr, address->ai_addrlen) != 0 && errno != EINPROGRESS))
    return system_error("cannot connect", errno);
  return socket;
}

absl::Status finish_connecting(int socket) {
  int error = 0;
  socklen_t size = sizeof error;
  if (::getsockopt(socket, SOL_SOCKET, SO_ERROR, &error, &size) != 0)
    error = errno;
  if (error != 0)
    return system_error("cannot connect", error);
  const int on = 1;
  ::setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  return absl::OkStatus();
}

/// An end that refuses a certificate, or that expects TLS where there is none, can only hang up.
absl::Status with_advice(const absl::Status& cause) {
  if (absl::IsNotFound(cause))
    return cause;
  return make_error(
      cause.code(),
      "{}; check that both hosts have certificates, from the same ca.pem and in date, or that neither has",
      message_of(cause));
}

int milliseconds_until(time_point deadline) {
  if (deadline == time_point::max())
    return -1;
  return std::max<int>(0, std::chrono::ceil<std::chrono::milliseconds>(deadline - steady_clock::now()).count());
}

}  // namespace

connector::connector(process_id self, hooks owner)
    : owner_{std::move(owner)}, wake_{::eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)} {
  DYNAMO_ASSERT(wake_);
  hello_.set_protocol(protocol_version);
  hello_.set_process(self);
  thread_ = std::thread{[this] { run(); }};
}

absl::StatusOr<endpoint> connector::listen(const std::string& host) {
  DYNAMO_ASSIGN_OR_RETURN(const auto addresses, resolve({.host = host}, 0));
  int error = 0;
  for (const auto* address = addresses.get(); address != nullptr; address = address->ai_next) {
    auto socket = open_socket(*address);
    if (!socket || ::bind(socket.get(), address->ai_addr, address->ai_addrlen) != 0 ||
        ::listen(socket.get(), SOMAXCONN) != 0) {
      error = errno;
      continue;
    }
    DYNAMO_ASSIGN_OR_RETURN(auto bound, local_address(socket.get()));
    const std::lock_guard lock{mutex_};
    listener_ = std::move(socket);
    hello_.set_address(bound.text());
    wake();
    return bound;
  }
  return system_error(fmt::format("cannot listen on {}", host), error);
}

void connector::set_nodes(const std::vector<std::string>& names) {
  const std::lock_guard lock{mutex_};
  hello_.mutable_nodes()->Assign(names.begin(), names.end());
}

void connector::dial(dial_order order) {
  const std::lock_guard lock{mutex_};
  orders_.push_back(std::move(order));
  wake();
}

void connector::stop() {
  if (!thread_.joinable())
    return;
  {
    const std::lock_guard lock{mutex_};
    stopping_ = true;
  }
  wake();
  thread_.join();
  attempts_.clear();
  listener_.reset();
}

void connector::wake() const {
  ::eventfd_write(wake_.get(), 1);
}

void connector::run() {
  for (int listener = -1;;) {
    const bool paused = accept_again_ > steady_clock::now();
    auto deadline = paused ? accept_again_ : time_point::max();
    std::vector<pollfd> watched{{.fd = wake_.get(), .events = POLLIN},
                                {.fd = paused ? -1 : listener, .events = POLLIN}};
    for (const auto& pending : attempts_) {
      watched.push_back({.fd = pending.socket.get(), .events = static_cast<short>(pending.bytes ? POLLIN : POLLOUT)});
      deadline = std::min(deadline, pending.deadline);
    }
    ::poll(watched.data(), watched.size(), milliseconds_until(deadline));

    auto event = watched.begin() + 2;
    for (auto pending = attempts_.begin(); pending != attempts_.end(); ++event) {
      auto done = event->revents != 0 ? advance(*pending) : false;
      if (done.ok() && !*done && pending->deadline <= steady_clock::now())
        done = absl::DeadlineExceededError(pending->bytes ? "it does not answer" : "nothing answers at that address");
      if (!done.ok() && pending->dialled != 0)
        owner_.dial_failed(pending->dialled, message_of(done.status()));
      else if (!done.ok())
        log_refusal(pending->from, done.status());
      pending = done.value_or(true) ? attempts_.erase(pending) : std::next(pending);
    }

    eventfd_t wakes = 0;
    ::eventfd_read(wake_.get(), &wakes);
    std::unique_lock lock{mutex_};
    if (stopping_)
      return;
    listener = listener_.get();
    const auto ours = hello_;
    const auto orders = std::exchange(orders_, {});
    lock.unlock();
    for (const auto& order : orders)
      start_dial(order, ours);
    if (watched[1].revents != 0)
      accept_all(listener, ours);
  }
}

void connector::log_refusal(const std::string& from, const absl::Status& cause) {
  const auto now = steady_clock::now();
  std::erase_if(warned_of_, [now](const auto& entry) { return now - entry.second >= warning_memory; });
  // A reused port and a dialler that is slow say nothing about how the hosts are set up.
  const bool warns = !absl::IsNotFound(cause) && !absl::IsDeadlineExceeded(cause) && warned_of_.size() < max_warned &&
                     warned_of_.emplace(from, now).second;
  spdlog::log(warns ? spdlog::level::warn : spdlog::level::debug, "a connection from {} is refused: {}", from,
              message_of(cause));
}

void connector::start_dial(const dial_order& order, pb::Hello ours) {
  auto socket = start_connecting(order.address);
  if (!socket.ok()) {
    owner_.dial_failed(order.link, message_of(socket.status()));
    return;
  }
  ours.set_wanted(order.process);
  ours.set_link(order.link);
  attempts_.push_back({.socket = *std::move(socket),
                       .dialled = order.link,
                       .deadline = steady_clock::now() + greeting_timeout,
                       .hellos = {std::move(ours), /*dialled=*/true}});
}

void connector::accept_all(int listener, const pb::Hello& ours) {
  for (std::size_t count = std::ranges::count(attempts_, 0, &attempt::dialled); count < max_accepted; ++count) {
    sockaddr_storage address{};
    socklen_t size = sizeof address;
    auto* from = reinterpret_cast<sockaddr*>(&address);
    unique_fd socket{::accept4(listener, from, &size, SOCK_NONBLOCK | SOCK_CLOEXEC)};
    if (!socket && errno == EAGAIN)
      return;
    if (!socket)
      break;
    attempts_.push_back({.socket = std::move(socket),
                         .from = host_of(from, size),
                         .deadline = steady_clock::now() + greeting_timeout,
                         .hellos = {ours, /*dialled=*/false}});
  }
  accept_again_ = steady_clock::now() + accept_pause;
}

absl::StatusOr<bool> connector::advance(attempt& pending) {
  const bool dialled = pending.dialled != 0;
  if (!pending.bytes) {
    DYNAMO_RETURN_IF_ERROR(finish_connecting(pending.socket.get()));
    auto made = owner_.make_wire(pending.socket.get(), !dialled);
    if (!made.ok())
      return with_advice(made.status());
    pending.bytes = *std::move(made);
  }
  auto theirs = pending.hellos.advance(*pending.bytes);
  if (!theirs.ok())
    return with_advice(theirs.status());
  if (!*theirs)
    return false;
  owner_.greeted({std::move(pending.socket), std::move(pending.bytes), **std::move(theirs), dialled});
  return true;
}

}  // namespace dynamo::host
