#include "engine/model/native_executor.hpp"

#include <algorithm>
#include <utility>

#include "engine/model/decoder.hpp"
#include "engine/model/tower_precision.hpp"
#include "engine/model/weight_loader.hpp"
#include "kernels/cpu/backend.hpp"

namespace dynamo {
namespace {

/// A plan that breaks these is the scheduler's bug, and would make a kernel write out of bounds.
void assert_valid(const batch_plan& plan, const step_limits& limits, const executor_info& info) {
  const auto& kv = info.kv;
  const auto is_token = [&](token_id token) { return token >= 0 && token < limits.vocab_size; };
  DYNAMO_ASSERT(std::ssize(plan.tokens) <= limits.tokens && plan.positions.size() == plan.tokens.size());
  DYNAMO_ASSERT(std::ssize(plan.sequences) <= limits.sequences && std::ssize(plan.samples) <= limits.samples);
  DYNAMO_ASSERT(std::ranges::all_of(plan.tokens, is_token));
  DYNAMO_ASSERT(std::ranges::all_of(plan.edits, is_token, &logit_edit::token));
  DYNAMO_ASSERT(std::ranges::all_of(plan.block_tables, [&](block_id id) { return id >= 0 && id < kv.blocks; }));
  int rows = 0;
  for (const auto& sequence : plan.sequences) {
    const int last_position = sequence.first_position + sequence.token_count - 1;
    DYNAMO_ASSERT(sequence.first_token == rows && sequence.token_count > 0 && sequence.first_position >= 0);
    DYNAMO_ASSERT(sequence.first_block + last_position / kv.block_size < std::ssize(plan.block_tables));
    rows += sequence.token_count;
  }
  DYNAMO_ASSERT(rows == std::ssize(plan.tokens));
  for (const auto& sample : plan.samples) {
    DYNAMO_ASSERT(sample.row >= 0 && sample.row < rows);
    DYNAMO_ASSERT(sample.first_edit + sample.edit_count <= std::ssize(plan.edits));
    DYNAMO_ASSERT(sample.first_mask_word < 0 ||
                  sample.first_mask_word + (limits.vocab_size + 31) / 32 <= std::ssize(plan.masks));
  }
  DYNAMO_ASSERT(plan.widths.size() == plan.heights.size() &&
                (plan.heights.empty() || std::ssize(plan.heights) == rows));
  int end = 0;
  std::ptrdiff_t image_rows = 0;
  for (const auto& run : plan.embedding_runs) {
    DYNAMO_ASSERT(run.first_token >= end && run.token_count >= 0 && run.token_count <= rows - run.first_token);
    end = run.first_token + run.token_count;
    image_rows += run.token_count;
  }
  DYNAMO_ASSERT(image_rows * info.embedding_width == std::ssize(plan.embeddings));
}

class native_executor final : public executor {
public:
  native_executor(std::unique_ptr<backend> device, decoder model, std::unique_ptr<kv_pool> pool,
                  const step_limits& limits, std::string fingerprint, int embedding_width)
      : device_{std::move(device)},
        model_{std::move(model)},
        pool_{std::move(pool)},
        limits_{limits},
        info_{.weights_fingerprint = std::move(fingerprint),
              .context_length = limits.context_length,
              .vocab_size = limits.vocab_size,
              .device = device_->description(),
              .embedding_width = embedding_width,
              .kv = pool_->layout()} {
    runs_.reserve(limits.sequences);
    image_rows_.reserve(limits.tokens);
    results_.reserve(limits.samples);
  }

  ~native_executor() override { device_->synchronize(); }

  const executor_info& info() const override { return info_; }
  void set_calibration(std::vector<timed_step> steps) { info_.calibration = std::move(steps); }
  std::span<std::byte> kv_memory() override { return pool_->memory(); }

