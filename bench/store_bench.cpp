/// Times the disk store in a folder, or the object store at a URL, with the blocks of SmolLM2-135M.
#include <chrono>
#include <ctime>
#include <future>
#include <vector>

#include "engine/kv/stores/stores.hpp"

namespace dynamo::bench {
namespace {

constexpr std::size_t block_bytes = 368'640;
constexpr int prompt_blocks = 125;  // 2,000 tokens.
constexpr int crowd_blocks = 100'000;
constexpr int rounds = 5;

void require(const absl::Status& status) {
  if (status.ok())
    return;
  fmt::print(stderr, "{}\n", message_of(status));
  std::_Exit(1);
}

/// Hands `start` a completion, and waits for it.
void await(const std::function<void(const block_medium::completion&)>& start) {
  const auto ended = std::make_shared<std::promise<absl::Status>>();
  start([ended](const transfer_result& result) { ended->set_value(result.status); });
  require(ended->get_future().get());
}

/// Prints the least of a few runs.
void report(std::string_view what, const std::function<void()>& run) {
  double wall_ms = 1e9;
  double cpu_ms = 1e9;
  for (int round = 0; round < rounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    const auto cpu_start = std::clock();
    run();
    wall_ms = std::min(wall_ms, to_milliseconds(std::chrono::steady_clock::now() - start));
    cpu_ms = std::min(cpu_ms, 1e3 * static_cast<double>(std::clock() - cpu_start) / CLOCKS_PER_SEC);
  }
  fmt::print("{:28} {:8.1f} ms, {:8.1f} ms of CPU\n", what, wall_ms, cpu_ms);
}

block_medium::batch batch_of(int blocks) {
  block_medium::batch batch;
  for (int block = 0; block < blocks; ++block)
    batch.push_back({.hash = {.low = static_cast<std::uint64_t>(block)}, .here = block % prompt_blocks});
  return batch;
}

void time_prompt(block_medium& store) {
  const auto batch = batch_of(prompt_blocks);
  std::vector<block_hash> chain;
  for (const auto& block : batch)
    chain.push_back(block.hash);
  report("write 125 blocks", [&] { await([&](const auto& done) { store.write(batch, done); }); });
  report("find them", [&] { await([&](const auto& done) { store.find(chain, done); }); });
  report("read them", [&] { await([&](const auto& done) { store.read(batch, done); }); });
}

void run(const std::string& place) {
  std::vector<std::byte> memory(prompt_blocks * block_bytes, std::byte{1});
  pb::TierSettings settings;
  settings.set_disk_bytes(1U << 30U);
  settings.set_disk_dir(place);
  settings.set_object_bytes(1U << 30U);
  settings.set_object_url(place);
  if (place.find("://") != std::string::npos) {
    const auto store = open_object_store(settings, {memory, block_bytes});
    require(store.status());
    time_prompt(**store);
    return;
  }
  const auto open = [&](const std::string& node, std::size_t bytes) {
    auto store = open_disk_store(settings, node, {memory, bytes});
    require(store.status());
    return std::move(store->medium);
  };
  time_prompt(*open("prompt", block_bytes));
  // Opening reads no file, so small blocks will do.
  auto crowd = open("crowd", 64);
  await([&](const auto& done) { crowd->write(batch_of(crowd_blocks), done); });
  crowd.reset();
  report("open with 100,000 blocks", [&] { open("crowd", 64); });
}

}  // namespace
}  // namespace dynamo::bench

int main(int argc, char** argv) {
  if (argc != 2) {
    fmt::print(stderr, "usage: store_bench SCRATCH_FOLDER|BUCKET_URL\n");
    return 2;
  }
  dynamo::bench::run(argv[1]);
}
