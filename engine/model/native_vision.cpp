#include "engine/model/native_vision.hpp"

#include <algorithm>
#include <utility>

#include "engine/gpu/checked_gpu.hpp"
#include "engine/model/tower_precision.hpp"
#include "engine/model/vision_tower.hpp"
#include "kernels/cpu/backend.hpp"
#include "kernels/cpu/thread_pool.hpp"
#include "kernels/host/stream.hpp"

namespace dynamo {
namespace {

/// The most that Qwen3-VL's own processor makes of an image.
constexpr int max_grid_patches = 1 << 16;

/// Fewer rows leave the products short of their speed, and more only push each other out of the cache.
constexpr int pass_patches = 1024;
constexpr int threads_per_pass = 8;
constexpr int gpu_pass_patches = 16384;

struct tower_device {
  cpu_backend_options cpu;
  std::optional<int> gpu;
};

struct placed_tower {
  std::unique_ptr<backend> device;
  vision_tower tower;
};

absl::StatusOr<placed_tower> place_tower(const packed_model& weights, const tower_device& options, int patches) {
  std::unique_ptr<backend> device;
  if (options.gpu) {
    DYNAMO_ASSIGN_OR_RETURN(device, open_checked_gpu(*options.gpu, tower_checks(weights.config().vision.value())));
  } else {
    DYNAMO_ASSIGN_OR_RETURN(device, make_cpu_backend(options.cpu));
  }
  DYNAMO_ASSIGN_OR_RETURN(auto tower, vision_tower::make(weights, *device, patches));
  return placed_tower{std::move(device), std::move(tower)};
}

/// The tokens of each of an image's grids.
int grid_tokens(const vision_config& config, const pb::Image& image) {
  return config.is_tiled() ? config.position_side * config.position_side / config.patches_per_token()
                           : static_cast<int>(image.tokens());
}

/// The recipe and the count of tokens come from a gateway, whose processor's settings may not fit this model.
absl::StatusOr<media::image_patches> preprocess(const model_config& model, const encode_task& task) {
  const auto& config = model.vision.value();
  const std::int64_t tokens = task.image.tokens();
  const int most = config.is_tiled() ? model.context_length
                                     : std::min(model.context_length, max_grid_patches / config.patches_per_token());
  if (tokens > most)
    return invalid("has {} tokens, but the model takes at most {} for one", tokens, most);
  if (!task.file)
    return invalid("has no file");
  DYNAMO_ASSIGN_OR_RETURN(auto patches, media::make_patches(*task.file, task.image.recipe()));
  if (patches.patch_values != config.patch_values())
    return invalid("has patches of {} values, but the model takes {}", patches.patch_values, config.patch_values());
  if (!config.is_tiled() && patches.grids.size() != 1)
    return invalid("has {} tiles, but the model takes whole images", patches.grids.size());
  for (const auto grid : patches.grids)
    DYNAMO_RETURN_IF_ERROR(check_grid(config, grid));
  if (const auto made = std::ssize(patches.values) / patches.patch_values / config.patches_per_token(); made != tokens)
    return invalid("makes {} tokens, but the prompt has room for {}", made, tokens);
  return patches;
}

class native_vision final : public vision_executor {
public:
  native_vision(const packed_model& weights, tower_device options, placed_tower usual, vision_info info)
      : weights_{weights},
        config_{weights_.config().vision.value()},
        options_{std::move(options)},
        usual_{std::move(usual)},
        info_{std::move(info)} {
    thread_.enqueue([this] { cpu::stay_on_cores(options_.cpu.cores); });
  }

  ~native_vision() override { thread_.synchronize(); }

  const vision_info& info() const override { return info_; }

  void launch(std::vector<std::shared_ptr<encode_task>> tasks, int most_tokens, completion done) override {
    thread_.fence([this, tasks = std::move(tasks), most_tokens, done = std::move(done)](const absl::Status&) {
      done(advance(tasks, most_tokens));
    });
  }

private:
  /// A grid in the batch.
  struct piece {
    encode_task* task;
    int tokens;
  };

