/// Shares a budget of GPUs among pools.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

namespace dynamo {

struct pool_claim {
  std::uint32_t gpus = 1;      ///< For each replica.
  std::uint32_t replicas = 0;  ///< Ready, starting or yet to be launched.
  std::uint32_t ready = 0;
  std::uint32_t leaving = 0;  ///< They serve no demand, but still hold their GPUs.

  double need = 0;
  std::uint32_t least = 0;   ///< It has so many whatever the others need.
  std::uint32_t wanted = 0;  ///< It grows to this.
  std::uint32_t spares = 0;  ///< It gives those beyond this to a pool that wants to grow.
  std::uint32_t kept = 0;    ///< It shrinks to this.
};

struct role_switch {
  std::size_t from = 0;
  std::size_t to = 0;
};

struct allocation {
  std::vector<role_switch> switches;    ///< These come first.
  std::vector<std::uint32_t> replicas;  ///< For each pool, in the end.
};

/// A pool that is short takes, in this order: a spare worker that can switch, free GPUs, and those of a pool that is
/// better off. Nothing is started on GPUs that a leaving replica still holds.
allocation allocate(std::span<const pool_claim> pools, std::uint64_t gpu_budget,
                    const std::function<bool(role_switch)>& can_switch);

}  // namespace dynamo
