#include "transport/peer_process.hpp"

#include <malloc.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <future>
#include <thread>
#include <utility>

#include "support/environment.hpp"
#include "transport/bulk.hpp"

namespace dynamo::test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// A process offers the first part of its memory, reads into the second to check, and into the third to keep busy.
constexpr std::size_t part = 2 << 20;
constexpr std::size_t piece = 8 << 10;

struct command {
  char verb = 0;
  replica_id peer = 0;
  std::size_t length = 0;
  std::array<char, 4096> argument{};
};

/// One copy that is longer than a queue in shared memory, and more copies than it has entries.
std::vector<bulk_copy> copies_to(std::size_t start) {
  std::vector<bulk_copy> copies{{.from = 0, .to = start, .bytes = part / 2}};
  for (std::size_t from = part / 2; from < part; from += piece)
    copies.push_back({.from = from, .to = start + from, .bytes = piece});
  return copies;
}

std::atomic<bool> reading = false;

void read_on(bulk_transport& transport, replica_id source) {
  transport.read(source, copies_to(2 * part), [&transport, source](const absl::Status& status) {
    if (status.ok() && reading)
      read_on(transport, source);
  });
}

bool read_once(bulk_transport& transport, replica_id source, std::vector<bulk_copy> copies) {
  const auto result = std::make_shared<std::promise<bool>>();
  transport.read(source, std::move(copies), [result](const absl::Status& status) { result->set_value(status.ok()); });
  return result->get_future().get();
}

std::string obey(const command& order, bulk_transport& transport, std::span<std::byte> memory) {
  pb::MemoryHandle handle;
  switch (order.verb) {
    case 'o':
      return transport.add_reader(order.peer).value().SerializeAsString();
    case 'm':
      handle.ParseFromArray(order.argument.data(), static_cast<int>(order.length));
      transport.add_peer(order.peer, handle);
      break;
    case 'f':
      transport.remove_reader(order.peer);
      transport.remove_peer(order.peer);
      break;
    case 'r':
      std::memset(&memory[part], 0, part);
      return read_once(transport, order.peer, copies_to(part)) && std::memcmp(memory.data(), &memory[part], part) == 0
                 ? "right"
                 : "wrong";
    case 'k':
      reading = true;
      read_on(transport, order.peer);
      break;
    case 'a':
      reading = false;
      transport.abort_reads(order.peer);
      break;
    default:
      break;
  }
  read_once(transport, /*source=*/0, {});  // Fails, but only after the transport has done what came before.
  const auto heap = ::mallinfo2();
  return std::to_string(heap.uordblks + heap.hblkhd);
}

[[noreturn]] void serve(int socket) noexcept {
  std::vector<std::byte> memory(3 * part);
  for (std::size_t i = 0; i < part; i += 509)
    memory[i] = static_cast<std::byte>(i % 251 + 1);
  const auto transport = make_bulk_transport(memory).value();
  for (command order; ::recv(socket, &order, sizeof order, 0) > 0;) {
    const auto answer = obey(order, *transport, memory);
    ::send(socket, answer.data(), answer.size(), MSG_NOSIGNAL);
  }
  ::_exit(0);
}

std::ptrdiff_t count_lines(const fs::path& path, std::string_view text) {
  std::ptrdiff_t count = 0;
  std::ifstream file{path};
  for (std::string line; std::getline(file, line);)
    count += line.find(text) != std::string::npos ? 1 : 0;
  return count;
}

/// How often each thread has left a core. Empty unless all are asleep.
std::string naps(pid_t pid) {
  std::string counts;
  for (const auto& thread : fs::directory_iterator{fmt::format("/proc/{}/task", pid)}) {
    std::ifstream file{thread.path() / "status"};
    for (std::string line; std::getline(file, line);) {
      if (line.starts_with("State:") && !line.ends_with("(sleeping)"))
        return "";
      if (line.find("ctxt_switches") != std::string::npos)
        counts += line;
    }
  }
  return counts;
}

}  // namespace

peer_process::peer_process(const std::string& transports) {
  std::array<int, 2> ends{};
  REQUIRE(::socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()) == 0);
  socket_.reset(ends[0]);
  const unique_fd theirs{ends[1]};
  const timeval patience{.tv_sec = 60};
  ::setsockopt(socket_.get(), SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
  std::fflush(nullptr);  // Or the child would print it again.
  pid_ = ::fork();
  REQUIRE(pid_ >= 0);
  if (pid_ == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    std::signal(SIGABRT, SIG_DFL);
    if (!transports.empty())
      ::setenv("UCX_TLS", transports.c_str(), 1);
    serve(theirs.get());
  }
}

std::string peer_process::ask(char verb, replica_id peer, const std::string& argument) const {
  command order{.verb = verb, .peer = peer, .length = argument.size()};
  argument.copy(order.argument.data(), order.argument.size());
  ::send(socket_.get(), &order, sizeof order, MSG_NOSIGNAL);
  const auto length = ::recv(socket_.get(), order.argument.data(), order.argument.size(), 0);
  REQUIRE_MESSAGE(length > 0, "the process has crashed or hangs");
  return {order.argument.data(), static_cast<std::size_t>(length)};
}

void peer_process::meet(const peer_process& source) const {
  ask('m', source.id_, source.ask('o', id_));
}

void peer_process::forget(const peer_process& other) const {
  ask('f', other.id_);
}

bool peer_process::read(const peer_process& source) const {
  return ask('r', source.id_) == "right";
}

void peer_process::keep_reading(const peer_process& source) const {
  ask('k', source.id_);
}

void peer_process::abort_reads(const peer_process& source) const {
  ask('a', source.id_);
}

void peer_process::freeze() const {
  ::kill(pid_, SIGSTOP);
  ::waitpid(pid_, nullptr, WUNTRACED);
}

void peer_process::thaw() const {
  ::kill(pid_, SIGCONT);
}

void peer_process::kill() {
  if (pid_ <= 0)
    return;
  ::kill(pid_, SIGKILL);
  ::waitpid(std::exchange(pid_, 0), nullptr, 0);
}

bool peer_process::comes_to_rest() const {
  std::string before;
  for (int tries = 0; tries < 1000; ++tries) {
    const auto now = naps(pid_);
    if (!now.empty() && now == before)
      return true;
    before = now;
    std::this_thread::sleep_for(20ms);
  }
  return false;
}

peer_process::holdings peer_process::holds() const {
  const fs::path folder = fmt::format("/proc/{}", pid_);
  const std::int64_t heap = std::stoll(ask('h', 0));
  return {.descriptors = std::distance(fs::directory_iterator{folder / "fd"}, {}),
          .shared_mappings = count_lines(folder / "maps", " rw-s "),
          .heap_bytes = heap};
}

}  // namespace dynamo::test
