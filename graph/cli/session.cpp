#include "graph/cli/session.hpp"

#include <fcntl.h>
#include <sys/eventfd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstdlib>

#include "graph/api/access.hpp"

namespace dynamo::cli {
namespace {

/// Carries signal numbers from the handler to the watcher. It is never closed, as a handler may run at any time.
std::array<int, 2> signal_pipe{-1, -1};

constexpr int end_of_signals = 0;

void forward_signal(int signal) {
  const int saved = errno;
  [[maybe_unused]] const auto written = ::write(signal_pipe[1], &signal, sizeof signal);
  errno = saved;
}

void set_handler(void (*handler)(int)) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  for (const int signal : {SIGINT, SIGTERM})
    ::sigaction(signal, &action, nullptr);
}

/// A chat ends with its terminal.
bool hangup_reloads(const invocation& call) {
  return call.what != command::text || ::isatty(STDIN_FILENO) == 0;
}

cluster to_public(const cluster_options& options) {
  return {.only = options.only,
          .discovery = options.discovery,
          .advertise = options.advertise,
          .certificates = options.certificates,
          .insecure = options.insecure,
          .labels = options.labels,
          .probe_port = options.probe_port};
}

}  // namespace

/// Lets signals cancel a generation for as long as this lives.
class session::cancellable {
public:
  cancellable(session& owner, generation& running) : owner_{owner}, running_{running} {
    const std::scoped_lock lock{owner_.mutex_};
    owner_.running_.insert(&running_);
    if (owner_.stopping_)
      running_.cancel();
  }
  cancellable(const cancellable&) = delete;
  cancellable& operator=(const cancellable&) = delete;
  ~cancellable() {
    const std::scoped_lock lock{owner_.mutex_};
    owner_.running_.erase(&running_);
  }

private:
  session& owner_;
  generation& running_;
};

session::session(const invocation& call, on_interrupt policy)
    : reloader_{hangup_reloads(call) ? call.read_again : nullptr},
      server_{api_access::make_graph(call.graph), to_public(call.cluster)},
      policy_{policy},
      stop_event_{::eventfd(0, EFD_CLOEXEC)} {
  if (!stop_event_ || (signal_pipe[0] < 0 && ::pipe2(signal_pipe.data(), O_CLOEXEC) != 0))
    throw error{error_kind::failed, message_of(system_error("cannot watch for signals", errno))};
  watcher_ = std::thread{&session::watch_signals, this};
  set_handler(forward_signal);
  reloader_.start(server_);
}

session::~session() {
  server_.stop();
  reloader_.finish();
  set_handler(SIG_DFL);
  forward_signal(end_of_signals);
  watcher_.join();
}

absl::Status session::can_chat() const {
  // The fault is the model's, not the command line's.
  const auto status = api_access::can_chat(server_);
  return status.ok() ? status : absl::FailedPreconditionError(status.message());
}

answer session::ask(const request& what, const text_observer& on_text) {
  const auto start = std::chrono::steady_clock::now();
  answer result;
  try {
    read_answer(what, on_text, result);
  } catch (const error& failure) {
    result.error = failure.what();
  }
  result.elapsed = std::chrono::round<std::chrono::milliseconds>(std::chrono::steady_clock::now() - start);
  return result;
}

void session::read_answer(const request& what, const text_observer& on_text, answer& result) {
  auto running = server_.generate(what);
  const cancellable registration{*this, running};
  while (const auto piece = running.next()) {
    result.text += piece->text;
    result.usage = piece->usage;
    result.finish = piece->finish;
    if (on_text && !on_text(piece->text))
      break;
  }
}

void session::watch_signals() {
  int signal = end_of_signals;
  while (::read(signal_pipe[0], &signal, sizeof signal) > 0 && signal != end_of_signals)
    handle(signal);
}

void session::handle(int signal) {
  if (stopping_)
    std::_Exit(EXIT_FAILURE);
  const std::scoped_lock lock{mutex_};
  if (signal != SIGINT || policy_ == on_interrupt::stop || running_.empty()) {
    stopping_ = true;
    stopping_.notify_all();
    ::eventfd_write(stop_event_.get(), 1);
  }
  for (auto* running : running_)
    running->cancel();
  // If a reader is stuck, as on a full pipe, the next SIGINT must stop the program rather than cancel again.
  running_.clear();
}

}  // namespace dynamo::cli
