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
#include <utility>

#include "transport/error.hpp"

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
  sigset_t unblocked;
  sigemptyset(&unblocked);
  posix_spawnattr_setsigmask(&attributes, &unblocked);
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

bool write_frame(int socket, const google::protobuf::MessageLite& message) {
  const auto size = static_cast<std::uint32_t>(message.ByteSizeLong());
  std::string frame(sizeof size, '\0');
  std::memcpy(frame.data(), &size, sizeof size);
  message.AppendToString(&frame);
  return move_all(frame.size(), [&](auto at, auto left) { return ::send(socket, &frame[at], left, MSG_NOSIGNAL); });
}

bool read_frame(int socket, google::protobuf::MessageLite& message) {
  std::uint32_t size = 0;
  if (!read_exactly(socket, &size, sizeof size) || size > max_frame_bytes)
    return false;
  std::string bytes(size, '\0');
  return read_exactly(socket, bytes.data(), size) && message.ParseFromString(bytes);
}

absl::StatusOr<std::unique_ptr<child_process>> child_process::start(const pb::Launch& launch,
                                                                    std::function<void(pb::ToSupervisor)> on_event) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    return system_error("cannot start a process", errno);
  unique_fd ours{ends[0]};
  unique_fd theirs{ends[1]};
  const timeval patience{.tv_sec = 10};
  ::setsockopt(ours.get(), SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
  pid_t pid = 0;
  if (const int error = spawn_self(launch.node().name(), theirs.get(), pid); error != 0)
    return system_error("cannot start a process", error);
  theirs.reset();

  auto child = std::make_unique<child_process>(pid, std::move(ours), std::move(on_event));
  pb::ToChild message;
  *message.mutable_launch() = launch;
  child->send(message);
  return child;
}

child_process::child_process(pid_t pid, unique_fd channel, std::function<void(pb::ToSupervisor)> on_event)
    : pid_{pid}, channel_{std::move(channel)}, reader_{[this, report = std::move(on_event)] {
        pb::ToSupervisor event;
        while (read_frame(channel_.get(), event))
          report(event);
        ::kill(pid_, SIGKILL);  // In case it is not gone but only talks nonsense.
        *event.mutable_failed() = to_proto(describe_exit(pid_));
        report(event);
      }} {}

child_process::~child_process() {
  ::kill(pid_, SIGKILL);
  ::shutdown(channel_.get(), SHUT_RDWR);
  reader_.join();
  while (::waitpid(pid_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

void child_process::send(const pb::ToChild& message) {
  if (!write_frame(channel_.get(), message) && errno == EAGAIN)
    ::kill(pid_, SIGKILL);
}

void child_process::ask_to_exit() {
  ::shutdown(channel_.get(), SHUT_WR);
}

void child_process::await_exit(time_point deadline) {
  pollfd closed{.fd = channel_.get(), .events = POLLRDHUP};
  const auto left = to_milliseconds(deadline - std::chrono::steady_clock::now());
  ::poll(&closed, 1, std::max(0, static_cast<int>(left)));
}

}  // namespace dynamo
