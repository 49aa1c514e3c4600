// Moves scattered KV blocks by each of the transport's paths, in turns with memcpy of the same blocks on one core.
#include <spdlog/spdlog.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <future>
#include <numeric>
#include <random>
#include <thread>

#include "base/pages.hpp"
#include "base/unique_fd.hpp"
#include "measure.hpp"
#include "transport/bulk.hpp"

namespace dynamo::bench {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t block_bytes = 368'640;  // 16 tokens of SmolLM2-135M in f16.
constexpr std::size_t batch_blocks = 125;     // A prompt of 2,000 tokens.
constexpr std::size_t batches = 24;
constexpr std::size_t pool_bytes = batches * batch_blocks * block_bytes;
constexpr double batch_gigabytes = batch_blocks * block_bytes / 1e9;
constexpr int passes = 3;
constexpr replica_id peer = 1;

// What a pool was filled with.
enum filling : std::uint64_t { source_filling, twin_filling, target_filling };

struct path {
  const char* title;
  bool other_process = true;
  const char* transports = nullptr;  // UCX_TLS
  bool huge_pages = true;            // At the source.
};

constexpr std::array paths{
    path{.title = "Same process", .other_process = false},
    path{.title = "Two processes"},
    path{.title = "Two processes, source in small pages", .huge_pages = false},
    path{.title = "Two processes, UCX over shared memory", .transports = "sysv,self"},
    path{.title = "Two processes, UCX over TCP on loopback", .transports = "tcp"},
};

/// Allocated as a worker's is. No two words are alike, within a pool or across fillings.
class pool {
public:
  static absl::StatusOr<pool> make(filling kind, bool huge_pages = true) {
    pool made;
    DYNAMO_ASSIGN_OR_RETURN(made.memory_, map_pages(pool_bytes));
    if (huge_pages)
      prefer_huge_pages(made.memory_, pool_bytes);
    const auto all = made.words(0, pool_bytes);
    std::iota(all.begin(), all.end(), word_at(kind, 0));
    return made;
  }

  std::span<std::byte> bytes() const { return {memory_.get(), pool_bytes}; }

  bool has_received(const bulk_copy& copy, filling kind) const {
    auto expected = word_at(kind, copy.from);
    return std::ranges::all_of(words(copy.to, copy.bytes), [&](std::uint64_t word) { return word == expected++; });
  }

private:
  static std::uint64_t word_at(filling kind, std::size_t offset) {
    return (kind * pool_bytes + offset) / sizeof(std::uint64_t);
  }

  std::span<std::uint64_t> words(std::size_t offset, std::size_t bytes) const {
    return {reinterpret_cast<std::uint64_t*>(memory_.get() + offset), bytes / sizeof(std::uint64_t)};
  }

  memory_block memory_;
};

/// A pool on offer.
struct source {
  pool memory;
  std::unique_ptr<bulk_transport> transport;
  pb::MemoryHandle handle;

