#include "engine/model/model_store.hpp"

#include <unistd.h>

#include <algorithm>
#include <future>
#include <random>

#include "engine/model/native_executor.hpp"
#include "kernels/cpu/backend.hpp"
#include "kernels/reference/backend.hpp"
#include "support/captured_log.hpp"
#include "tiny_model.hpp"

namespace dynamo::test {
namespace {

namespace fs = std::filesystem;

constexpr auto index_file = "model.safetensors.index.json";
constexpr auto first_shard = "model-1-of-2.safetensors";
constexpr auto last_shard = "model-2-of-2.safetensors";

struct store_rig {
  store_rig() { model.save(files); }

  model_store open(const fs::path& folder, const snapshot_store& where) const {
    return must(model_store::open({files.path().string(), folder, where}));
  }
  model_store open() const { return open(files.path(), snapshots); }

  /// As a worker with no peers does.
  held_weights start() const {
    auto store = open();
    auto found = store.restore();
    return found ? *std::move(found) : must(store.load({}));
  }

  /// Gives a snapshot of a hub cache these files of the model.
  fs::path cache_files(std::initializer_list<const char*> names) const {
    auto folder = hub.path() / "snapshots" / std::string(40, 'a');
    fs::create_directories(folder);
    for (const auto* name : names) {
      fs::copy_file(files.path() / name, folder / "incomplete");
      fs::rename(folder / "incomplete", folder / name);
    }
    return folder;
  }

  void save_as_shards(int count) {
    fs::remove(files.path() / "model.safetensors");
    fs::remove(files.path() / index_file);
    model.shards = count;
    model.save(files);
  }

  auto files_saved() const { return std::distance(fs::directory_iterator{saved.path()}, {}); }

