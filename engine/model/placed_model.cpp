#include "engine/model/placed_model.hpp"

#include <algorithm>
#include <limits>
#include <thread>
#include <utility>

#include "base/log.hpp"
#include "base/units.hpp"
#include "engine/gpu/checked_gpu.hpp"
#include "engine/gpu/stream_probe.hpp"
#include "kernels/check/collectives.hpp"
#include "kernels/cpu/backend.hpp"
#include "kernels/kv_blocks.hpp"

namespace dynamo {
namespace {

/// The rest of a GPU is for contexts, recorded steps, NCCL's buffers and staging.
constexpr double usable_gpu_memory = 0.9;

absl::StatusOr<kv_spec> pool_spec(const model_config& config, const model_shard& shard,
                                  const executor_options& options) {
  if (options.gpu && options.kv_dtype == name_of(dtype::int8))
    return invalid("kv_dtype int8 works only on the CPU");
  for (const auto type : {dtype::f16, dtype::f32, dtype::int8})
    if (options.kv_dtype == name_of(type))
      return kv_spec{type, config.layers, attention_of(config, shard), options.block_size, options.kv_cache_bytes};
  return invalid("the KV cache's dtype must be int8, f16 or f32, not {}", options.kv_dtype);
}

absl::StatusOr<std::unique_ptr<backend>> open_cpu(const executor_options& options) {
  const auto& cpu = options.cpu;
  return make_cpu_backend(
      {.threads = cpu.threads, .cores = cpu.cores, .may_spin = cpu.may_spin, .quantizes = options.quantizes});
}

/// What is left for KV of a rank's share of its GPU, and of the memory that is free.
struct gpu_room {
  gpu_room(const gpu_memory& memory, int sharers) {
    const auto total = static_cast<double>(memory.total);
    share = std::max(total * usable_gpu_memory / sharers - static_cast<double>(memory.own), 0.0);
    free = std::max(static_cast<double>(memory.free) - total * (1 - usable_gpu_memory) / 2, 0.0);
  }

  bool is_crowded() const { return free < share / 2; }
  std::uint64_t bytes() const { return static_cast<std::uint64_t>(std::min(share, free)); }

