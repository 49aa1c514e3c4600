/// Usage: text_bench encode|perplexity MODEL_FOLDER TEXT_FILE
///
/// `encode` takes the file as texts that end in a zero byte, and prints the seconds that they take, the number of
/// tokens and the sum of their ids. `perplexity` prints that of the text with each kind of weights and KV.
#include <chrono>
#include <cmath>
#include <numeric>
#include <thread>

#include "base/files.hpp"
#include "engine/model/decoder.hpp"
#include "engine/model/weight_loader.hpp"
#include "kernels/cpu/backend.hpp"
#include "text/tokenizer/tokenizer.hpp"

namespace dynamo::bench {
namespace {

constexpr int window_tokens = 1024;
constexpr int window_blocks = window_tokens / 16;

void time_encoding(const tokenizer& vocabulary, std::string_view texts) {
  std::int64_t tokens = 0;
  std::int64_t sum = 0;
  const auto start = std::chrono::steady_clock::now();
  for (std::size_t end = 0; (end = texts.find('\0')) != std::string_view::npos; texts.remove_prefix(end + 1)) {
    const auto ids = vocabulary.encode(texts.substr(0, end), false).value();
    tokens += std::ssize(ids);
    sum = std::accumulate(ids.begin(), ids.end(), sum);
  }
  fmt::print("{} {} {}\n", std::chrono::duration<double>{std::chrono::steady_clock::now() - start}.count(), tokens,
             sum);
}

/// In windows that each start from an empty context. Row i is made to draw token i + 1, and reports its logprob.
double perplexity(const std::filesystem::path& folder, std::span<const token_id> tokens, bool quantizes, dtype kv) {
  const auto device =
      make_cpu_backend({.threads = static_cast<int>(std::thread::hardware_concurrency()), .quantizes = quantizes})
          .value();
  const auto weights = pack_in_memory(folder, *device).value();
  const auto limits = limits_of(weights.config(), {}, window_tokens, window_tokens);
  auto model = decoder::make(weights, *device, limits, {}).value();
  const auto pool =
      device->make_kv_pool({kv, weights.config().layers, limits.attention, 16, std::uint64_t{4} << 30U}).value();
  std::vector<std::int32_t> counting(window_tokens);
  std::iota(counting.begin(), counting.end(), 0);
  const std::array runs{token_run{.rows = window_tokens}};
  double total = 0;
  int count = 0;
  for (; tokens.size() > window_tokens; tokens = tokens.subspan(window_tokens), count += window_tokens) {
    std::vector<sample_request> samples;
    std::vector<logit_edit> edits;
    for (const int row : counting) {
      samples.push_back({.row = row, .temperature = 0, .top_logprobs = 0, .first_edit = row, .edit_count = 1});
      edits.push_back({.token = tokens[row + 1], .penalty = 1, .bias = 1e9F});
    }
    const step_inputs step{
        tokens.first(window_tokens), counting, runs, std::span{counting}.first(window_blocks), samples, edits};
    std::vector<sample_result> results(window_tokens);
    model.forward(step, *pool);
    device->sample(model.logits(), results);
    DYNAMO_ASSERT(finish_operations(*device).ok());
    for (const int row : counting) {
      DYNAMO_ASSERT(results[row].chosen.token == tokens[row + 1]);
      total -= results[row].chosen.logprob;
    }
  }
  return std::exp(total / count);
}

}  // namespace
}  // namespace dynamo::bench

int main(int count, char** words) {
  using namespace dynamo;
  if (count != 4) {
    fmt::print(stderr, "usage: text_bench encode|perplexity MODEL_FOLDER TEXT_FILE\n");
    return 2;
  }
  const auto vocabulary = tokenizer::load(words[2]).value();
  const auto text = read_text_file(words[3], std::size_t{1} << 30U).value();
  if (std::string_view{words[1]} == "encode") {
    bench::time_encoding(*vocabulary, text);
    return 0;
  }
  const auto tokens = vocabulary->encode(text, false).value();
  double first = 0;
  for (const auto kv : {dtype::f16, dtype::int8}) {
    for (const bool quantizes : {false, true}) {
      const double value = bench::perplexity(words[2], tokens, quantizes, kv);
      first = first > 0 ? first : value;
      fmt::print("{} weights, {} KV: {:.3f} ({:+.2f}%) on {} tokens\n", quantizes ? "int8" : "stored", name_of(kv),
                 value, 100 * (value / first - 1), (tokens.size() - 1) / bench::window_tokens * bench::window_tokens);
    }
  }
}
