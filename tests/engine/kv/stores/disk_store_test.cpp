#include <absl/strings/escaping.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "base/files.hpp"
#include "engine/kv/stores/block_format.hpp"
#include "store_rig.hpp"
#include "support/loopback.hpp"
#include "support/process.hpp"

namespace dynamo::test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr std::uint64_t file_bytes = 8192;  // A block of 5000 bytes and its header, in whole pages.

class disk_rig : public store_rig {
public:
  /// Returns once the store has deleted what it found too much.
  disk_store open(std::uint64_t capacity = 32, const std::string& node = "decode") const {
    auto store = must(try_open(root, capacity * file_bytes, node));
    write(*store.medium, 0, 0);
    return store;
  }

  absl::StatusOr<disk_store> try_open(const fs::path& folder, std::uint64_t bytes, const std::string& node) const {
    pb::TierSettings settings;
    settings.set_disk_bytes(bytes);
    settings.set_disk_dir(folder);
    return open_disk_store(settings, node, blocks);
  }

  fs::path blocks_folder(const std::string& replica = "decode-0") const {
    return root / replica / block_format{blocks}.folder();
  }

  fs::path file_of(int block) const { return blocks_folder() / block_name(hash_of(block)); }

  /// Those that hold anything.
  int files() const {
    int count = 0;
    for (const auto& entry : fs::recursive_directory_iterator{root})
      count += entry.is_regular_file() && entry.file_size() > 0 ? 1 : 0;
    return count;
  }

  scratch_folder scratch;
  fs::path root = scratch.path() / "new" / "kv";
};

std::string content_of(const fs::path& file) {
  return must(read_text_file(file, 1 << 20));
}

}  // namespace

TEST_CASE("a block's file keeps its name and its bytes") {
  const disk_rig rig;
  std::string bytes;
  for (int i = 0; i < 5000; ++i)
    bytes += static_cast<char>(i % 251);
  std::ranges::copy(std::as_bytes(std::span{bytes}), rig.slot(0).begin());
  const block_descriptor block{.hash = {.low = 0xbde876ea676754e6, .high = 0xcafa74017debccdf}};
  const auto store = rig.open();
  REQUIRE(store_rig::await([&](const auto& done) { store.medium->write({block}, done); }).blocks == 1);

  const auto file =
      content_of(rig.root / "decode-0/v1-126eff988972126c81149516a9f69e5a/cafa74017debccdfbde876ea676754e6.kv");
  CHECK(absl::BytesToHexString(file.substr(0, 64)) ==
        "44594e4b56424c4b0100000000000000"
        "5a9ef6a9169514816c12728998ff6e12"
        "e6546767ea76e8bddfcceb7d0174faca"
        "131b1f2086ec0f97cbc3c01fc48da18d");
  CHECK(file.substr(64) == bytes);
}

TEST_CASE("blocks come back from the disk until they are erased, and only their owner may read them") {
  const disk_rig rig;
  const auto store = rig.open();
  CHECK(store.capacity == 32);
  CHECK(rig.write(*store.medium, 0, 20).blocks == 20);
  CHECK(rig.read(*store.medium, 0, 20).blocks == 20);
  for (const auto& entry : fs::recursive_directory_iterator{rig.scratch.path()})
    CHECK((entry.status().permissions() & (fs::perms::group_all | fs::perms::others_all)) == fs::perms::none);

  store.medium->erase(store_rig::hashes(12, 14));
  CHECK(rig.write(*store.medium, 12, 13).blocks == 1);
  const auto rest = rig.read(*store.medium, 0, 20);
  CHECK(rest.blocks == 13);
  CHECK(absl::IsNotFound(rest.status));
  CHECK(rig.files() == 19);
}

TEST_CASE("a restart with a full folder keeps the blocks last used, within a cap that has shrunk") {
  const disk_rig rig;
  {
    const auto store = rig.open(8);
    for (int block = 0; block < 8; ++block)
      rig.write(*store.medium, block, block + 1);
    rig.read(*store.medium, 1, 3);
  }
  CHECK(rig.open(8).found.size() == 8);
  const auto store = rig.open(4);
  const auto hash = store_rig::hash_of;
  CHECK(store.found == std::vector{hash(6), hash(7), hash(2), hash(1)});
  CHECK(rig.files() == 4);
  CHECK(rig.read(*store.medium, 6, 8).blocks == 2);
}

