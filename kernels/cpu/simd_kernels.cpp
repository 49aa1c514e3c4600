// Highway includes this file once for each instruction set.

// The kernels keep arrays of vectors, which scalable instruction sets do not allow; Arm CPUs with SVE use NEON.
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_AVX3_DL | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd_kernels.cpp"

#include "kernels/cpu/simd_kernels.hpp"

#include <hwy/foreach_target.h>

#include "kernels/cpu/attention-inl.hpp"
#include "kernels/cpu/bf16-inl.hpp"
#include "kernels/cpu/grid_attention-inl.hpp"
#include "kernels/cpu/matmul-inl.hpp"
#include "kernels/cpu/norm_rope-inl.hpp"
#include "kernels/cpu/sampler-inl.hpp"

namespace dynamo::cpu::HWY_NAMESPACE {

constexpr simd_kernels kernels{.lanes = lanes,
                               .linear = linear,
                               .normalize = normalize,
                               .rotate_and_store = rotate_and_store,
                               .attend = attend,
                               .sample = sample,
                               .rotate_heads = rotate_heads,
                               .attend_in_grids = attend_in_grids<float_factors>,
#if HWY_TARGET == HWY_AVX3
                               .linear_in_bf16 = linear_in_bf16,
                               .attend_in_grids_in_bf16 = attend_in_grids<bf16_factors>
#endif
};

}  // namespace dynamo::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace dynamo::cpu {

std::vector<simd_kernels> supported_kernels() {
  std::vector<simd_kernels> supported;
  const auto offer = [&](std::int64_t target, std::string_view name, const simd_kernels* compiled) {
    if (compiled != nullptr && (hwy::SupportedTargets() & target) != 0)
      supported.emplace_back(*compiled).name = name;
  };
  offer(HWY_AVX3, "AVX-512", HWY_CHOOSE_AVX3(kernels));
#if HWY_ARCH_X86
  if (!supported.empty() && !__builtin_cpu_supports("avx512bf16")) {
    supported.front().linear_in_bf16 = nullptr;
    supported.front().attend_in_grids_in_bf16 = nullptr;
  }
#endif
  offer(HWY_AVX2, "AVX2", HWY_CHOOSE_AVX2(kernels));
  offer(HWY_SSE4, "SSE4", HWY_CHOOSE_SSE4(kernels));
  offer(HWY_NEON, "NEON", HWY_CHOOSE_NEON(kernels));
  if (supported.empty() || HWY_STATIC_TARGET == HWY_BASELINE_SCALAR)
    supported.emplace_back(HWY_STATIC_DISPATCH(kernels)).name = "baseline";
  return supported;
}

}  // namespace dynamo::cpu
#endif
