#include "base/snapshot.hpp"

#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <fstream>
#include <random>
#include <thread>

#include "base/checksum.hpp"
#include "support/captured_log.hpp"
#include "support/environment.hpp"

namespace {
thread_local bool pretends_nfs = false;
}

/// Takes the place of the C library's in this program, since mounting a file system takes privileges.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int statfs(const char* path, struct statfs* facts) noexcept {
  const auto result = static_cast<int>(::syscall(SYS_statfs, path, facts));
  if (result == 0 && pretends_nfs)
    facts->f_type = 0x6969;
  return result;
}

namespace dynamo::test {
namespace {

namespace fs = std::filesystem;

std::string_view text_of(const snapshot& found) {
  return {reinterpret_cast<const char*>(found.payload.data()), found.payload.size()};
}

absl::Status fill(snapshot_draft& draft, std::string_view payload) {
  DYNAMO_ASSIGN_OR_RETURN(const auto room, draft.reserve("manifest", payload.size()));
  std::ranges::copy(std::as_bytes(std::span{payload}), room.begin());
  return absl::OkStatus();
}

struct snapshot_rig {
  snapshot get(std::string_view payload, const std::function<bool()>& gives_up = {}) const {
    return must(store.open_or_build(id, [&](snapshot_draft& draft) { return fill(draft, payload); }, gives_up));
  }

  std::ptrdiff_t file_count() const { return std::distance(fs::directory_iterator{store.folder()}, {}); }

  /// Starts a process that stops halfway through building `id`.
  pid_t start_stuck_builder() const {
    const pid_t child = ::fork();
    REQUIRE(child >= 0);
    if (child == 0) {
      const auto build = [](snapshot_draft& draft) {
        fill(draft, "half").IgnoreError();
        ::raise(SIGSTOP);
        return absl::OkStatus();
      };
      ::_exit(store.open_or_build(id, build).ok() ? 0 : 1);
    }
    int status = 0;
    REQUIRE(::waitpid(child, &status, WUNTRACED) == child);
    REQUIRE(WIFSTOPPED(status));
    return child;
  }

  static int end(pid_t child, int signal) {
    int status = 0;
    ::kill(child, signal);
    ::waitpid(child, &status, 0);
    return status;
  }

