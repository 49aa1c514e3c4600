#include "graph/supervisor/gpus.hpp"

#include <algorithm>
#include <numeric>

#include "base/log.hpp"
#include "engine/gpu/cuda_module.hpp"

namespace dynamo {

absl::Status settle_devices(host_plan& plan, const std::function<absl::StatusOr<int>()>& gpus, bool can_start_children,
                            int engine_gpus) {
  bool has_warned = false;
  for (auto& planned : plan.nodes) {
    auto& node = *planned.recipe.mutable_node();
    if (!takes_cores(node) || node.worker().device().kind() == pb::Device::CPU)
      continue;
    auto& device = *node.mutable_worker()->mutable_device();
    if (launches_engine(node) && engine_gpus == 0 && device.kind() == pb::Device::AUTO)
      continue;  // It may know of devices that we do not.
    const auto count = computes(node)    ? gpus()
                       : engine_gpus > 0 ? absl::StatusOr<int>{engine_gpus}
                                         : absl::NotFoundError("this host shows none");
    if (!count.ok() && device.kind() == pb::Device::CUDA)
      return make_error(absl::StatusCode::kFailedPrecondition, "{} has 'device: cuda', but no GPU can be used: {}",
                        node.name(), message_of(count.status()));
    if (!count.ok()) {
      if (!absl::IsNotFound(count.status()) && !std::exchange(has_warned, true))
        log_event(spdlog::level::warn, "no GPU can be used, so models run on the CPU",
                  {{"cause", message_of(count.status())}});
      device.set_kind(pb::Device::CPU);
      continue;
    }
    if (const int needed = static_cast<int>(device.first()) + local_gpus(node); needed > *count)
      return make_error(absl::StatusCode::kFailedPrecondition, "{} needs GPU{} {}, but this host has {}", node.name(),
                        local_gpus(node) > 1 ? fmt::format("s {} to", device.first()) : "", needed - 1,
                        *count == 1 ? "only GPU 0" : fmt::format("GPUs 0 to {}", *count - 1));
    plan.gpus = std::max(plan.gpus, *count);
    device.set_kind(pb::Device::CUDA);
    if (node.placement_is_auto() && can_start_children)  // A CUDA error poisons its process.
      node.set_placement(pb::PROCESS);
  }
  return absl::OkStatus();
}

std::vector<int> choose_gpus(const pb::NodeSpec& node, std::span<const int> users) {
  std::vector<int> chosen(local_gpus(node));
  const auto& device = node.worker().device();
  const auto load_from = [&](std::size_t start) { return std::ranges::max(users.subspan(start, chosen.size())); };
  std::size_t first = device.first();
  for (std::size_t start = 0; !device.has_first() && start + chosen.size() <= users.size(); start += chosen.size())
    first = load_from(start) < load_from(first) ? start : first;
  std::iota(chosen.begin(), chosen.end(), first);
  return chosen;
}

absl::StatusOr<int> count_gpus() {
  DYNAMO_RETURN_IF_ERROR(find_cuda().status());
  return static_cast<int>(find_cuda()->gpus.size());
}

}  // namespace dynamo
