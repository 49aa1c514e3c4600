#include "engine/gpu/checked_gpu.hpp"

#include <algorithm>
#include <array>

#include "base/log.hpp"
#include "base/scramble.hpp"
#include "kernels/check/checks.hpp"

namespace dynamo {
namespace {

struct path_switch {
  const char* name;
  bool fast_paths::* is_on;
};

/// In the order of `relies_on`.
constexpr std::array<path_switch, 4> switches{{{"", nullptr},
                                               {"cuBLASLt", &fast_paths::library_products},
                                               {"cuBLASLt in f8", &fast_paths::library_f8_products},
                                               {"attention on tensor cores", &fast_paths::tensor_attention}}};

check_finding run_check(const cuda_module& cuda, int gpu, const kernel_check& check, fast_paths paths) {
  const auto device = cuda.make_backend(gpu, paths);
  if (!device.ok())
    return {check.name, "", device.status()};
  auto error = compare_with_reference(check, **device);
  const auto& [name, is_on] = switches[static_cast<std::size_t>(check.path)];
  // A path may also fail before it gets to run.
  const bool is_its_verdict = is_on != nullptr && paths.*is_on && ((*device)->paths_taken().*is_on || !error.ok());
  return {check.name, is_its_verdict ? name : "", std::move(error)};
}

}  // namespace

std::vector<kernel_check> decoder_checks(const model_config& config, const kv_spec& pool) {
  std::vector checks{check_rows(), check_attention(pool), check_sampling()};
  for (const auto type : {dtype::bf16, dtype::f8}) {
    checks.push_back(check_products(type));
    if (config.latent || type == dtype::f8)  // Wide f8 matrices take the same kernel.
      checks.push_back(check_products_by_head(type));
    if (config.mixture)
      checks.push_back(check_experts(config.mixture->choice, type));
  }
  return checks;
}

std::vector<kernel_check> tower_checks(const vision_config& config) {
  return {check_rows(), check_products(dtype::bf16), check_patches(config.head_size())};
}

std::vector<kernel_check> all_checks() {
  const model_config deepseek{.latent = latent_config{}, .mixture = mixture_config{{256, 8, 8, 4, true, true, 2.5F}}};
  auto checks = decoder_checks(deepseek, {dtype::f16, 1, {16, 1, 576, 512, 0.1F}, 16});
  checks.push_back(check_experts({.experts = 8, .active = 2, .normalized = true}, dtype::bf16));
  checks.push_back(check_attention({dtype::f16, 1, {32, 8, 128}, 16}));
  checks.push_back(check_attention({dtype::f16, 1, {9, 3, 64}, 4}));
  checks.push_back(check_attention({dtype::f32, 1, {4, 4, 80}, 64}));
  checks.push_back(check_patches(64));
  checks.push_back(check_patches(72));
  return checks;
}

gpu_verdict check_gpu(const cuda_module& cuda, int gpu, std::span<const kernel_check> checks, bool thorough) {
  gpu_verdict verdict;
  for (const auto& check : checks) {
    const auto* found = &verdict.findings.emplace_back(run_check(cuda, gpu, check, verdict.paths));
    if (!found->path.empty() && (thorough || !found->error.ok())) {
      const auto is_on = switches[static_cast<std::size_t>(check.path)].is_on;
      verdict.paths.*is_on = found->error.ok();
      auto plain = verdict.paths;
      plain.*is_on = false;
      found = &verdict.findings.emplace_back(run_check(cuda, gpu, check, plain));
    }
    const auto error = found->error.status();
    if (!error.ok())
      verdict.status.Update(
          make_error(error.code(), "GPU {} fails its check of {}: {}", gpu, check.name, message_of(error)));
    if (!error.ok() && !thorough)
      break;
  }
  return verdict;
}

absl::StatusOr<std::unique_ptr<gpu_backend>> open_checked_gpu(int gpu, std::span<const kernel_check> checks) {
  DYNAMO_ASSIGN_OR_RETURN(const auto* cuda, module_for(gpu));
  const auto verdict = check_gpu(*cuda, gpu, checks);
  DYNAMO_RETURN_IF_ERROR(verdict.status);
  for (const auto& [name, path, error] : verdict.findings)
    if (!error.ok())
      log_event(spdlog::level::warn,
                fmt::format("{} fails its check on GPU {} and is switched off, so steps will be slower", path, gpu),
                {{"check", name}, {"cause", message_of(error.status())}});
  return cuda->make_backend(gpu, verdict.paths);
}

absl::StatusOr<std::unique_ptr<device_link>> open_checked_link(int gpu, std::span<std::byte> pool) {
  using direction = device_link::direction;
  DYNAMO_ASSIGN_OR_RETURN(const auto* cuda, module_for(gpu));
  DYNAMO_ASSIGN_OR_RETURN(auto link, cuda->make_link(gpu, pool));
  const std::size_t bytes = std::min<std::size_t>(pool.size() / 2, 1 << 17);
  std::vector<std::byte> sent(bytes);
  for (std::size_t i = 0; i < bytes; ++i)
    sent[i] = static_cast<std::byte>(scramble(i));
  std::vector<std::byte> back(bytes);
  const auto copy = [&](direction way, const std::byte* from, std::byte* to) {
    const std::size_t head = bytes / 2 - 1;  // So the second piece is not aligned.
    return link->copy(way, std::array{device_copy{from, to, head}, device_copy{from + head, to + head, bytes - head}});
  };
  DYNAMO_RETURN_IF_ERROR(copy(direction::to_device, sent.data(), pool.data()));
  DYNAMO_RETURN_IF_ERROR(copy(direction::on_devices, pool.data(), pool.data() + bytes));
  DYNAMO_RETURN_IF_ERROR(copy(direction::to_host, pool.data() + bytes, back.data()));
  if (back != sent)
    return make_error(absl::StatusCode::kDataLoss, "GPU {} fails its check of copies", gpu);
  return link;
}

}  // namespace dynamo
