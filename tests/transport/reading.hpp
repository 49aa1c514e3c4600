/// What the tests of bulk reads share.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <future>
#include <random>

#include "base/pages.hpp"
#include "base/unique_fd.hpp"
#include "support/environment.hpp"
#include "transport/bulk.hpp"

namespace dynamo::test::reading {

inline constexpr std::size_t size = 4 << 20;
inline constexpr replica_id peer = 7;

inline std::vector<std::byte> pattern() {
  std::vector<std::byte> bytes(size);
  for (std::size_t i = 0; i < size; ++i)
    bytes[i] = static_cast<std::byte>(i % 251 + 1);
  return bytes;
}

using range_list = std::vector<std::span<std::byte>>;

/// Another process that offers its copy of `ranges` for reading. Make it while this process has no other thread.
class source_process {
public:
  explicit source_process(const range_list& ranges, void (*before_adding_reader)() = [] {}) {
    std::array<int, 2> ends{};
    REQUIRE(::pipe(ends.data()) == 0);
    const unique_fd from_child{ends[0]};
    unique_fd to_parent{ends[1]};
    std::fflush(nullptr);  // Or the child would print it again.
    pid_ = ::fork();
    if (pid_ == 0) {
      ::prctl(PR_SET_PDEATHSIG, SIGKILL);
      sigset_t cue{};
      ::sigaddset(&cue, SIGUSR1);
      ::pthread_sigmask(SIG_BLOCK, &cue, nullptr);
      auto transport = make_bulk_transport(ranges).value();
      before_adding_reader();
      const auto text = transport->add_reader(peer).value().SerializeAsString();
      if (int number = 0; ::write(to_parent.get(), text.data(), text.size()) <= 0 || ::sigwait(&cue, &number) != 0)
        ::_exit(1);
      transport.reset();
      while (true)
        ::pause();
    }
    to_parent.reset();
    std::array<char, 4096> text{};
    const auto count = ::read(from_child.get(), text.data(), text.size());
    REQUIRE(count > 0);
    REQUIRE(handle.ParseFromArray(text.data(), static_cast<int>(count)));
  }

  ~source_process() {
    ::kill(pid_, SIGKILL);
    ::waitpid(pid_, nullptr, 0);
  }

  /// Skips the test if not.
  bool may_be_read_directly() const {
    char byte = 0;
    const iovec place{&byte, 1};
    const bool refused = ::process_vm_readv(pid_, &place, 1, &place, 1, 0) < 0 && errno != EFAULT;
    if (refused)
      skip("the kernel refuses process_vm_readv");
    return !refused;
  }

  void freeze() const {
    ::kill(pid_, SIGSTOP);
    ::waitpid(pid_, nullptr, WUNTRACED);
  }

  void signal(int number) const { ::kill(pid_, number); }

  /// Ends its transport, while the process and the memory stay.
  void withdraw() const { signal(SIGUSR1); }

  pb::MemoryHandle handle;

private:
  pid_t pid_;
};

inline std::future<absl::Status> read(bulk_transport& transport, std::vector<bulk_copy> copies,
                                      replica_id from = peer) {
  auto result = std::make_shared<std::promise<absl::Status>>();
  transport.read(from, std::move(copies), [result](absl::Status status) { result->set_value(std::move(status)); });
  return result->get_future();
}

inline absl::Status outcome(std::future<absl::Status> result) {
  REQUIRE(result.wait_for(std::chrono::minutes{1}) == std::future_status::ready);
  return result.get();
}

inline void check_scattered_reads(bulk_transport& transport, const std::vector<std::byte>& memory) {
  const auto source = pattern();
  auto expected = memory;
  std::mt19937 random{1};
  std::vector<bulk_copy> copies;
  for (std::size_t to = 0; to < size; to += size / 16) {
    const bulk_copy copy{.from = random() % (size / 2), .to = to, .bytes = 1 + random() % (size / 16)};
    std::copy_n(source.data() + copy.from, copy.bytes, expected.data() + copy.to);
    copies.push_back(copy);
  }
  CHECK(outcome(read(transport, copies)) == absl::OkStatus());
  CHECK((memory == expected));
}

inline memory_block map_file(const std::filesystem::path& path, int protection) {
  const unique_fd file{::open(path.c_str(), O_RDWR)};
  void* const start = ::mmap(nullptr, size, protection, MAP_SHARED, file.get(), 0);
  REQUIRE(start != MAP_FAILED);
  return {static_cast<std::byte*>(start), [](std::byte* mapped) { ::munmap(mapped, size); }};
}

}  // namespace dynamo::test::reading
