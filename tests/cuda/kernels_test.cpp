#include <random>

#include "engine/gpu/checked_gpu.hpp"
#include "kernels/check/checks.hpp"
#include "kernels/cpu/backend.hpp"
#include "stand_in_gpu.hpp"
#include "support/captured_log.hpp"

namespace dynamo::test {

TEST_CASE("every kernel matches its reference twin, with its fast path and without") {
  const auto* cuda = stand_in_gpu();
  if (cuda == nullptr)
    return;
  const auto verdict = check_gpu(*cuda, 1, all_checks(), /*thorough=*/true);
  for (const auto& finding : verdict.findings) {
    INFO(finding.name << " " << finding.path << ": " << message_of(finding.error.status()));
    CHECK(finding.error.ok());
  }
  CHECK(verdict.findings.size() > all_checks().size());
}

TEST_CASE(
    "attention, routing and sampling match in seeded random shapes, on a GPU that is large enough to split every "
    "tile") {
  const auto* cuda = stand_in_gpu("multiprocessors=132");
  if (cuda == nullptr)
    return;
  std::mt19937 random{7};
  const auto up_to = [&](int most) { return 1 + static_cast<int>(random() % most); };
  for (int round = 0; round < 8; ++round) {
    const int kv_heads = up_to(2);
    attention_shape shape{kv_heads * (round == 0 ? 18 : up_to(3)), kv_heads,
                          round % 4 == 1 ? 2 * up_to(9) : 8 * up_to(4)};
    if (round % 4 == 2)
      shape = {up_to(3), 1, 48, 8 * up_to(5), 0.2F};
    const int groups = up_to(4);
    const int size = 1 + up_to(12);
    const int active_groups = up_to(groups);
    const expert_choice rule{
        groups * size, up_to(std::min(active_groups * size, 6)), groups, active_groups, round % 2 == 0, round % 3 == 0};
    for (const auto& check : {check_attention({dtype::f16, 1, shape, 2 << up_to(6)}), check_experts(rule, dtype::bf16),
                              check_sampling(100 + up_to(round == 0 ? 60000 : 6000), round)}) {
      INFO("round " << round << ": " << check.name);
      must(compare_with_reference(check, *must(cuda->make_backend(0, {}))));
    }
  }
}

TEST_CASE("a check names a fast path only if that has run") {
  for (const auto& [settings, path] : {std::pair{"capability=90", "cuBLASLt in f8"}, {"capability=100", ""}})
    if (const auto* cuda = stand_in_gpu(settings))
      CHECK(check_gpu(*cuda, 0, std::array{check_products(dtype::f8)}).findings.front().path == path);
}

TEST_CASE("the CPU back end passes the same checks") {
  for (const auto& check : {check_rows(), check_products(dtype::bf16), check_products_by_head(dtype::bf16),
                            check_sampling(), check_experts({16, 3, 4, 2, true, true, 2}, dtype::bf16),
                            check_attention({dtype::f32, 1, {3, 1, 26, 20, 0.2F}, 8}), check_patches(24)}) {
    INFO(check.name);
    CHECK(must(compare_with_reference(check, *must(make_cpu_backend({})))) < 1e-4F);
  }
}

TEST_CASE("a fast path that fails is switched off with a warning, and a failure with no fallback stops the start") {
  if (stand_in_gpu() == nullptr)
    return;
  const std::vector checks{check_products(dtype::bf16), check_products(dtype::f8),
                           check_attention({dtype::f16, 1, {1, 1, 16}, 16})};
  const std::tuple<const char*, std::size_t, const char*> cases[] = {
      {"broken=library", 0, "cuBLASLt fails its check"},
      {"broken=f8_library", 1, "cuBLASLt in f8 fails its check"},
      {"broken=f16_products", 2, "attention on tensor cores fails its check"}};
  for (const auto& [settings, index, warning] : cases) {
    const auto* cuda = stand_in_gpu(settings);
    CHECK(absl::IsDataLoss(compare_with_reference(checks[index], *must(cuda->make_backend(0, {}))).status()));
    const captured_log log;
    const auto device = must(open_checked_gpu(0, std::span{checks}.subspan(index, 1)));
    CHECK(log.count(warning) == 1);
    CHECK(compare_with_reference(checks[index], *device).ok());
  }
  stand_in_gpu("broken=kernels");
  CHECK(fails_with(open_checked_gpu(0, checks).status(), "GPU 0 fails its check of products in bf16"));
  stand_in_gpu("capability=75");
  CHECK(fails_with(open_checked_gpu(0, checks).status(), "compute capability 7.5, and 8.0 is the least"));
}

TEST_CASE("f8 weights work where cuBLASLt has no algorithm for them") {
  for (const char* settings : {"capability=80,broken=f8_library", "capability=120,broken=f8_library"})
    if (const auto* cuda = stand_in_gpu(settings))
      CHECK(must(compare_with_reference(check_products(dtype::f8), *must(cuda->make_backend(0, {})))) < 0.02F);
}

}  // namespace dynamo::test