  captured_log log;
  scratch_folder scratch;
  snapshot_store store{true, scratch.path() / "deep/snapshots"};
  snapshot_id id{.kind = "sample", .name = "/some/model", .key = "first"};
};

}  // namespace

TEST_CASE("the checksum is XXH3 at every length") {
  CHECK(checksum({}) == 0x2D06800538D394C2U);
  const std::string text(100'000, 'a');
  CHECK(checksum(std::as_bytes(std::span{text})) == 0x08F809EF04C54838U);
}

TEST_CASE_FIXTURE(snapshot_rig, "a snapshot is built once, in place, and then mapped") {
  CHECK(absl::IsNotFound(store.open(id).status()));
  const std::byte* room = nullptr;
  const auto built = must(store.open_or_build(id, [&](snapshot_draft& draft) {
    must(draft.reserve("dropped", 100'000))[0] = std::byte{1};
    room = must(draft.reserve("kept", 3)).data();
    return absl::OkStatus();
  }));
  CHECK(built.payload.data() == room);
  CHECK_FALSE(built.restored);

  const auto found = get("not asked for");
  CHECK(found.restored);
  CHECK(found.manifest == "kept");
  CHECK(text_of(found) == std::string(3, '\0'));
  CHECK(found.payload_checksum == checksum(built.payload));
  CHECK(reinterpret_cast<std::uintptr_t>(found.payload.data()) % 4096 == 0);
  CHECK(found.file == built.file);
  CHECK(fs::status(found.file).permissions() == (fs::perms::owner_read | fs::perms::owner_write));
  CHECK(fs::status(store.folder()).permissions() == fs::perms::owner_all);
  CHECK(file_count() == 1);
  CHECK(log.lines().empty());
}

TEST_CASE_FIXTURE(snapshot_rig, "a payload may be empty, and a large one starts on a huge page of the file") {
  get("");
  CHECK(must(store.open(id)).payload.empty());
  id.name = "large";
  CHECK(fs::file_size(get(std::string(16 << 20, 'x')).file) == 18 << 20);
  CHECK(store.open(id).ok());
}

TEST_CASE_FIXTURE(snapshot_rig, "a stale snapshot is replaced, and those who have it keep it") {
  const auto old = get("old");
  SUBCASE("by its key") {
    id.key = "other";
  }
  SUBCASE("by its version") {
    ++id.version;
  }
  CHECK(absl::IsFailedPrecondition(store.open(id).status()));
  CHECK(text_of(get("new")) == "new");
  CHECK(text_of(must(store.open(id))) == "new");
  CHECK(text_of(old) == "old");
  CHECK(file_count() == 1);
  CHECK(log.lines().size() == 1);
  CHECK(log.count("stale") == 1);
}

TEST_CASE_FIXTURE(snapshot_rig, "no changed byte and no wrong length is taken for good") {
  const std::string payload(5000, 'p');
  const auto file = get(payload).file;
  const auto size = fs::file_size(file);
  const auto head_bytes = 80 + id.key.size() + std::string_view{"manifest"}.size();
  const auto flip = [&](std::size_t offset, unsigned bit) {
    std::fstream stream{file};
    const auto byte = stream.seekg(static_cast<std::streamoff>(offset)).get();
    stream.seekp(static_cast<std::streamoff>(offset)).put(static_cast<char>(byte ^ (1 << bit)));
  };
  std::mt19937 random{1};
  for (std::size_t round = 0; round < 2 * head_bytes; ++round) {
    const auto offset = round < head_bytes ? round : size - 1 - (random() % payload.size());
    const auto bit = random() % 8;
    CAPTURE(offset);
    flip(offset, bit);
    const bool is_version = offset >= 16 && offset < 20;
    CHECK((is_version ? absl::IsFailedPrecondition : absl::IsDataLoss)(store.open(id).status()));
    flip(offset, bit);
  }
  REQUIRE(store.open(id).ok());
  for (const auto length : std::vector<std::size_t>{size + 1, size - 1, 4096, 79, 0}) {
    fs::resize_file(file, length);
    CHECK(absl::IsDataLoss(store.open(id).status()));
  }
  CHECK(text_of(get("again")) == "again");
  CHECK(store.open(id).ok());
  CHECK(log.lines().size() == 1);
  CHECK(log.count("damaged") == 1);
}

TEST_CASE_FIXTURE(snapshot_rig, "a build that fails leaves nothing") {
  const auto failed = store.open_or_build(id, [](snapshot_draft& draft) {
    must(draft.reserve("", 10));
    return invalid("the source died");
  });
  CHECK(fails_with(failed.status(), "the source died"));
  CHECK(file_count() == 0);
}

TEST_CASE_FIXTURE(snapshot_rig, "of many threads one builds, and the others map what it built") {
  std::atomic<int> builds = 0;
  std::atomic<int> waiting = 0;
  std::array<absl::StatusOr<snapshot>, 6> results;
  const auto build = [&](snapshot_draft& draft) {
    ++builds;
    while (waiting + builds < std::ssize(results))
      std::this_thread::yield();
    return fill(draft, "shared");
  };
  std::vector<std::jthread> threads;
  threads.reserve(results.size());
  for (auto& result : results)
    threads.emplace_back([&] {
      result = store.open_or_build(id, build, [&, counted = false]() mutable {
        waiting += std::exchange(counted, true) ? 0 : 1;
        return false;
      });
    });
  threads.clear();
  CHECK(builds == 1);
  for (const auto& result : results)
    CHECK(text_of(must(result)) == "shared");
  CHECK(file_count() == 1);
}

TEST_CASE_FIXTURE(snapshot_rig, "a process waits for another's build") {
  const auto builder = start_stuck_builder();
  CHECK(absl::IsNotFound(store.open(id).status()));
  store.remove_unused();
  CHECK(file_count() == 1);

  SUBCASE("and maps it") {
    CHECK(text_of(get("own", [&] { return end(builder, SIGCONT) != 0; })) == "half");
  }
  SUBCASE("and takes over if that is killed") {
    CHECK(text_of(get("own", [&] { return end(builder, SIGKILL) == 0; })) == "own");
    CHECK(text_of(must(store.open(id))) == "own");
  }
  SUBCASE("until it gives up") {
    int polls = 0;
    const auto own = get("own", [&] { return ++polls == 3; });
    CHECK(text_of(own) == "own");
    CHECK(own.file.empty());
    CHECK(log.count("another builder has not finished") == 1);
    CHECK(end(builder, SIGCONT) == 0);
  }
  CHECK(file_count() == 1);
}

TEST_CASE_FIXTURE(snapshot_rig, "what killed builders leave does not pile up") {
  for (const auto* name : {"a", "a", "b", "c"}) {
    id.name = name;
    end(start_stuck_builder(), SIGKILL);
    CHECK(absl::IsNotFound(store.open(id).status()));
    CHECK(file_count() == 1);
  }
}

TEST_CASE_FIXTURE(snapshot_rig, "a snapshot that cannot be saved is built in memory") {
  rlimit before{};
  REQUIRE(::getrlimit(RLIMIT_FSIZE, &before) == 0);
  auto limit = before;
  std::string_view reason;
  SUBCASE("for want of a folder") {
    store = {true, scratch.write("file", "") / "below"};
    reason = "cannot make its folder";
  }
  SUBCASE("for want of space") {
    limit.rlim_cur = 8192;
    reason = "cannot reserve";
  }
  SUBCASE("with a folder in its place") {
    fs::create_directories(store.file_of(id));
    reason = "cannot rename";
  }
  const std::string payload(10'000, 'p');
  ::setrlimit(RLIMIT_FSIZE, &limit);
  const auto own = store.open_or_build(id, [&](snapshot_draft& draft) { return fill(draft, payload); });
  ::setrlimit(RLIMIT_FSIZE, &before);
  CHECK((text_of(must(own)) == payload));
  CHECK(own->file.empty());
  CHECK(log.count(reason) == 1);
  CHECK_FALSE(fs::exists(store.file_of(id).replace_extension(".draft")));
}

TEST_CASE_FIXTURE(snapshot_rig, "with snapshots off nothing is read or written") {
  get("saved");
  store = {false, store.folder()};
  const auto own = get("own");
  CHECK(text_of(own) == "own");
  CHECK(own.manifest == "manifest");
  CHECK(own.file.empty());
  CHECK(log.lines().empty());
}

TEST_CASE_FIXTURE(snapshot_rig, "only snapshots that nobody has opened for 30 days are removed") {
  const auto age = [](const fs::path& file, int days) {
    fs::last_write_time(file, fs::file_time_type::clock::now() - std::chrono::days{days});
    return file;
  };
  const auto aged = [&](const char* name, int days) {
    id.name = name;
    return age(get(name).file, days);
  };
  std::vector kept{aged("recent", 29), aged("opened", 31)};
  REQUIRE(store.open(id).ok());
  for (const auto* name : {"notes.snapshot", "notes.draft", "notes-0123456789abcdef.snapshot"})
    kept.push_back(age(scratch.write(std::string{"deep/snapshots/"} + name, "a user's file"), 100));
  const auto unused = aged("unused", 31);
  aged("new", 0);
  CHECK_FALSE(fs::exists(unused));
  for (const auto& file : kept)
    CHECK_MESSAGE(fs::exists(file), file);
}

TEST_CASE("a file's identity changes with the file, even if its size and time are put back") {
  const scratch_folder scratch;
  const auto file = scratch.write("a", "one");
  const auto first = must(file_identity(file));
  fs::create_symlink(file, scratch.path() / "link");
  CHECK(must(file_identity(scratch.path() / "link")) == first);
  const auto other = scratch.write("b", "two");
  fs::last_write_time(other, fs::last_write_time(file));
  fs::rename(other, file);
  CHECK(must(file_identity(file)) != first);
  CHECK(absl::IsNotFound(file_identity(other).status()));
}

TEST_CASE_FIXTURE(snapshot_rig, "on a network file system nothing is mapped, made or removed, and one line says so") {
  pretends_nfs = true;
  CHECK(get("in memory").file.empty());
  CHECK_FALSE(fs::exists(store.folder()));

  pretends_nfs = false;
  const auto theirs = id;
  get("another host's");
  pretends_nfs = true;
  CHECK(absl::IsNotFound(store.open(id).status()));
  id.key = "this host's";
  CHECK(text_of(get("ours")) == "ours");
  pretends_nfs = false;

  CHECK(text_of(must(store.open(theirs))) == "another host's");
  CHECK(log.lines().size() == 1);
  CHECK(log.count("set snapshot_dir") == 1);
}

}  // namespace dynamo::test
