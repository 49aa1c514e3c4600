#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/syscall.h>

#include "support/captured_log.hpp"
#include "transport/proto/ucx.pb.h"
#include "transport/reading.hpp"

namespace dynamo::test::reading {
namespace {

/// Terabytes, so that whatever a test does next happens in the middle.
std::future<absl::Status> begin_endless_read(bulk_transport& transport) {
  auto before = read(transport, {{0, 0, 1}});
  auto endless = read(transport, std::vector<bulk_copy>(1 << 19, {0, 0, size}));
  REQUIRE(outcome(std::move(before)) == absl::OkStatus());
  return endless;
}

/// Makes a system call fail on this thread, as a container's seccomp profile may.
void forbid(std::uint32_t call, std::uint32_t error_number) {
  std::array<sock_filter, 4> rules{{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error_number),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{.len = rules.size(), .filter = rules.data()};
  DYNAMO_ASSERT(::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
  DYNAMO_ASSERT(::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0);
}

pb::SourceAddress ways_of(const pb::MemoryHandle& handle) {
  pb::SourceAddress ways;
  REQUIRE(ways.ParseFromString(handle.ucx_worker()));
  return ways;
}

pb::MemoryHandle with_ways(pb::MemoryHandle handle, const pb::SourceAddress& ways) {
  handle.set_ucx_worker(ways.SerializeAsString());
  return handle;
}

/// A source in another process, and a reader in this one that has not met it yet.
struct two_processes {
  std::vector<std::byte> offered = pattern();
  source_process source{{offered}};
  captured_log log;
  std::vector<std::byte> memory = std::vector<std::byte>(size);
  std::unique_ptr<bulk_transport> transport = must(make_bulk_transport(memory));
};

}  // namespace

TEST_CASE("a handle in this process stops working when it is replaced or its transport ends, even in mid-read") {
  auto offered = pattern();
  std::vector<std::byte> memory(size);
  auto from = must(make_bulk_transport(offered));
  const auto to = must(make_bulk_transport(memory));
  to->add_peer(peer, must(from->add_reader(peer)));
  auto replaced = begin_endless_read(*to);
  const auto handle = must(from->add_reader(peer));
  CHECK(fails_with(outcome(std::move(replaced)), "withdrawn"));

  to->add_peer(peer, handle);
  auto orphaned = begin_endless_read(*to);
  from.reset();
  offered = std::vector<std::byte>{};
  CHECK(fails_with(outcome(std::move(orphaned)), "withdrawn"));
}

TEST_CASE_FIXTURE(two_processes, "a direct read needs no help from the source, and takes any number of copies") {
  if (!source.may_be_read_directly())
    return;
  transport->add_peer(peer, source.handle);
  source.freeze();
  check_scattered_reads(*transport, memory);

  std::mt19937 random{3};
  for (const std::size_t longest : {1UL, 5000UL, size}) {
    auto expected = memory;
    std::vector<bulk_copy> copies(longest == size ? 9 : 2500);
    for (auto& copy : copies) {
      const auto bytes = random() % (longest + 1);
      copy = {.from = random() % (size - bytes + 1), .to = random() % (size - bytes + 1), .bytes = bytes};
      std::copy_n(offered.data() + copy.from, bytes, expected.data() + copy.to);
    }
    CHECK(outcome(read(*transport, copies)) == absl::OkStatus());
    CHECK((memory == expected));
  }
  CHECK(log.count("reading from worker 7") == 1);
  CHECK(log.count("with process_vm_readv") == 1);
}

TEST_CASE_FIXTURE(two_processes, "a direct read fails if the source goes in the middle of it") {
  if (!source.may_be_read_directly())
    return;
  transport->add_peer(peer, source.handle);
  auto endless = begin_endless_read(*transport);
  SUBCASE("killed") {
    source.signal(SIGKILL);
  }
  SUBCASE("its memory withdrawn") {
    source.withdraw();
  }
  CHECK(fails_with(outcome(std::move(endless)), "has ended, or has withdrawn"));
  std::ranges::fill(memory, std::byte{0});
  CHECK_FALSE(outcome(read(*transport, {{0, 0, size}})).ok());
  CHECK(std::count(memory.begin(), memory.end(), std::byte{0}) == size);
}

TEST_CASE_FIXTURE(two_processes, "a long direct read holds up no other peer, and writes nothing after its abort") {
  if (!source.may_be_read_directly())
    return;
  transport->add_peer(peer, source.handle);
  transport->add_peer(peer + 1, source.handle);
  auto endless = begin_endless_read(*transport);
  source.freeze();
  CHECK(outcome(read(*transport, {{0, 0, size}}, peer + 1)) == absl::OkStatus());
  transport->abort_reads(peer);
  CHECK(fails_with(outcome(std::move(endless)), "given up"));
  std::ranges::fill(memory, std::byte{0});
  CHECK(outcome(read(*transport, {{0, 0, 1}})) == absl::OkStatus());
  CHECK(std::count(memory.begin(), memory.end(), std::byte{0}) == size - 1);
}

TEST_CASE_FIXTURE(two_processes, "a source that its process id does not lead to is read over UCX") {
  if (!source.may_be_read_directly())
    return;
  auto ways = ways_of(source.handle);
  std::string reason;
  SUBCASE("another pid namespace") {
    ways.mutable_process()->set_pid_scope("another");
    reason = "pid namespace";
  }
  SUBCASE("the id names a process with other bytes at the same addresses") {
    std::ranges::fill(offered, std::byte{0});
    ways.mutable_process()->set_pid(::getpid());
    reason = "has ended";
  }
  transport->add_peer(peer, with_ways(source.handle, ways));
  check_scattered_reads(*transport, memory);
  CHECK(log.count("over UCX (sysv/memory)") == 1);
  CHECK(log.count(reason) == 1);
}

TEST_CASE_FIXTURE(two_processes, "a reader that the kernel refuses direct reads turns to UCX") {
  if (!source.may_be_read_directly())
    return;
  transport->add_peer(peer, source.handle);
  // A completion runs on the transport's thread.
  const auto refuse = [](const absl::Status&) { forbid(SYS_process_vm_readv, EPERM); };
  SUBCASE("from the start") {
    transport->read(/*peer=*/0, {}, refuse);
  }
  SUBCASE("later") {
    transport->read(peer, {}, refuse);
    CHECK(fails_with(outcome(read(*transport, {{0, 0, 1}})), "the kernel refuses"));
  }
  check_scattered_reads(*transport, memory);
  CHECK(log.count("over UCX (sysv/memory), since the kernel refuses process_vm_readv") == 1);
}

TEST_CASE_FIXTURE(two_processes, "a malformed handle fails its reads") {
  auto handle = source.handle;
  handle.set_ucx_worker("\xff\xff");
  transport->add_peer(peer, handle);
  CHECK(fails_with(outcome(read(*transport, {{0, 0, 1}})), "malformed"));
}

TEST_CASE("a direct read from a mapped file that has shrunk is an error, and no signal") {
  const scratch_folder folder;
  const auto path = folder.write("source", std::string(size, 'x'));
  const auto mapping = map_file(path, PROT_READ);
  const source_process source{{{mapping.get(), size}}};
  if (!source.may_be_read_directly())
    return;
  std::vector<std::byte> memory(size);
  const auto transport = must(make_bulk_transport(memory));
  transport->add_peer(peer, source.handle);
  std::filesystem::resize_file(path, size / 2);
  CHECK(fails_with(outcome(read(*transport, {{0, 0, size}})), "may have shrunk"));
  CHECK(outcome(read(*transport, {{0, 0, size / 2}})) == absl::OkStatus());
}

TEST_CASE("a source that can get no shared memory for UCX is still read directly") {
  auto offered = pattern();
  const source_process source{{offered}, [] { forbid(SYS_shmget, ENOSPC); }};
  if (!source.may_be_read_directly())
    return;
  CHECK(ways_of(source.handle).whole().empty());
  std::vector<std::byte> memory(size);
  const auto transport = must(make_bulk_transport(memory));
  transport->add_peer(peer, source.handle);
  check_scattered_reads(*transport, memory);
}

}  // namespace dynamo::test::reading
