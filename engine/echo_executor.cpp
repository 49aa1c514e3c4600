#include "engine/echo_executor.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <limits>

#include "base/units.hpp"

namespace dynamo {
namespace {

constexpr std::size_t slot_bytes = 1024;
constexpr int context_length = 1 << 20;

class echo_executor final : public executor {
public:
  using memory = std::unique_ptr<std::byte, decltype(&std::free)>;

  echo_executor(memory pool, int blocks, int block_size)
      : pool_{std::move(pool)},
        info_{.weights_fingerprint = "echo",
              .context_length = context_length,
              .vocab_size = std::numeric_limits<token_id>::max(),
              .echoes = true,
              .device = "echo",
              .kv = {.dtype = "i32", .arrangement = "tokens", .block_size = block_size, .blocks = blocks}} {
    const auto block_bytes = slot_bytes * block_size;
    info_.kv.layers.push_back({.heads = 1, .head_size = 1, .block_stride = block_bytes, .block_bytes = block_bytes});
  }

  const executor_info& info() const override { return info_; }

  std::span<std::byte> kv_memory() override {
    return {pool_.get(), slot_bytes * info_.kv.block_size * info_.kv.blocks};
  }

  void launch(const batch_plan& plan, completion done) override {
    std::vector<sample_result> results;
    auto sample = plan.samples.begin();
    for (const auto& sequence : plan.sequences) {
      const int end = sequence.first_token + sequence.token_count;
      for (int row = sequence.first_token; row < end; ++row)
        std::memcpy(slot(plan, sequence, plan.positions[row]), &plan.tokens[row], sizeof(token_id));
      for (; sample != plan.samples.end() && sample->row < end; ++sample) {
        auto& result = results.emplace_back();
        result.chosen.token = no_more_tokens;
        if (const int index = sample->position - sequence.prompt_tokens; index < sequence.prompt_tokens)
          std::memcpy(&result.chosen.token, slot(plan, sequence, index), sizeof(token_id));
        result.alternatives[0] = result.chosen;
        result.alternative_count = std::clamp(sample->top_logprobs, 0, 1);
      }
    }
    done(std::move(results));
  }

private:
  std::byte* slot(const batch_plan& plan, const batch_sequence& sequence, int position) {
    const int size = info_.kv.block_size;
    const auto block = static_cast<std::size_t>(plan.block_tables[sequence.first_block + position / size]);
    return pool_.get() + (block * size + position % size) * slot_bytes;
  }

  memory pool_;
  executor_info info_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<executor>> make_echo_executor(const executor_options& options) {
  const auto block_bytes = slot_bytes * options.block_size;
  DYNAMO_ASSIGN_OR_RETURN(const int blocks, count_blocks(options, block_bytes));
  // calloc leaves the pages untouched until they are used.
  echo_executor::memory pool{static_cast<std::byte*>(std::calloc(blocks, block_bytes)), std::free};
  if (!pool)
    return make_error(absl::StatusCode::kResourceExhausted, "there is no memory for a kv_cache of {}",
                      format_bytes(options.kv_cache_bytes));
  return std::make_unique<echo_executor>(std::move(pool), blocks, options.block_size);
}

}  // namespace dynamo
