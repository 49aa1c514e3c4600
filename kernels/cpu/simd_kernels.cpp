// Highway includes this file once for each instruction set.

// The kernels keep arrays of vectors, which scalable instruction sets do not allow; Arm CPUs with SVE use NEON.
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_AVX3_DL | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd_kernels.cpp"

#include "kernels/cpu/simd_kernels.hpp"

#include <hwy/foreach_target.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "kernels/cpu/amx-inl.hpp"
#include "kernels/cpu/attention-inl.hpp"
#include "kernels/cpu/bf16-inl.hpp"
#include "kernels/cpu/grid_attention-inl.hpp"
#include "kernels/cpu/int8-inl.hpp"
#include "kernels/cpu/matmul-inl.hpp"
#include "kernels/cpu/norm_rope-inl.hpp"
#include "kernels/cpu/sampler-inl.hpp"

namespace dynamo::cpu::HWY_NAMESPACE {

constexpr simd_kernels kernels{.lanes = lanes,
                               .linear = linear,
                               .plain_int8 = {"int8", linear_in_int8<plain_unit>},
                               .dot_int8 = {"int8 dot products", linear_in_int8<dot_unit>},
                               .normalize = normalize,
                               .add_scaled = add_scaled,
                               .rotate_and_store = rotate_and_store,
                               .rotate_and_store_latent = rotate_and_store_latent,
                               .attend = attend,
                               .sample = sample,
                               .rotate_heads = rotate_heads,
                               .attend_in_grids = attend_in_grids<float_factors>};

}  // namespace dynamo::cpu::HWY_NAMESPACE

#if HWY_ONCE
namespace dynamo::cpu {
namespace {

bool has_dot_products([[maybe_unused]] std::int64_t target) {
#if HWY_ARCH_X86
  return target == HWY_AVX3 ? __builtin_cpu_supports("avx512vnni")
                            : target == HWY_AVX2 && __builtin_cpu_supports("avxvnni");
#elif HWY_ARCH_ARM_A64
  return target == HWY_NEON && (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
  return false;
#endif
}

}  // namespace

std::vector<simd_kernels> supported_kernels() {
  std::vector<simd_kernels> supported;
  const auto offer = [&](std::int64_t target, std::string_view name, const simd_kernels* compiled) {
    if (compiled == nullptr || (hwy::SupportedTargets() & target) == 0)
      return;
    supported.emplace_back(*compiled).name = name;
    if (!has_dot_products(target))
      supported.back().dot_int8 = {};
  };
  offer(HWY_AVX3, "AVX-512", HWY_CHOOSE_AVX3(kernels));
  offer(HWY_AVX2, "AVX2", HWY_CHOOSE_AVX2(kernels));
  offer(HWY_SSE4, "SSE4", HWY_CHOOSE_SSE4(kernels));
  offer(HWY_NEON, "NEON", HWY_CHOOSE_NEON(kernels));
  if (supported.empty() || HWY_STATIC_TARGET == HWY_BASELINE_SCALAR)
    offer(HWY_STATIC_TARGET, "baseline", &HWY_STATIC_DISPATCH(kernels));
  return supported;
}

std::vector<bf16_kernels> supported_bf16_kernels() {
  std::vector<bf16_kernels> supported;
#if (HWY_TARGETS & HWY_AVX3) && HWY_ARCH_X86_64
  if ((hwy::SupportedTargets() & HWY_AVX3) == 0 || !__builtin_cpu_supports("avx512bf16"))
    return supported;
  // Linux lets a process use tiles once it has asked, and refuses if the CPU has none. Every CPU with them has bf16's.
  constexpr int request_permission = 0x1023;
  constexpr int tile_data = 18;
  if (syscall(SYS_arch_prctl, request_permission, tile_data) == 0)
    supported.push_back({"AMX", N_AVX3::linear_on_amx, N_AVX3::attend_in_grids<N_AVX3::amx_factors>});
  // Intel's cores take longer over a pair of bf16 than over two floats.
  supported.push_back({"AVX512_BF16", N_AVX3::linear_in_bf16, N_AVX3::attend_in_grids<N_AVX3::bf16_factors>,
                       !__builtin_cpu_is("intel")});
#endif
  return supported;
}

}  // namespace dynamo::cpu
#endif