  void launch(const batch_plan& plan, completion done) override {
    assert_valid(plan, limits_, info_);
    runs_.clear();
    for (const auto& sequence : plan.sequences)
      runs_.push_back({sequence.first_token, sequence.token_count, sequence.first_position, sequence.first_block});
    image_rows_.clear();
    for (const auto& run : plan.embedding_runs)
      for (int i = 0; i < run.token_count; ++i)
        image_rows_.push_back(run.first_token + i);
    step_ = {plan.tokens, plan.positions, runs_,       plan.block_tables, plan.samples,   plan.edits,
             plan.masks,  plan.heights,   plan.widths, image_rows_,       plan.embeddings};
    results_.resize(plan.samples.size());
    done_ = std::move(done);

    model_.forward(step_, *pool_);
    device_->sample(model_.logits(), results_);
    device_->fence([this](const absl::Status& status) {
      const auto report = std::exchange(done_, nullptr);  // It may launch the next step.
      if (status.ok())
        report(results_);
      else
        report(status);
    });
  }

private:
  std::unique_ptr<backend> device_;
  decoder model_;
  std::unique_ptr<kv_pool> pool_;
  step_limits limits_;
  executor_info info_;

  // The step in flight.
  std::vector<token_run> runs_;
  std::vector<std::int32_t> image_rows_;
  step_inputs step_;
  std::vector<sample_result> results_;
  completion done_;
};

absl::StatusOr<dtype> parse_kv_dtype(const std::string& name) {
  for (const auto type : {dtype::f16, dtype::f32})
    if (name == name_of(type))
      return type;
  return invalid("the KV cache's dtype must be f16 or f32, not {}", name);
}

/// All of an executor but its model. None of it takes memory yet.
struct empty_device {
  std::unique_ptr<backend> device;
  std::unique_ptr<kv_pool> pool;
  step_limits limits;
};

absl::StatusOr<empty_device> make_device(const model_config& config, const executor_options& options) {
  if (options.max_step_tokens < 1 || options.max_step_sequences < 1)
    return invalid("a step must have room for at least one token and one sequence");
  DYNAMO_ASSIGN_OR_RETURN(const auto kv_type, parse_kv_dtype(options.kv_dtype));
  const step_limits limits{.tokens = options.max_step_tokens,
                           .sequences = options.max_step_sequences,
                           .samples = options.max_step_sequences,
                           .context_length = config.context_length,
                           .vocab_size = config.vocab_size,
                           .attention = {config.heads, config.kv_heads, config.head_size}};
  DYNAMO_ASSIGN_OR_RETURN(auto device,
                          make_cpu_backend({options.cpu.threads, options.cpu.cores, options.cpu.may_spin}));
  const kv_spec spec{kv_type, config.layers, limits.attention, options.block_size, options.kv_cache_bytes};
  DYNAMO_ASSIGN_OR_RETURN(auto pool, device->make_kv_pool(spec));
  return empty_device{std::move(device), std::move(pool), limits};
}

}  // namespace

absl::Status check_native_options(const model_config& config, const executor_options& options) {
  return make_device(config, options).status();
}

absl::StatusOr<std::unique_ptr<executor>> make_native_executor(const packed_model& weights,
                                                               const executor_options& options,
                                                               const calibration_options& calibration) {
  DYNAMO_ASSIGN_OR_RETURN(const auto precision, choose_tower_precision(weights));
  DYNAMO_ASSIGN_OR_RETURN(auto parts, make_device(weights.config(), options));
  auto& [device, pool, limits] = parts;
  DYNAMO_ASSIGN_OR_RETURN(auto model, decoder::make(weights, *device, {limits.tokens, limits.samples}));
  DYNAMO_RETURN_IF_ERROR(device->reserve(limits));
  auto made = std::make_unique<native_executor>(std::move(device), std::move(model), std::move(pool), limits,
                                                precision.fingerprint, weights.config().embedding_width());
  DYNAMO_ASSIGN_OR_RETURN(auto steps, calibrate(*made, options, calibration));
  made->set_calibration(std::move(steps));
  return made;
}

absl::StatusOr<std::unique_ptr<executor>> make_native_executor(const std::filesystem::path& folder,
                                                               const executor_options& options) {
  DYNAMO_ASSIGN_OR_RETURN(const auto packer, make_cpu_backend({}));
  DYNAMO_ASSIGN_OR_RETURN(const auto weights, pack_in_memory(folder, *packer, {options.cpu.threads}));
  return make_native_executor(weights, options, {});
}

}  // namespace dynamo
