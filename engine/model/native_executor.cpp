#include "engine/model/native_executor.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "engine/gpu/cuda_module.hpp"
#include "engine/model/placed_model.hpp"
#include "engine/model/tower_precision.hpp"
#include "engine/model/weight_loader.hpp"
#include "engine/ranks/plan_parts.hpp"
#include "kernels/cpu/backend.hpp"

namespace dynamo {
namespace {

/// A plan that breaks these is the scheduler's bug, and would make a kernel write out of bounds.
void assert_valid(const batch_plan& plan, const step_limits& limits, const executor_info& info) {
  const auto& kv = info.kv;
  const auto is_token = [&](token_id token) { return token >= 0 && token < limits.vocab_size; };
  DYNAMO_ASSERT(std::ssize(plan.tokens) <= limits.tokens && plan.positions.size() == plan.tokens.size());
  DYNAMO_ASSERT(std::ssize(plan.sequences) <= limits.sequences && std::ssize(plan.samples) <= limits.samples);
  DYNAMO_ASSERT(std::ranges::all_of(
      plan.tokens, [&](token_id token) { return is_token(token) || (token < 0 && ~token < limits.samples); }));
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

/// The layout of all the ranks' pools together.
kv_layout whole_layout(kv_layout own, const model_config& config, const model_shard& shard) {
  own.spread = {shard.tensor, shard.data};
  own.blocks *= shard.data;
  for (auto& layer : own.layers) {
    for (auto* bytes : {&layer.offset, &layer.block_stride, &layer.block_bytes})
      *bytes = *bytes / layer.heads * config.kv_heads;
    layer.heads = config.kv_heads;
  }
  return own;
}

class native_executor final : public executor {
public:
  native_executor(std::unique_ptr<placed_model> model, executor_info info, int group)
      : info_{std::move(info)}, splitter_{info_.kv, group, info_.embedding_width}, model_{std::move(model)} {}

  const executor_info& info() const override { return info_; }
  void set_calibration(std::vector<timed_step> steps) { info_.calibration = std::move(steps); }
  std::span<std::byte> kv_memory() override { return model_->pool().memory(); }

  void launch(const batch_plan& whole, completion done) override {
    assert_valid(whole, model_->limits(), info_);
    auto& step = steps_[launched_++ % steps_.size()];
    const bool is_split = info_.kv.spread.data > 1;
    if (is_split)
      splitter_.split(whole, step.own);
    const auto& plan = is_split ? step.own.plan : whole;
    step.runs.clear();
    for (const auto& sequence : plan.sequences)
      step.runs.push_back({sequence.first_token, sequence.token_count, sequence.first_position, sequence.first_block});
    step.image_rows.clear();
    for (const auto& run : plan.embedding_runs)
      for (int i = 0; i < run.token_count; ++i)
        step.image_rows.push_back(run.first_token + i);
    step.inputs = {plan.tokens,           plan.positions,  step.runs,       plan.block_tables,
                   plan.samples,          plan.edits,      plan.masks,      plan.heights,
                   plan.widths,           step.image_rows, plan.embeddings, step.own.group_rows,
                   step.own.group_samples};
    step.results.resize(plan.samples.size());
    step.done = std::move(done);

    model_->queue(step.inputs, step.results);
    model_->device().fence([&step](const absl::Status& status) {
      const auto report = std::exchange(step.done, nullptr);  // It may launch another step.
      if (status.ok())
        report(step.results);
      else
        report(status);
    });
  }

private:
  struct step_in_flight {
    group_step own;
    std::vector<token_run> runs;
    std::vector<std::int32_t> image_rows;
    step_inputs inputs;
    std::vector<sample_result> results;
    completion done;
  };

  executor_info info_;
  plan_splitter splitter_;
  std::array<step_in_flight, 2> steps_;  // In turn.
  std::size_t launched_ = 0;
  std::unique_ptr<placed_model> model_;  // Last, since it waits for the steps.
};

absl::StatusOr<std::unique_ptr<native_executor>> make_executor(const packed_model& weights,
                                                               const executor_options& options, rank_group* group) {
  const auto& config = weights.config();
  DYNAMO_ASSIGN_OR_RETURN(const auto precision, choose_tower_precision(weights, options.gpu.has_value()));
  DYNAMO_ASSIGN_OR_RETURN(auto model, placed_model::make(weights, options, group));
  executor_info info{.weights_fingerprint = precision.fingerprint,
                     .context_length = config.context_length,
                     .vocab_size = config.vocab_size,
                     .device = model->description(),
                     .embedding_width = config.embedding_width(),
                     .kv = whole_layout(model->pool().layout(), config, weights.shard())};
  info.checks_guesses = !options.gpu && weights.shard().ranks() == 1;
  // On a CPU, planning takes nothing beside a step, and a step too many for a stream that has stopped takes much.
  if (options.gpu) {
    info.gpu = options.gpu->index;
    info.steps_in_flight = 2;
  }
  return std::make_unique<native_executor>(std::move(model), std::move(info), weights.shard().group());
}

}  // namespace

absl::StatusOr<std::unique_ptr<matrix_packer>> make_packer(const executor_options& options) {
  if (!options.gpu)
    return make_cpu_backend({.quantizes = options.quantizes});
  if (options.quantizes)
    return invalid("quantize works only on the CPU; set 'device: cpu', or use a checkpoint in fp8");
  DYNAMO_ASSIGN_OR_RETURN(const auto* cuda, module_for(options.gpu->index));
  return cuda->make_packer();
}

absl::Status check_native_options(const model_config& config, const model_shard& shard,
                                  const executor_options& options) {
  DYNAMO_RETURN_IF_ERROR(check_shard(config, shard));
  return placed_model::check(config, shard, options);
}

absl::StatusOr<std::unique_ptr<executor>> make_native_executor(const packed_model& weights,
                                                               const executor_options& options,
                                                               const calibration_options& calibration) {
  DYNAMO_ASSIGN_OR_RETURN(auto made, make_executor(weights, options, nullptr));
  DYNAMO_ASSIGN_OR_RETURN(auto steps, calibrate(*made, options, calibration));
  made->set_calibration(std::move(steps));
  return made;
}

absl::StatusOr<std::unique_ptr<executor>> make_rank_executor(const packed_model& weights,
                                                             const executor_options& options, rank_group& group) {
  return make_executor(weights, options, &group);
}

absl::StatusOr<std::unique_ptr<executor>> make_native_executor(const std::filesystem::path& folder,
                                                               const executor_options& options) {
  DYNAMO_ASSIGN_OR_RETURN(const auto packer, make_packer(options));
  DYNAMO_ASSIGN_OR_RETURN(const auto weights, pack_in_memory(folder, *packer, {options.cpu.threads}));
  return make_native_executor(weights, options, {});
}

}  // namespace dynamo