  double share;
  double free;
};

absl::Status lack_of_memory(const std::string& fault, const gpu_share& gpu, const gpu_memory& memory) {
  const char* remedy =
      gpu.sharers > 1 ? "other replicas share it, as an old one does during a reload, so use more GPUs or set kv_cache"
                      : "spread the model over more GPUs";
  return make_error(absl::StatusCode::kResourceExhausted, "GPU {} {}: {} of its {} are free; {}", gpu.index, fault,
                    format_bytes(memory.free), format_bytes(memory.total), remedy);
}

absl::StatusOr<std::uint64_t> least_among(rank_group* group, std::uint64_t offer) {
  return group == nullptr ? offer : group->least(offer);
}

/// Each is a third or a half more than the one before, so little is computed for rows that are not there.
std::vector<int> recorded_sizes(int most) {
  std::vector<int> sizes;
  for (int size = 1; size < most; size *= 2) {
    sizes.push_back(size);
    if (size >= 16 && size + size / 2 < most)
      sizes.push_back(size + size / 2);
  }
  sizes.push_back(most);
  return sizes;
}

}  // namespace

absl::Status placed_model::check(const model_config& config, const model_shard& shard,
                                 const executor_options& options) {
  if (options.max_step_tokens < 1 || options.max_step_sequences < 1)
    return invalid("a step must have room for at least one token and one sequence");
  DYNAMO_ASSIGN_OR_RETURN(auto spec, pool_spec(config, shard, options));
  if (options.gpu) {
    spec.max_bytes = options.gpu->fills_memory ? std::numeric_limits<std::uint64_t>::max() : spec.max_bytes;
    return lay_out_pool(spec, "").status();
  }
  DYNAMO_ASSIGN_OR_RETURN(const auto device, open_cpu(options));
  return device->make_kv_pool(spec).status();  // It takes no memory yet.
}

absl::StatusOr<std::unique_ptr<placed_model>> placed_model::make(const packed_model& weights,
                                                                 const executor_options& options, rank_group* group) {
  const auto& shard = weights.shard();
  DYNAMO_RETURN_IF_ERROR(check(weights.config(), shard, options));
  auto model = std::make_unique<placed_model>();
  model->limits_ = limits_of(weights.config(), shard, options.max_step_tokens, options.max_step_sequences);
  DYNAMO_RETURN_IF_ERROR(model->open_device(weights, options));
  auto& device = *model->device_;
  if (group != nullptr) {
    const auto arithmetic = fmt::format("{} for {}", weights.fingerprint(), device.matrix_layout());
    DYNAMO_ASSIGN_OR_RETURN(model->ranks_, group->join(device, options, arithmetic));
  }
  const rank_links links{model->ranks_.tensor.get(), model->ranks_.data.get()};
  DYNAMO_ASSIGN_OR_RETURN(auto made, decoder::make(weights, device, model->limits_, links));
  model->decoder_ = std::make_unique<decoder>(std::move(made));
  DYNAMO_RETURN_IF_ERROR(check_collectives(device, model->limits_, links.tensor, links.data));
  DYNAMO_RETURN_IF_ERROR(model->make_pool(weights, options, group));
  // With several groups, the sizes of the collectives change from step to step.
  if (model->gpu_ != nullptr && shard.data == 1)
    DYNAMO_RETURN_IF_ERROR(model->record_steps(group));
  model->description_ = device.description();
  if (group != nullptr)
    model->description_ += fmt::format(", {} over {}", describe(shard), group->describe_collectives());
  return model;
}

placed_model::~placed_model() {
  if (device_)
    device_->synchronize();
  if (gpu_ != nullptr)
    gpu_->drop_recordings();  // NCCL cannot end while they refer to it.
}

absl::Status placed_model::open_device(const packed_model& weights, const executor_options& options) {
  if (!options.gpu) {
    DYNAMO_ASSIGN_OR_RETURN(device_, open_cpu(options));
    return absl::OkStatus();
  }
  DYNAMO_ASSIGN_OR_RETURN(const auto spec, pool_spec(weights.config(), weights.shard(), options));
  DYNAMO_ASSIGN_OR_RETURN(auto gpu, open_checked_gpu(options.gpu->index, decoder_checks(weights.config(), spec)));
  gpu_ = gpu.get();
  device_ = std::move(gpu);
  // A predecessor's pool lives on until those who read from it have seen it leave.
  DYNAMO_ASSIGN_OR_RETURN(auto memory, gpu_->memory());
  for (int tries = 0; tries < 30 && gpu_room{memory, options.gpu->sharers}.is_crowded(); ++tries) {
    std::this_thread::sleep_for(std::chrono::milliseconds{100});
    DYNAMO_ASSIGN_OR_RETURN(memory, gpu_->memory());
  }
  if (const auto bytes = weights.image().payload.size() - weights.vision_bytes(); bytes > memory.free)
    return lack_of_memory(fmt::format("has no room for {} of weights", format_bytes(bytes)), *options.gpu, memory);
  return absl::OkStatus();
}

absl::Status placed_model::make_pool(const packed_model& weights, const executor_options& options, rank_group* group) {
  DYNAMO_ASSIGN_OR_RETURN(auto spec, pool_spec(weights.config(), weights.shard(), options));
  if (options.gpu && options.gpu->fills_memory) {
    DYNAMO_ASSIGN_OR_RETURN(auto memory, gpu_->memory());
    memory.own += weights.vision_bytes();
    const gpu_room room{memory, options.gpu->sharers};
    spec.max_bytes = room.bytes();
    // What is free beside another replica's pool would be this one's for life.
    if (!lay_out_pool(spec, "").ok() || (room.is_crowded() && options.gpu->sharers > 1))
      return lack_of_memory(
          fmt::format("has no room left for KV beside the {} that this worker has taken", format_bytes(memory.own)),
          *options.gpu, memory);
    if (room.is_crowded())
      log_event(spdlog::level::warn,
                fmt::format("other processes hold much of GPU {}, so the KV pool is small", options.gpu->index),
                {{"pool", format_bytes(spec.max_bytes)}});
  }
  // The tokens of all groups together must be countable too.
  const std::uint64_t token_bytes =
      bytes_of_position(spec.type, spec.attention) * spec.layers * spec.attention.kv_heads;
  spec.max_bytes = std::min(spec.max_bytes, token_bytes * (std::numeric_limits<int>::max() / weights.shard().data));
  DYNAMO_ASSIGN_OR_RETURN(spec.max_bytes, least_among(group, spec.max_bytes));
  DYNAMO_ASSIGN_OR_RETURN(pool_, device_->make_kv_pool(spec));
  return absl::OkStatus();
}

void placed_model::queue(const step_inputs& step, std::span<sample_result> results) {
  if (gpu_ == nullptr || !gpu_->replay(step, results))
    queue_afresh(step, results);
}

void placed_model::queue_afresh(const step_inputs& step, std::span<sample_result> results) {
  decoder_->forward(step, *pool_);
  device_->sample(decoder_->logits(), results);
}

/// Each size is run, recorded, and replayed to the same result. All ranks keep their recordings, or none does.
absl::Status placed_model::record_steps(rank_group* group) {
  absl::Status fault;
  const auto all_agree = [&]() -> absl::StatusOr<bool> {
    DYNAMO_ASSIGN_OR_RETURN(const auto least, least_among(group, fault.ok() ? 1 : 0));
    return least == 1;
  };
  for (const int rows : recorded_sizes(std::min(limits_.sequences, limits_.tokens))) {
    const stream_probe probe{rows, pool_->layout().blocks, limits_.vocab_size};
    std::vector<sample_result> expected(rows);
    std::vector<sample_result> replayed(rows);
    queue_afresh(probe.step(), expected);
    DYNAMO_RETURN_IF_ERROR(finish_operations(*device_));
    fault = gpu_->record(rows, [&] { queue_afresh(probe.step(), replayed); });
    DYNAMO_ASSIGN_OR_RETURN(bool goes_on, all_agree());
    if (goes_on) {
      queue(probe.step(), replayed);
      DYNAMO_RETURN_IF_ERROR(finish_operations(*device_));
      fault = stream_probe::compare(replayed, expected);
      DYNAMO_ASSIGN_OR_RETURN(goes_on, all_agree());
    }
    if (!goes_on) {
      gpu_->drop_recordings();
      log_event(spdlog::level::warn, "CUDA graphs are switched off, and steps will be slower",
                {{"cause", fault.ok() ? "they have failed on another rank" : message_of(fault)}});
      break;
    }
  }
  return absl::OkStatus();
}

}  // namespace dynamo
