#include "engine/model/calibration.hpp"

#include <algorithm>
#include <array>
#include <chrono>
#include <fstream>
#include <type_traits>

#include "engine/step_future.hpp"

namespace dynamo {
namespace {

static_assert(std::is_trivially_copyable_v<timed_step> && sizeof(timed_step) == 40, "it is saved as it is");
constexpr std::uint32_t calibration_version = 1;

/// Whoever is still timing after this long may be frozen.
constexpr std::chrono::seconds patience{30};

struct probe {
  int sequences;
  int tokens;  // For each.
  int first_position;
};

/// The first only warms up. The rest tell a step's fixed cost from that of a stream and of a prompt's token.
constexpr std::array<probe, 4> probes{{{1, 1, 0}, {1, 1, 0}, {8, 1, 31}, {1, 32, 0}}};

/// Cut down to what the device has room for.
batch_plan plan_for(const probe& wanted, const executor_info& info, const executor_options& limits) {
  const int pool_blocks = info.kv.blocks / info.kv.spread.data;
  const auto room =
      static_cast<int>(std::min<std::int64_t>(info.context_length, std::int64_t{pool_blocks} * info.kv.block_size));
  const int tokens = std::min({wanted.tokens, limits.max_step_tokens, room});
  const int first_position = std::min(wanted.first_position, room - tokens);
  const int blocks = (first_position + tokens - 1) / info.kv.block_size + 1;
  const int sequences =
      std::min({wanted.sequences, limits.max_step_sequences, limits.max_step_tokens / tokens, pool_blocks / blocks});
  batch_plan plan;
  for (int sequence = 0; sequence < sequences; ++sequence) {
    plan.sequences.push_back({sequence * tokens, tokens, first_position, sequence * blocks});
    for (int block = 0; block < blocks; ++block)
      plan.block_tables.push_back(sequence * blocks + block);
    for (int token = 0; token < tokens; ++token) {
      plan.tokens.push_back((sequence + token) % info.vocab_size);
      plan.positions.push_back(first_position + token);
    }
    plan.samples.push_back({.row = (sequence + 1) * tokens - 1});
  }
  return plan;
}

absl::StatusOr<timed_step> time_step(executor& device, const batch_plan& plan) {
  const auto started = std::chrono::steady_clock::now();
  DYNAMO_RETURN_IF_ERROR(launch_step(device, plan).get().status());
  return timed_step{plan.work(), std::chrono::duration<double>{std::chrono::steady_clock::now() - started}.count()};
}

absl::Status measure(executor& device, const executor_options& limits, snapshot_draft& draft) {
  std::vector<batch_plan> plans;
  std::size_t blocks = 0;
  for (const auto& each : probes)
    blocks = std::max(blocks, plans.emplace_back(plan_for(each, device.info(), limits)).block_tables.size());
  // The first touch of a page is not part of a step's cost.
  if (const auto& info = device.info(); !info.gpu) {
    const auto memory = device.kv_memory();
    std::ranges::fill(memory.first(std::min(memory.size(), blocks * info.kv.layers.front().block_stride)), std::byte{});
  }

  std::vector<timed_step> steps;
  for (const auto& plan : plans) {
    DYNAMO_ASSIGN_OR_RETURN(steps.emplace_back(), time_step(device, plan));
  }
  const auto kept = std::as_bytes(std::span{steps}.subspan(1));
  DYNAMO_ASSIGN_OR_RETURN(const auto payload, draft.reserve("", kept.size()));
  std::ranges::copy(kept, payload.begin());
  return absl::OkStatus();
}

/// The lines that name the first processor, on x86 and on Arm.
std::string processor_name() {
  std::ifstream info{"/proc/cpuinfo"};
  std::string name;
  for (std::string line; std::getline(info, line) && !line.empty();)
    if (line.starts_with("model") || line.starts_with("CPU implementer") || line.starts_with("CPU part"))
      name += line + '\n';
  return name;
}

}  // namespace

absl::StatusOr<std::vector<timed_step>> calibrate(executor& device, const executor_options& limits,
                                                  const calibration_options& options) {
  const auto& info = device.info();
  const snapshot_id id{
      .kind = "calibration",
      .version = calibration_version,
      .name = fmt::format("{}\n{}\n{} in blocks of {}", options.model, info.device, info.kv.dtype, info.kv.block_size),
      .key = fmt::format("{}\n{}", info.weights_fingerprint, processor_name())};
  const auto build = [&](snapshot_draft& draft) { return measure(device, limits, draft); };
  const auto gives_up = [deadline = std::chrono::steady_clock::now() + patience] {
    return std::chrono::steady_clock::now() > deadline;
  };
  const auto saved =
      options.may_measure ? options.snapshots.open_or_build(id, build, gives_up) : options.snapshots.open(id);
  std::vector<timed_step> steps;
  if (!saved.ok() && options.may_measure)
    return saved.status();
  if (saved.ok()) {
    steps.resize(saved->payload.size() / sizeof(timed_step));
    const auto bytes = std::as_writable_bytes(std::span{steps});
    std::ranges::copy(saved->payload.first(bytes.size()), bytes.begin());
  }
  return steps;
}

}  // namespace dynamo
