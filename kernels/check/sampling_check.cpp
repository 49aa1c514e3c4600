#include <limits>

#include "base/index_range.hpp"
#include "kernels/check/checks.hpp"
#include "kernels/check/made_up_step.hpp"

namespace dynamo {
namespace {

void run_sampling(trial& run, int vocab, std::uint64_t seed) {
  const int words = divide_up(vocab, 32);
  constexpr float infinity = std::numeric_limits<float>::infinity();
  const std::vector<sample_request> requests{
      {},
      {.top_logprobs = 5, .edit_count = 3},
      {.temperature = 1},
      {.temperature = 0.7F, .top_k = 40, .top_logprobs = 0},
      {.temperature = 1.5F, .top_p = 0.8F},
      {.temperature = 1, .min_p = 0.2F, .first_mask_word = 0},
      {.temperature = 2, .top_k = 900, .top_p = 0.5F, .min_p = 0.01F, .edit_count = 3},
      {.temperature = 1, .top_logprobs = 2, .first_mask_word = words},
      {.temperature = 1, .top_k = 1, .top_p = 0}};
  const auto rows = static_cast<int>(requests.size());
  auto& device = run.device();
  const auto* table = run.matrix({dtype::bf16, vocab, 2});
  auto* logits = run.rows(rows, vocab, precision::full);
  auto* x = run.rows(rows, 2, precision::full);
  run.note(device.reserve(limits_for_rows(rows, vocab)));
  if (!run.is_ready())
    return;

  auto step = made_up_step::of_rows(rows);
  for (int row = 0; row < rows; ++row) {
    auto& request = step.samples.emplace_back(requests[row]);
    request.row = row;
    request.seed = 1000 * seed + row;
    request.position = 7 * row;
  }
  step.edits = {
      {.token = 5, .penalty = 2, .bias = 9}, {.token = vocab - 1, .bias = -infinity}, {.token = 77, .penalty = 0.5F}};
  step.masks.assign(words, 0x9249F0F0);
  step.masks.resize(std::size_t{2} * words);               // The second bans all.
  auto values = run.values(std::size_t(rows) * vocab, 6);  // Many are equal.
  values[3] = std::numeric_limits<float>::quiet_NaN();
  values[2 * vocab + 1] = -infinity;
  std::vector<sample_result> results(rows);
  device.begin_step(step.inputs());
  device.write(values, *logits);
  device.sample(*logits, results);
  run.finish();
  for (const auto& result : results) {
    // One by one, so that each token must be exact.
    run.keep({static_cast<float>(result.chosen.token + 1)});
    std::vector logprobs{result.chosen.logprob, static_cast<float>(result.alternative_count)};
    for (const auto& [token, logprob] : std::span{result.alternatives}.first(5)) {
      run.keep({static_cast<float>(token + 1)});
      logprobs.push_back(logprob);
    }
    run.keep(std::move(logprobs));
  }

  auto next = made_up_step::of_rows(3);
  next.tokens = {~4, 11, ~2};
  device.begin_step(next.inputs());
  device.embed(*table, *x);
  run.keep(*x, 3, 2);
  run.finish();
}

}  // namespace

kernel_check check_sampling(int vocab, std::uint64_t seed) {
  return {"sampling", relies_on::nothing, 1e-4F, [=](trial& run) { run_sampling(run, vocab, seed); }};
}

}  // namespace dynamo