TEST_CASE("the blocks of changed weights or another layout are a miss, and are deleted") {
  for (int change = 0; change < 5; ++change) {
    CAPTURE(change);
    disk_rig rig;
    rig.write(*rig.open().medium, 0, 4);
    const auto old_file = content_of(rig.file_of(0));
    auto& format = rig.blocks.format;
    format.set_weights(change == 0 ? "tuned" : format.weights());
    format.set_dtype(change == 1 ? "f32" : format.dtype());
    format.set_layout(change == 2 ? "other" : format.layout());
    format.set_block_size(change == 3 ? 32 : format.block_size());
    rig.blocks.block_bytes -= change == 4 ? 8 : 0;
    const auto store = rig.open();
    CHECK(store.found.empty());
    CHECK(rig.files() == 0);
    CHECK(absl::IsNotFound(rig.read(*store.medium, 0, 4).status));
    std::ofstream{rig.file_of(0)} << old_file;
    CHECK(absl::IsDataLoss(rig.read(*store.medium, 0, 4).status));
  }
}

TEST_CASE("a damaged file is deleted, and the blocks before it count") {
  const disk_rig rig;
  const auto store = rig.open();
  rig.write(*store.medium, 0, 4);
  const auto good = content_of(rig.file_of(2));
  std::vector<std::string> damaged{"", good.substr(0, 64), good.substr(0, good.size() - 1), good + "x",
                                   content_of(rig.file_of(3))};
  for (std::size_t at = 0; at < good.size(); at += at < 64 ? 1 : 4999 / 7)
    damaged.emplace_back(good)[at] ^= 1;
  for (const auto& content : damaged) {
    std::ofstream{rig.file_of(2)} << content;
    const auto result = rig.read(*store.medium, 0, 4);
    CHECK(result.blocks == 2);
    CHECK(absl::IsDataLoss(result.status));
    CHECK(fails_with(result.status, rig.file_of(2).string() + " is damaged"));
    CHECK_FALSE(fs::exists(rig.file_of(2)));
  }
  rig.write(*store.medium, 2, 3);
  CHECK(rig.read(*store.medium, 0, 4).blocks == 4);
}

TEST_CASE("each replica has a folder of its own, and a later one takes the best that is free") {
  disk_rig rig;
  {
    const auto first = rig.open();
    const auto second = rig.open();
    rig.write(*first.medium, 0, 1);
    rig.write(*second.medium, 1, 3);
    rig.write(*rig.open(32, "decode-1").medium, 3, 6);
  }
  fs::last_write_time(rig.root / "decode-0/dynamo-kv.lock", fs::file_time_type::clock::now() - 1h);
  {
    const auto first = rig.open();
    const auto second = rig.open();
    CHECK(first.found.size() == 2);
    CHECK(second.found.size() == 1);
    rig.blocks.format.set_weights("tuned");
    rig.write(*rig.open().medium, 0, 5);
  }
  fs::last_write_time(rig.root / "decode-2/dynamo-kv.lock", fs::file_time_type::clock::now() - 2h);
  CHECK(rig.open().found.size() == 5);
}

TEST_CASE("opening deletes leftovers and abandoned folders, and nothing that is not ours") {
  const disk_rig rig;
  const auto format = block_format{rig.blocks}.folder();
  const auto block = block_name(store_rig::hash_of(0));
  const auto newer = "v2-" + std::string(32, 'a');
  const auto running = rig.open(32, "running");
  rig.write(*running.medium, 0, 1);
  for (const auto* node : {"decode", "gone", "recent", "mixed"})
    rig.write(*rig.open(32, node).medium, 0, 1);
  const auto add = [&](const fs::path& path) { return rig.scratch.write(("new/kv" / path).string(), "x"); };
  const fs::path own = "decode-0";
  const std::vector ours{add(own / format / "unfinished"), add(own / newer / block), rig.root / "gone-0",
                         rig.root / "mixed-0" / format};
  const std::vector kept{add(own / "notes"),
                         add(own / format / "notes.kv"),
                         add(own / newer / "notes"),
                         add(own / "photos" / block),
                         add("mixed-0/notes"),
                         add(fs::path{"decode-1"} / newer / block),
                         rig.blocks_folder("recent-0") / block,
                         rig.blocks_folder("running-0") / block};
  fs::create_directory_symlink(rig.root / "decode-1" / newer, rig.root / own / ("v3-" + std::string(32, 'a')));
  for (const auto& [folder, days] : {std::pair{"gone-0", 8}, {"mixed-0", 8}, {"running-0", 8}, {"recent-0", 6}})
    fs::last_write_time(rig.root / folder / "dynamo-kv.lock", fs::file_time_type::clock::now() - days * 24h);

  const auto store = rig.open();
  CHECK(store.found.size() == 1);
  rig.open();
  CHECK(fs::exists(rig.blocks_folder("decode-2")));
  for (const auto& path : ours)
    CHECK_MESSAGE(!fs::exists(path), path);
  for (const auto& path : kept)
    CHECK_MESSAGE(fs::exists(path), path);
}