  tiny_model model = tiny_model::named("qwen2");
  scratch_folder files;
  scratch_folder hub;
  scratch_folder saved;
  snapshot_store snapshots{true, saved.path()};
  captured_log log;
};

auto copy_of(const held_weights& weights) {
  return [image = weights.model->image()](snapshot_draft& draft) {
    std::ranges::copy(image.payload, must(draft.reserve(image.manifest, image.payload.size())).begin());
    return absl::OkStatus();
  };
}

absl::Status unreachable_peer(snapshot_draft& /*draft*/) {
  return absl::UnavailableError("the peer was asked");
}

}  // namespace

TEST_CASE_FIXTURE(store_rig, "weights are packed once, and again in place of the old when the model changes") {
  const auto first = start();
  CHECK(first.source == pb::Replica::FROM_STORAGE);
  const auto second = start();
  CHECK(second.source == pb::Replica::FROM_SNAPSHOT);
  CHECK(std::ranges::equal(first.model->image().payload, second.model->image().payload));
  CHECK(log.lines().empty());

  SUBCASE("a weight") {
    model.tensors.begin()->second.bytes[0] ^= 1;
    const scratch_folder next;
    model.save(next);
    for (const auto& file : fs::directory_iterator{next.path()})
      fs::rename(file, files.path() / file.path().filename());
  }
  SUBCASE("the configuration alone") {
    model.configure(R"({"rope_theta": 20000})");
    files.write("config.json", model.config);
  }
  const auto third = start();
  CHECK(third.source == pb::Replica::FROM_STORAGE);
  CHECK(third.model->fingerprint() != first.model->fingerprint());
  CHECK(log.count("stale") == 1);
  CHECK(files_saved() == 1);
}

TEST_CASE_FIXTURE(store_rig,
                  "of threads that start together one loads, and all share its copy, with or without a folder") {
  const auto plain_file = saved.write("file", "");
  for (const auto& where : {snapshots, snapshot_store{}, snapshot_store{true, plain_file / "below"}}) {
    std::vector<std::future<absl::StatusOr<held_weights>>> starts;
    starts.reserve(4);
    for (int i = 0; i < 4; ++i)
      starts.push_back(
          std::async(std::launch::async, [store = open(files.path(), where)]() mutable { return store.load({}); }));
    std::vector<held_weights> all;
    all.reserve(starts.size());
    for (auto& each : starts)
      all.push_back(must(each.get()));
    CHECK(std::ranges::count(all, pb::Replica::FROM_STORAGE, &held_weights::source) == 1);
    const auto& first = all.front().model->image();
    for (const auto& each : all)
      CHECK((first.file.empty() ? each.model == all.front().model : each.model->image().file == first.file));
  }
  CHECK(log.lines().size() == 1);
}

TEST_CASE_FIXTURE(store_rig,
                  "a host with no files keeps a peer's weights, but uses them only while a peer has the same") {
  auto theirs = start();
  const scratch_folder other_host;
  auto store = open(other_host.path() / "absent", {true, other_host.path()});
  CHECK(store.wanted().standing() == pb::WeightsKey::FAILS);
  CHECK(fails_with(store.receive(theirs.key, unreachable_peer, {}).status(), "was asked"));

  const auto ours = must(store.receive(theirs.key, copy_of(theirs), {}));
  CHECK(ours.source == pb::Replica::FROM_PEER);
  CHECK(ours.key.standing() == pb::WeightsKey::ON_TRUST);
  CHECK(ours.model->fingerprint() == theirs.model->fingerprint());
  CHECK_FALSE(store.restore());
  theirs.key.mutable_origin()->set_files("another copy");
  CHECK(must(store.receive(theirs.key, unreachable_peer, {})).source == pb::Replica::FROM_SNAPSHOT);
  theirs.key.set_fingerprint("other weights");
  CHECK(fails_with(store.receive(theirs.key, unreachable_peer, {}).status(), "was asked"));
}

TEST_CASE_FIXTURE(store_rig, "weights that are broken are an error that names the file, and do not pass for absent") {
  save_as_shards(2);
  auto opened_before = open();
  const auto dangle = [&](const char* name) {
    fs::remove(files.path() / name);
    fs::create_symlink("nowhere", files.path() / name);
  };
  std::string culprit;
  SUBCASE("a missing shard") {
    fs::remove(files.path() / (culprit = last_shard));
  }
  SUBCASE("a missing configuration") {
    fs::remove(files.path() / (culprit = "config.json"));
  }
  SUBCASE("a bad index") {
    files.write(culprit = index_file, "{}");
  }
  for (const auto* name : {"model.safetensors", index_file, "config.json"}) {
    SUBCASE(name) {
      dangle(name);
      culprit = name;
    }
  }
  const auto path = (files.path() / culprit).string();
  CHECK(fails_with(model_store::open({"model", files.path(), snapshots}).status(), path));
  CHECK(fails_with(opened_before.load({}).status(), path));
  CHECK(files_saved() == 0);
}

TEST_CASE_FIXTURE(store_rig, "whether weights can be read is decided for the effective user") {
  save_as_shards(2);
  fs::permissions(files.path(), fs::perms::all);
  for (const auto& file : fs::directory_iterator{files.path()})
    fs::permissions(file, fs::perms::all);
  fs::permissions(files.path() / last_shard, fs::perms::none);
  const bool is_root = ::geteuid() == 0;
  REQUIRE((!is_root || ::seteuid(65534) == 0));
  const auto status = model_store::open({"model", files.path(), snapshots}).status();
  REQUIRE((!is_root || ::seteuid(0) == 0));
  CHECK(fails_with(status, std::string{last_shard} + ": Permission denied"));
}

TEST_CASE_FIXTURE(store_rig, "a worker that began before its host's download had ended shares the one snapshot") {
  save_as_shards(2);
  const auto folder = cache_files({"config.json"});
  auto before = open(folder, snapshots);
  auto during = open(cache_files({index_file, first_shard}), snapshots);
  auto during_with_far_peer = open(folder, snapshots);
  CHECK(during.wanted().origin().files().empty());
  const auto theirs = must(open(cache_files({last_shard}), snapshots).load({}));

  CHECK(must(during.receive(theirs.key, unreachable_peer, {})).source == pb::Replica::FROM_SNAPSHOT);
  auto far = theirs.key;
  far.mutable_origin()->set_files("another host's");
  CHECK(must(during_with_far_peer.receive(far, unreachable_peer, {})).source == pb::Replica::FROM_SNAPSHOT);
  CHECK(open(folder, snapshots).restore());
  fs::remove(folder / last_shard);
  CHECK(must(before.receive(theirs.key, unreachable_peer, {})).source == pb::Replica::FROM_SNAPSHOT);
  CHECK(log.lines().empty());
}

TEST_CASE_FIXTURE(store_rig, "a peer's weights are not saved as those of a file that was replaced in the hub cache") {
  save_as_shards(1);
  const auto folder = cache_files({"config.json", "model.safetensors"});
  const auto old = must(open(folder, snapshots).load({}));
  model.tensors.begin()->second.bytes[0] ^= 1;
  model.save(files);
  cache_files({"model.safetensors"});
  const auto ours = must(open(folder, snapshots).receive(old.key, copy_of(old), {}));
  CHECK(ours.source == pb::Replica::FROM_STORAGE);
  CHECK(ours.key.fingerprint() != old.key.fingerprint());
}

TEST_CASE_FIXTURE(store_rig, "a manifest that does not describe its payload is refused, and not kept") {
  const auto good = start();
  const auto device = must(make_cpu_backend({}));
  CHECK(fails_with(packed_model::open(good.model->image(), *make_reference_backend()).status(), "another back end"));
  std::mt19937 random{1};
  int refused = 0;
  for (int round = 0; round < 300; ++round) {
    auto image = good.model->image();
    std::string manifest{image.manifest};
    manifest[random() % manifest.size()] = static_cast<char>(random());
    image.manifest = manifest;
    const auto opened = packed_model::open(image, *device);
    refused += opened.ok() ? 0 : 1;
    CHECK((!opened.ok() || make_native_executor(*opened, {.kv_cache_bytes = 1 << 20}, {}).ok()));
  }
  CHECK(refused > 100);

  const scratch_folder other_host;
  const auto nonsense = [](snapshot_draft& draft) { return draft.reserve("\xff", 64).status(); };
  CHECK(fails_with(open(files.path(), {true, other_host.path()}).receive(good.key, nonsense, {}).status(), "manifest"));
  CHECK(fs::is_empty(other_host.path()));
}

TEST_CASE_FIXTURE(store_rig, "a load that is stopped leaves nothing") {
  std::stop_source stop;
  stop.request_stop();
  CHECK(absl::IsCancelled(open().load(stop.get_token()).status()));
  CHECK(files_saved() == 0);
}

TEST_CASE_FIXTURE(store_rig, "steps are timed once for each number of threads, within any limits") {
  const auto weights = start();
  const auto timings = [&](const executor_options& options, bool may_measure) {
    const auto device = must(make_native_executor(*weights.model, options, {snapshots, "model", may_measure}));
    std::vector<double> seconds;
    for (const auto& step : device->info().calibration) {
      CHECK((step.seconds > 0 && step.work.streams + step.work.prompt_tokens > 0));
      seconds.push_back(step.seconds);
    }
    return seconds;
  };
  const executor_options usual{.kv_cache_bytes = 1 << 20};
  CHECK(timings(usual, false).empty());
  const auto first = timings(usual, true);
  CHECK(first.size() == 3);
  CHECK((timings(usual, true) == first));
  CHECK((timings(usual, false) == first));
  CHECK(timings({.kv_cache_bytes = 1 << 20, .cpu = {2, {}, false}}, false).empty());

  const auto& config = weights.model->config();
  const auto one_block = std::uint64_t{16} * config.layers * config.kv_heads * config.head_size;
  CHECK(timings({.kv_cache_bytes = one_block, .block_size = 4, .max_step_tokens = 3, .max_step_sequences = 2}, true)
            .size() == 3);
}

}  // namespace dynamo::test