  absl::Status advance(const std::vector<std::shared_ptr<encode_task>>& tasks, int most_tokens) {
    int taken = 0;
    for (const auto& task : tasks) {
      const int tokens = grid_tokens(config_, task->image);
      for (std::int64_t next = task->done_tokens; task->status.ok() && next < task->image.tokens(); next += tokens) {
        if (taken > 0 && tokens > most_tokens - taken)
          return run_batch();
        if (!start(*task))
          break;
        if (batch_.patches() / config_.patches_per_token() + tokens > info_.batch_tokens)
          DYNAMO_RETURN_IF_ERROR(run_batch());
        const auto& patches = *static_cast<const media::image_patches*>(task->state.get());
        const std::size_t values = patches.values.size() / patches.grids.size();
        batch_.add(config_, patches.grids.front(), std::span{patches.values}.subspan(next / tokens * values, values));
        pieces_.push_back({task.get(), tokens});
        taken += tokens;
        if (next + tokens == task->image.tokens())
          task->state.reset();
      }
    }
    return run_batch();
  }

  /// Preprocesses, unless that has been done. False if the task has failed.
  bool start(encode_task& task) const {
    if (task.state)
      return true;
    auto patches = preprocess(weights_.config(), task);
    task.status = patches.status();
    if (!patches.ok())
      return false;
    task.state = std::make_shared<media::image_patches>(*std::move(patches));
    task.embeddings.reserve(std::size_t{task.image.tokens()} * info_.embedding_width);
    return true;
  }

  absl::Status run_batch() {
    const auto pieces = std::exchange(pieces_, {});
    if (pieces.empty())
      return absl::OkStatus();
    if (pieces.front().tokens <= info_.batch_tokens) {
      auto status = encode(usual_.tower, batch_, pieces);
      batch_.clear();
      return status;
    }
    // A large image is alone in its batch. Making its workspace takes little beside encoding it, so none is kept.
    const auto batch = std::exchange(batch_, {});
    auto large = place_tower(weights_, options_, batch.patches());
    if (large.ok())
      return encode(large->tower, batch, pieces);
    pieces.front().task->status = make_error(large.status().code(), "is too large: {}", message_of(large.status()));
    return absl::OkStatus();
  }

  absl::Status encode(vision_tower& tower, const patch_batch& batch, const std::vector<piece>& pieces) const {
    DYNAMO_ASSIGN_OR_RETURN(const auto embeddings, tower.encode(batch));
    for (auto from = embeddings.begin(); const auto& [task, tokens] : pieces) {
      const auto end = from + std::ptrdiff_t{tokens} * info_.embedding_width;
      task->embeddings.insert(task->embeddings.end(), std::exchange(from, end), end);
      task->done_tokens += tokens;
    }
    return absl::OkStatus();
  }

  packed_model weights_;
  const vision_config& config_;
  tower_device options_;
  placed_tower usual_;
  vision_info info_;
  patch_batch batch_;
  std::vector<piece> pieces_;
  host::stream thread_;  // Launches run on it. Last, so that it ends before anything that they use.
};

}  // namespace

absl::StatusOr<std::unique_ptr<vision_executor>> make_native_vision(const packed_model& weights, const cpu_share& cpu,
                                                                    std::optional<int> gpu) {
  const auto& model = weights.config();
  if (!model.vision)
    return nullptr;
  DYNAMO_ASSIGN_OR_RETURN(auto precision, choose_tower_precision(weights, gpu.has_value()));
  tower_device options{
      {.threads = cpu.threads, .cores = cpu.cores, .may_spin = cpu.may_spin, .bf16_unit = precision.bf16_unit}, gpu};

  const int group = model.vision->patches_per_token();
  const int unit = std::max(grid_tokens(*model.vision, {}), 1);
  const int wanted = (gpu ? gpu_pass_patches : pass_patches * std::clamp(cpu.threads / threads_per_pass, 1, 8)) / group;
  const int batch_tokens = std::max(wanted / unit, 1) * unit;
  DYNAMO_ASSIGN_OR_RETURN(auto usual, place_tower(weights, options, batch_tokens * group));
  vision_info info{.weights_fingerprint = std::move(precision.fingerprint),
                   .context_length = model.context_length,
                   .embedding_width = model.embedding_width(),
                   .device = usual.device->description(),
                   .batch_tokens = batch_tokens};
  return std::make_unique<native_vision>(weights, std::move(options), std::move(usual), std::move(info));
}

}  // namespace dynamo