TEST_CASE("a write that finds no room fails and leaves no part of a file") {
  const disk_rig rig;
  const auto store = rig.open();
  rig.write(*store.medium, 0, 2);
  rlimit usual{};
  REQUIRE(::getrlimit(RLIMIT_FSIZE, &usual) == 0);
  const rlimit tight{.rlim_cur = 1000, .rlim_max = usual.rlim_max};
  REQUIRE(::setrlimit(RLIMIT_FSIZE, &tight) == 0);
  const auto result = rig.write(*store.medium, 1, 4);
  ::setrlimit(RLIMIT_FSIZE, &usual);

  CHECK(result.blocks == 0);
  CHECK(fails_with(result.status, "cannot write " + rig.file_of(1).string() + ": File too large"));
  CHECK(rig.files() == 2);
  CHECK(rig.read(*store.medium, 0, 4).blocks == 2);
  CHECK(rig.write(*store.medium, 2, 4).blocks == 2);
}

TEST_CASE("a store outlives its folder, and keeps out of one that has taken its name") {
  const disk_rig rig;
  const auto store = rig.open();
  rig.write(*store.medium, 0, 4);
  fs::remove_all(rig.root);
  CHECK(absl::IsNotFound(rig.read(*store.medium, 0, 4).status));
  const auto newcomer = rig.open();
  CHECK(rig.write(*store.medium, 0, 4).blocks == 4);
  CHECK(rig.read(*store.medium, 0, 4).blocks == 4);
  CHECK(fs::is_empty(rig.blocks_folder()));
}

TEST_CASE("a disk store that cannot work says why") {
  const disk_rig rig;
  CHECK(fails_with(rig.try_open(rig.root, file_bytes - 1, "a").status(), "too small for one block, which takes 8KiB"));
  const auto file = rig.scratch.write("file", "x");
  CHECK(fails_with(rig.try_open(file, file_bytes, "a").status(), file.string() + "/a-0: Not a directory"));
}

// The other process of the next test.
TEST_CASE("endless writer" * doctest::skip()) {
  disk_rig rig;
  fs::remove(rig.scratch.path());
  rig.root = fs::current_path();
  const auto store = rig.open();
  rig.write(*store.medium, 0, 32);
  for (const auto end = std::chrono::steady_clock::now() + 60s; std::chrono::steady_clock::now() < end;)
    store_rig::await([&](const auto& done) { store.medium->write(store_rig::batch_of(0, 32), done); });
}

TEST_CASE("a process that is killed in the middle of a write leaves only whole blocks") {
  disk_rig rig;
  rig.root = rig.scratch.path();
  const auto unfinished = rig.blocks_folder() / "unfinished";
  auto writer = spawn({"/proc/self/exe", "--no-skip", "--test-case=endless writer"}, rig.root / "log");
  const bool was_caught = eventually([&] {
    ::kill(writer, SIGCONT);
    std::this_thread::sleep_for(1ms);
    ::kill(writer, SIGSTOP);
    ::waitpid(writer, nullptr, WUNTRACED);
    return fs::exists(rig.file_of(31)) && fs::exists(unfinished);
  });
  CHECK(rig.open().found.empty());
  kill_child(writer);
  REQUIRE(was_caught);
  fs::remove_all(rig.root / "decode-1");

  const auto store = rig.open();
  CHECK(store.found.size() == 32);
  CHECK(rig.read(*store.medium, 0, 32).blocks == 32);
  CHECK_FALSE(fs::exists(unfinished));
}

}  // namespace dynamo::test
