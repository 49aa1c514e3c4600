#include "transport/bulk.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <future>
#include <random>

#include "base/files.hpp"
#include "base/pages.hpp"
#include "base/unique_fd.hpp"
#include "support/environment.hpp"

namespace dynamo::test {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t size = 4 << 20;
constexpr replica_id peer = 7;

std::vector<std::byte> pattern() {
  std::vector<std::byte> bytes(size);
  for (std::size_t i = 0; i < size; ++i)
    bytes[i] = static_cast<std::byte>(i % 251 + 1);
  return bytes;
}

using range_list = std::vector<std::span<std::byte>>;

/// Another process that offers its copy of `ranges` for reading. Make it while this process has no other thread.
class source_process {
public:
  explicit source_process(const range_list& ranges) {
    std::array<int, 2> ends{};
    REQUIRE(::pipe(ends.data()) == 0);
    const unique_fd from_child{ends[0]};
    unique_fd to_parent{ends[1]};
    pid_ = ::fork();
    if (pid_ == 0) {
      ::prctl(PR_SET_PDEATHSIG, SIGKILL);
      const auto transport = make_bulk_transport(ranges);
      const auto text = transport.ok() ? (*transport)->add_reader(peer).value_or(handle).SerializeAsString() : "";
      if (::write(to_parent.get(), text.data(), text.size()) <= 0)
        ::_exit(1);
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

  void freeze() const {
    ::kill(pid_, SIGSTOP);
    ::waitpid(pid_, nullptr, WUNTRACED);
  }

  void signal(int number) const { ::kill(pid_, number); }

  pb::MemoryHandle handle;

private:
  pid_t pid_;
};

std::future<absl::Status> read(bulk_transport& transport, std::vector<bulk_copy> copies) {
  auto result = std::make_shared<std::promise<absl::Status>>();
  transport.read(peer, std::move(copies), [result](absl::Status status) { result->set_value(std::move(status)); });
  return result->get_future();
}

absl::Status outcome(std::future<absl::Status> result) {
  REQUIRE(result.wait_for(60s) == std::future_status::ready);
  return result.get();
}

void check_scattered_reads(bulk_transport& transport, const std::vector<std::byte>& memory) {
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

memory_block map_file(const std::filesystem::path& path, int protection) {
  const unique_fd file{::open(path.c_str(), O_RDWR)};
  void* const start = ::mmap(nullptr, size, protection, MAP_SHARED, file.get(), 0);
  REQUIRE(start != MAP_FAILED);
  return {static_cast<std::byte*>(start), [](std::byte* mapped) { ::munmap(mapped, size); }};
}

std::ptrdiff_t resident_pages(std::span<std::byte> range) {
  std::vector<unsigned char> pages(range.size() / ::getpagesize());
  REQUIRE(::mincore(range.data(), range.size(), pages.data()) == 0);
  return std::ranges::count_if(pages, [](unsigned char state) { return (state & 1U) != 0; });
}

}  // namespace

TEST_CASE("a peer in the same process is read, within bounds") {
  auto source = pattern();
  std::vector<std::byte> memory(size);
  const auto from = must(make_bulk_transport(source));
  const auto to = must(make_bulk_transport(memory));
  CHECK(fails_with(outcome(read(*to, {{0, 0, 1}})), "has left"));
  to->add_peer(peer, must(from->add_reader(peer)));
  check_scattered_reads(*to, memory);
  CHECK(fails_with(outcome(read(*to, {{size - 1, 0, 2}})), "outside"));
  CHECK(fails_with(outcome(read(*to, {{0, SIZE_MAX, 2}})), "outside"));
}

TEST_CASE("offsets address several ranges end to end, which may be empty or mapped from files") {
  auto plain = pattern();
  std::string stored(size, '\0');
  std::ranges::generate(stored, std::mt19937{2});
  const scratch_folder folder;
  const auto read_only = map_file(folder.write("source", stored), PROT_READ);
  const range_list offered{{read_only.get(), size}, {}, plain};

  for (const std::string way : {"this process", "sysv,self", "tcp", "sm,self"}) {
    CAPTURE(way);
    std::optional<source_process> other;
    if (way != "this process") {
      ::setenv("UCX_TLS", way.c_str(), 1);
      other.emplace(offered);
    }
    const auto target = folder.write("target", std::string(size, '\0'));
    const auto writable = map_file(target, PROT_READ | PROT_WRITE);
    std::vector<std::byte> memory(size);
    const auto local = must(make_bulk_transport(offered));
    const auto transport = must(make_bulk_transport({{}, memory, {writable.get(), size}}));
    ::unsetenv("UCX_TLS");
    transport->add_peer(peer, other ? other->handle : must(local->add_reader(peer)));

    CHECK(outcome(read(*transport, {{0, size, size}, {2 * size, 0, 0}, {size, 0, size}})) == absl::OkStatus());
    CHECK((memory == plain));
    CHECK((must(read_text_file(target, size)) == stored));
    CHECK(outcome(read(*transport, {})) == absl::OkStatus());
    CHECK(fails_with(outcome(read(*transport, {{size - 1, 0, 2}})), "across two ranges"));
    CHECK(fails_with(outcome(read(*transport, {{0, size - 1, 2}})), "across two ranges"));
    CHECK(fails_with(outcome(read(*transport, {{2 * size, 0, 1}})), "outside"));
  }
}

TEST_CASE("registering memory leaves it untouched") {
  constexpr std::size_t bytes = 1 << 30;
  const auto pool = must(map_pages(bytes));
  const auto tier = must(map_pages(bytes));
  const range_list ranges{{pool.get(), bytes}, {tier.get(), bytes}};
  const auto transport = must(make_bulk_transport(ranges));
  must(transport->add_reader(peer));
  for (const auto range : ranges)
    CHECK(resident_pages(range) == 0);
}

TEST_CASE("a peer in another process is read over UCX, and may freeze or die") {
  for (const std::string transports : {"", "tcp"}) {
    CAPTURE(transports);
    if (!transports.empty())
      ::setenv("UCX_TLS", transports.c_str(), 1);
    auto offered = pattern();
    const source_process source{{offered}};
    std::vector<std::byte> memory(size);
    const auto transport = must(make_bulk_transport(memory));
    ::unsetenv("UCX_TLS");
    transport->add_peer(peer, source.handle);
    check_scattered_reads(*transport, memory);

    // Once an aborted read has ended, the thawed peer's answer to it must not land.
    source.freeze();
    auto stalled = read(*transport, {{0, 0, size / 2}});
    transport->abort_reads(peer);
    CHECK_FALSE(outcome(std::move(stalled)).ok());
    std::ranges::fill(memory, std::byte{0});
    source.signal(SIGCONT);
    CHECK(outcome(read(*transport, {{0, size / 2, size / 2}})) == absl::OkStatus());
    CHECK(std::count(memory.begin(), memory.end(), std::byte{0}) == size / 2);

    source.freeze();
    auto orphaned = read(*transport, {{0, 0, size}});
    source.signal(SIGKILL);
    transport->remove_peer(peer);
    CHECK_FALSE(outcome(std::move(orphaned)).ok());
  }
}

}  // namespace dynamo::test
