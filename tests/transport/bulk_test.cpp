#include "transport/bulk.hpp"

#include <cstdlib>
#include <optional>

#include "base/files.hpp"
#include "support/captured_log.hpp"
#include "transport/reading.hpp"

namespace dynamo::test::reading {
namespace {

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

  for (const std::string way : {"this process", "sysv,self", "tcp", "sysv,self,cma"}) {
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
  for (const std::string transports : {"sysv,self", "tcp"}) {
    CAPTURE(transports);
    ::setenv("UCX_TLS", transports.c_str(), 1);
    auto offered = pattern();
    const source_process source{{offered}};
    const captured_log log;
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
    CHECK(log.count(transports == "tcp" ? "over UCX (tcp/lo)" : "over UCX (sysv/memory)") == 1);
  }
}

}  // namespace dynamo::test::reading