  absl::Status open(const path& way) {
    DYNAMO_ASSIGN_OR_RETURN(memory, pool::make(source_filling, way.huge_pages));
    DYNAMO_ASSIGN_OR_RETURN(transport, make_bulk_transport(memory.bytes()));
    DYNAMO_ASSIGN_OR_RETURN(handle, transport->add_reader(peer));
    return absl::OkStatus();
  }
};

/// Leaves a source in a child, which ends with this process, and gives the clock of its CPU time.
absl::StatusOr<clockid_t> start_source(const path& way, pb::MemoryHandle& handle) {
  std::array<int, 2> ends{};
  if (::pipe(ends.data()) != 0)
    return system_error("cannot make a pipe", errno);
  const unique_fd from_child{ends[0]};
  unique_fd to_parent{ends[1]};
  const auto child = ::fork();
  if (child == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    source offer;
    if (offer.open(way).ok() && offer.handle.SerializeToFileDescriptor(to_parent.get())) {
      to_parent.reset();
      ::pause();
    }
    ::_exit(EXIT_FAILURE);
  }
  to_parent.reset();
  clockid_t clock = 0;
  if (!handle.ParseFromFileDescriptor(from_child.get()) || handle.region() == 0 ||
      ::clock_getcpuclockid(child, &clock) != 0)
    return absl::InternalError("the source's process did not start");
  return clock;
}

/// Batches that together move every block of one pool to another place in the other.
std::vector<std::vector<bulk_copy>> scatter(std::mt19937& random) {
  std::vector<std::size_t> from(batches * batch_blocks);
  std::iota(from.begin(), from.end(), 0);
  auto to = from;
  std::ranges::shuffle(from, random);
  std::ranges::shuffle(to, random);
  std::vector<std::vector<bulk_copy>> result(batches);
  for (std::size_t i = 0; i < from.size(); ++i)
    result[i % batches].push_back({.from = from[i] * block_bytes, .to = to[i] * block_bytes, .bytes = block_bytes});
  return result;
}

absl::Status read(bulk_transport& transport, const std::vector<bulk_copy>& copies) {
  const auto result = std::make_shared<std::promise<absl::Status>>();
  transport.read(peer, copies, [result](absl::Status status) { result->set_value(std::move(status)); });
  return result->get_future().get();
}

double seconds_on(clockid_t clock) {
  timespec now{};
  ::clock_gettime(clock, &now);
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) * 1e-9;
}

/// The seconds that each batch took on one clock.
class timings {
public:
  explicit timings(clockid_t clock) : clock_{clock} {}

  void start() { start_ = seconds_on(clock_); }
  void stop() { seconds_.push_back(seconds_on(clock_) - start_); }

  double percentile(std::size_t share) const {
    auto sorted = seconds_;
    std::ranges::sort(sorted);
    return sorted.at(sorted.size() * share / 100);
  }

  double median() const { return percentile(50); }

  std::string rate() const {
    return fmt::format("{:.2f} GB/s ({:.2f} to {:.2f})", batch_gigabytes / median(), batch_gigabytes / percentile(90),
                       batch_gigabytes / percentile(10));
  }

private:
  clockid_t clock_;
  double start_ = 0;
  std::vector<double> seconds_;
};

absl::Status compare_with_memcpy(const path& way) {
  if (way.transports != nullptr)
    ::setenv("UCX_TLS", way.transports, 1);
  source offer;
  clockid_t source_clock = CLOCK_PROCESS_CPUTIME_ID;
  if (way.other_process) {
    DYNAMO_ASSIGN_OR_RETURN(source_clock, start_source(way, offer.handle));
  } else {
    DYNAMO_RETURN_IF_ERROR(offer.open(way));
  }
  DYNAMO_ASSIGN_OR_RETURN(const auto twin, pool::make(twin_filling));
  DYNAMO_ASSIGN_OR_RETURN(const auto target, pool::make(target_filling));
  DYNAMO_ASSIGN_OR_RETURN(const auto transport, make_bulk_transport(target.bytes()));
  transport->add_peer(peer, offer.handle);

  timings plain{CLOCK_MONOTONIC};
  timings plain_cpu{CLOCK_PROCESS_CPUTIME_ID};
  timings moved{CLOCK_MONOTONIC};
  timings reader_cpu{CLOCK_PROCESS_CPUTIME_ID};
  timings source_cpu{source_clock};
  const auto timed = [](std::initializer_list<timings*> clocks, const auto& work) {
    std::ranges::for_each(clocks, &timings::start);
    work();
    std::ranges::for_each(clocks, &timings::stop);
  };
  std::mt19937 random{1};
  for (int pass = 0; pass < passes; ++pass) {
    const auto lists = scatter(random);
    for (std::size_t i = 0; i < batches; ++i) {
      // Half a pass apart, so that neither finds in a cache what the other has touched.
      timed({&plain_cpu, &plain}, [&] {
        for (const auto& [from, to, bytes] : lists[(i + batches / 2) % batches])
          std::memcpy(&target.bytes()[to], &twin.bytes()[from], bytes);
      });
      absl::Status status;
      timed({&source_cpu, &reader_cpu, &moved}, [&] { status = read(*transport, lists[i]); });
      DYNAMO_RETURN_IF_ERROR(status);
      if (!std::ranges::all_of(lists[i], [&](const auto& copy) { return target.has_received(copy, source_filling); }))
        return absl::DataLossError("a block arrived with wrong bytes");
    }
  }
  fmt::print("{}: {:.0f}% of memcpy\n  {} against {}\n", way.title, 100 * plain.median() / moved.median(), moved.rate(),
             plain.rate());
  fmt::print("  CPU for a batch: memcpy {:.2f} ms, reader {:.2f} ms", plain_cpu.median() * 1e3,
             reader_cpu.median() * 1e3);
  if (way.other_process)
    fmt::print(", source {:.2f} ms", source_cpu.median() * 1e3);
  fmt::print("\n");
  return absl::OkStatus();
}

