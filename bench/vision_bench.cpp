// Times a model's vision tower and connector, from pixel values to embeddings. After a run that only warms up, each
// line of stdin starts one, and is answered with its seconds on the clock and on the CPU. bench/encoder.py drives it.
#include <absl/strings/numbers.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <iostream>
#include <random>

#include "engine/hub/hub.hpp"
#include "engine/model/tower_precision.hpp"
#include "engine/model/vision_tower.hpp"
#include "engine/model/weight_loader.hpp"
#include "kernels/cpu/backend.hpp"

namespace dynamo::bench {
namespace {

absl::Status run(std::span<char*> arguments) {
  int threads = 0;
  int tiles = 0;
  if (arguments.size() != 3 || !absl::SimpleAtoi(arguments[1], &threads) || !absl::SimpleAtoi(arguments[2], &tiles) ||
      tiles < 1)
    return invalid("usage: vision_bench MODEL THREADS TILES");
  DYNAMO_ASSIGN_OR_RETURN(const auto source, resolve_model(arguments[0], model_parts::everything));
  DYNAMO_ASSIGN_OR_RETURN(const auto packer, make_cpu_backend({}));
  DYNAMO_ASSIGN_OR_RETURN(const auto weights, pack_in_memory(source.folder, *packer, {threads}));
  const auto& config = weights.config().vision;
  if (!config)
    return invalid("{} takes no images", arguments[0]);

  const media::patch_grid grid{config->position_side, config->position_side};
  DYNAMO_RETURN_IF_ERROR(check_grid(*config, grid));
  DYNAMO_ASSIGN_OR_RETURN(const auto precision, choose_tower_precision(weights));
  DYNAMO_ASSIGN_OR_RETURN(const auto device, make_cpu_backend({.threads = threads, .bf16_unit = precision.bf16_unit}));
  DYNAMO_ASSIGN_OR_RETURN(auto tower, vision_tower::make(weights, *device, grid.height * grid.width));
  std::vector<float> values(std::size_t{1} * grid.height * grid.width * config->patch_values());
  std::mt19937 random{1};
  std::ranges::generate(values, [&] { return std::uniform_real_distribution{-1.0F, 1.0F}(random); });

  patch_batch batch;
  const auto encode = [&] {
    batch.clear();
    batch.add(*config, grid, values);
    return tower.encode(batch).status();
  };
  DYNAMO_RETURN_IF_ERROR(encode());
  std::cout << device->description() << '\n' << std::flush;
  for (std::string line; std::getline(std::cin, line);) {
    const auto start = std::chrono::steady_clock::now();
    const auto cpu_start = std::clock();
    for (int tile = 0; tile < tiles; ++tile)
      DYNAMO_RETURN_IF_ERROR(encode());
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    std::cout << taken.count() << ' ' << static_cast<double>(std::clock() - cpu_start) / CLOCKS_PER_SEC << '\n'
              << std::flush;
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace dynamo::bench

int main(int argc, char** argv) {
  const auto status = dynamo::bench::run({argv + 1, argv + argc});
  if (!status.ok())
    fmt::print(stderr, "{}\n", dynamo::message_of(status));
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}
