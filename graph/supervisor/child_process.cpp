#include "graph/supervisor/child_process.hpp"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <string>
#include <system_error>
#include <utility>

namespace dynamo {
namespace {

constexpr std::uint32_t max_frame_bytes = 64 << 20;

/// Repeats `step`, a read or a write, until `size` bytes have moved.
template <class Step>
bool move_all(std::size_t size, Step step) {
  for (std::size_t moved = 0; moved < size;) {
    const auto count = step(moved, size - moved);
    if (count > 0)
      moved += static_cast<std::size_t>(count);
    else if (count == 0 || errno != EINTR)
      return false;
  }
  return true;
}

bool read_exactly(int socket, void* target, std::size_t size) {
  return move_all(size, [&](auto at, auto left) { return ::read(socket, static_cast<char*>(target) + at, left); });
}

/// Returns 0 or an error number.
int spawn_self(std::string node, int channel, pid_t& pid) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, channel, child_channel);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addclosefrom_np(&files, child_channel + 1);

  // In a process group of its own, so that Ctrl-C reaches the supervisor alone and it can drain first.
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  const auto blocked = signals_held_for_child();
  posix_spawnattr_setsigmask(&attributes, &blocked);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);

  std::string flag{child_flag};
  const std::array<char*, 4> arguments{program_invocation_name, flag.data(), node.data(), nullptr};
  const int error = ::posix_spawn(&pid, "/proc/self/exe", &files, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  return error;
}

/// Waits for the process to end, and leaves it to be reaped.
absl::Status describe_exit(pid_t pid) {
  siginfo_t info{};
  while (::waitid(P_PID, pid, &info, WEXITED | WNOWAIT) != 0)
    if (errno != EINTR)
      return make_error(absl::StatusCode::kAborted, "its process {} has ended", pid);
  if (info.si_code == CLD_EXITED)
    return make_error(absl::StatusCode::kAborted, "its process {} exited with status {}", pid, info.si_status);
  return make_error(absl::StatusCode::kAborted, "its process {} was ended by signal {} ({})", pid, info.si_status,
                    ::strsignal(info.si_status));
}

}  // namespace

sigset_t signals_held_for_child() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGTERM, SIGINT, SIGHUP})
    sigaddset(&signals, number);
  return signals;
}

std::string to_frame(const google::protobuf::MessageLite& message) {
  const auto size = static_cast<std::uint32_t>(message.ByteSizeLong());
  std::string frame(sizeof size, '\0');
  std::memcpy(frame.data(), &size, sizeof size);
  message.AppendToString(&frame);
  return frame;
}

bool write_frame(int socket, std::string_view frame) {
  return move_all(frame.size(), [&](auto at, auto left) { return ::send(socket, &frame[at], left, MSG_NOSIGNAL); });
}

bool read_frame(int socket, google::protobuf::MessageLite& message) {
  std::uint32_t size = 0;
  if (!read_exactly(socket, &size, sizeof size) || size > max_frame_bytes)
    return false;
  std::string bytes(size, '\0');
  return read_exactly(socket, bytes.data(), size) && message.ParseFromString(bytes);
}

absl::StatusOr<std::unique_ptr<child_process>> child_process::start(const pb::Launch& launch, observer watcher) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    return system_error("cannot start a process", errno);
  unique_fd ours{ends[0]};
  unique_fd theirs{ends[1]};
  pid_t pid = 0;
  if (const int error = spawn_self(launch.node().name(), theirs.get(), pid); error != 0)
    return system_error("cannot start a process", error);
  theirs.reset();

  auto child = std::make_unique<child_process>(pid, std::move(ours));
  pb::ToChild first;
  *first.mutable_launch() = launch;
  try {
    child->writer_ = std::thread{&child_process::write_orders, child.get(), to_frame(first)};
    child->reader_ = std::thread{&child_process::read_events, child.get(), std::move(watcher)};
  } catch (const std::system_error& thrown) {
    return system_error("cannot start a thread", thrown.code().value());
  }
  return child;
}

child_process::~child_process() {
  kill();
  ask_to_exit();
  ::shutdown(channel_.get(), SHUT_RDWR);
  for (auto* thread : {&writer_, &reader_})
    if (thread->joinable())
      thread->join();
  while (::waitpid(pid_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

void child_process::send_directory(std::shared_ptr<const std::string> frame) {
  const std::lock_guard lock{mutex_};
  directory_ = std::move(frame);
  wake_.notify_one();
}

void child_process::send(const pb::ToChild& order) {
  const std::lock_guard lock{mutex_};
  orders_ += to_frame(order);
  wake_.notify_one();
}

void child_process::ping() {
  const std::lock_guard lock{mutex_};
  ping_ = true;
  wake_.notify_one();
}

void child_process::ask_to_exit() {
  const std::lock_guard lock{mutex_};
  closing_ = true;
  wake_.notify_one();
}

void child_process::await_exit(time_point deadline) const {
  pollfd closed{.fd = channel_.get(), .events = POLLRDHUP};
  const auto left = to_milliseconds(deadline - std::chrono::steady_clock::now());
  ::poll(&closed, 1, std::max(0, static_cast<int>(left)));
}

void child_process::kill() const {
  ::kill(pid_, SIGKILL);
}

void child_process::write_orders(const std::string& launch) {
  pb::ToChild question;
  question.set_ping(true);
  const auto ping_frame = to_frame(question);
  for (bool open = write_frame(channel_.get(), launch); open;) {
    std::unique_lock lock{mutex_};
    wake_.wait(lock, [this] { return closing_ || ping_ || directory_ || !orders_.empty(); });
    if (closing_)
      break;
    const auto orders = std::exchange(orders_, {}) + (std::exchange(ping_, false) ? ping_frame : "");
    const auto directory = std::exchange(directory_, nullptr);
    lock.unlock();
    open = write_frame(channel_.get(), orders) && (!directory || write_frame(channel_.get(), *directory));
  }
  ::shutdown(channel_.get(), SHUT_WR);
}

void child_process::read_events(const observer& watcher) const {
  pb::ToSupervisor event;
  while (read_frame(channel_.get(), event))
    watcher.on_event(event);
  kill();  // In case it is not gone but only talks nonsense.
  watcher.on_exit(describe_exit(pid_));
}

}  // namespace dynamo