double resident_bytes() {
  double all = 0;
  double resident = 0;
  std::ifstream{"/proc/self/statm"} >> all >> resident;
  return resident * ::getpagesize();
}

double descriptors() {
  return static_cast<double>(std::distance(std::filesystem::directory_iterator{"/proc/self/fd"}, {}));
}

absl::Status measure_overheads() {
  constexpr int readers = 32;
  DYNAMO_ASSIGN_OR_RETURN(const auto memory, map_pages(pool_bytes));
  const auto start = std::chrono::steady_clock::now();
  const auto start_cpu = thread_seconds();
  DYNAMO_ASSIGN_OR_RETURN(const auto transport, make_bulk_transport(std::span{memory.get(), pool_bytes}));
  fmt::print("Making a process's first transport: {:.1f} ms, {:.1f} ms of CPU\n",
             to_milliseconds(std::chrono::steady_clock::now() - start), (thread_seconds() - start_cpu) * 1e3);

  const auto bytes_before = resident_bytes();
  const auto descriptors_before = descriptors();
  latencies calls;
  absl::Status status;
  for (replica_id reader = 1; reader <= readers; ++reader) {
    calls.time([&] { status.Update(transport->add_reader(reader).status()); });
    std::this_thread::sleep_for(10ms);
  }
  fmt::print("Adding a reader: {}; {:.0f} KiB, {:.1f} descriptors\n", calls.summary(),
             (resident_bytes() - bytes_before) / readers / 1024, (descriptors() - descriptors_before) / readers);
  const auto idle_start = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
  std::this_thread::sleep_for(1s);
  fmt::print("Idle for a second with {} readers: {:.2f} ms of CPU\n", readers,
             (seconds_on(CLOCK_PROCESS_CPUTIME_ID) - idle_start) * 1e3);
  return status;
}

/// In a process of its own, which starts with no thread and no trace of UCX.
bool run_apart(const std::function<absl::Status()>& work) {
  std::fflush(nullptr);
  const auto child = ::fork();
  if (child == 0) {
    const auto status = work();
    if (!status.ok())
      fmt::print(stderr, "transfer_bench: {}\n", message_of(status));
    std::fflush(nullptr);
    ::_exit(status.ok() ? EXIT_SUCCESS : EXIT_FAILURE);
  }
  int outcome = 0;
  return child > 0 && ::waitpid(child, &outcome, 0) == child && outcome == 0;
}

bool run() {
  spdlog::set_pattern("(%v)");
  fmt::print(
      "{} batches of {} blocks of {} bytes, in pools of {:.1f} GB. Medians (10th to 90th percentile); all bytes are "
      "checked.\n",
      passes * batches, batch_blocks, block_bytes, pool_bytes / 1e9);
  const auto measure = [](const path& way) { return run_apart([&] { return compare_with_memcpy(way); }); };
  return std::ranges::all_of(paths, measure) && run_apart(measure_overheads);
}

}  // namespace
}  // namespace dynamo::bench

int main() {
  return dynamo::bench::run() ? EXIT_SUCCESS : EXIT_FAILURE;
}
