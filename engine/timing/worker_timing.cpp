#include "engine/timing/worker_timing.hpp"

#include <algorithm>
#include <optional>

#include "engine/model/config.hpp"
#include "engine/timing/profile.hpp"
#include "engine/timing/roofline.hpp"

namespace dynamo {
namespace {

// Without a model, a worker has the sizes of the echo engine.
constexpr int modelless_context = 1 << 20;
constexpr std::uint64_t modelless_token_numbers = 512;
constexpr std::uint64_t echo_token_bytes = 1024;
constexpr step_costs echo_costs{.step = 5e-5, .stream = 1e-6, .prompt_token = 1e-7};

constexpr double default_transfer_rate = 0x1p34;

// Nothing has been measured of how GPU workers start.
constexpr double gpu_start_seconds = 45;
constexpr double weight_bytes_a_second = 1e9;  // Into each GPU.
constexpr double gpu_request_seconds = 0.014;  // As in the profile of an H200 behind Dynamo.
constexpr double cpu_start_seconds = 1;

constexpr double tower_share_of_peak = 0.6;
constexpr double usual_image_patches = 4096;  // Of a tower that takes an image whole.

/// Disks and object stores are taken to be fixed fractions of the network.
void set_rates(worker_timing& timing, double peer, double host, double network) {
  timing.peer_rate = peer;
  timing.host_rate = host;
  timing.disk_rate = network / 8;
  timing.object_rate = network / 32;
}

step_timer timer_of(const step_costs& costs) {
  return [costs](const step_work& work) { return costs.of(work); };
}

/// Where the native engine can read a dense model, its reading holds, with each family's defaults.
absl::StatusOr<model_shape> shape_in(const std::filesystem::path& folder, pb::Engine engine) {
  auto shape = load_model_shape(folder);
  const auto config = load_model_config(folder);
  if (!config.ok())
    return engine == pb::NATIVE ? config.status() : shape;
  if (config->mixture || config->latent)
    return shape;
  const auto is_windowed = [](int window) { return window > 0; };
  return model_shape{.name = shape.ok() ? shape->name : "the model",
                     .layers = config->layers,
                     .hidden_size = config->hidden_size,
                     .intermediate_size = config->intermediate_size,
                     .vocab_size = config->vocab_size,
                     .context_length = config->context_length,
                     .tied_embeddings = config->tied_embeddings,
                     .heads = config->heads,
                     .kv_heads = config->kv_heads,
                     .head_size = config->head_size,
                     .windowed_layers = static_cast<int>(std::ranges::count_if(config->windows, is_windowed)),
                     .window = std::ranges::max(config->windows)};
}

parallel_layout layout_of(const pb::Parallelism& keys) {
  const auto degree = [](std::uint32_t number) { return static_cast<int>(std::clamp(number, 1U, 1024U)); };
  return {degree(keys.tensor()), degree(keys.pipeline()), degree(keys.expert()), degree(keys.data())};
}

worker_timing timing_of_echo() {
  worker_timing timing{.description = "echo",
                       .is_a_guess = true,
                       .step_seconds = timer_of(echo_costs),
                       .context_length = modelless_context,
                       .kv_token_bytes = echo_token_bytes};
  const auto& cpu = generic_cpu();
  set_rates(timing, cpu.network_bandwidth, cpu.host_bandwidth, cpu.network_bandwidth);
  return timing;
}

absl::StatusOr<worker_timing> timing_of_native(const model_shape& model, number_format kv_format) {
  auto cpu = generic_cpu();
  cpu.memory_bytes = 1e18;  // The real host's is not known, and the pool has a size of its own.
  DYNAMO_ASSIGN_OR_RETURN(const auto estimate, roofline::make({model, cpu, {}, kv_format}));
  auto timing = timing_of(estimate);
  timing.description = model.name + " on a generic CPU";
  timing.is_a_guess = true;
  timing.vocab_size = model.vocab_size;
  timing.request_seconds = 0;
  timing.start_seconds = cpu_start_seconds;
  return timing;
}

absl::StatusOr<worker_timing> timing_of_gpu(const pb::WorkerSettings& settings, std::optional<model_shape> model,
                                            number_format kv_format) {
  DYNAMO_ASSIGN_OR_RETURN(const auto gpu, find_hardware(settings.sim().gpu()));
  if (!model)
    return invalid("a gpu needs a model to time; name one with sim_model");
  if (const auto& name = settings.sim().weight_dtype(); !name.empty()) {
    DYNAMO_ASSIGN_OR_RETURN(const auto format, parse_number_format(name));
    model->quantize(format);
  }
  DYNAMO_ASSIGN_OR_RETURN(const auto estimate,
                          roofline::make({*model, gpu, layout_of(settings.parallel()), kv_format}));
  return timing_of(estimate);
}

absl::StatusOr<worker_timing> timing_of_rates(const pb::WorkerSettings& settings,
                                              const std::optional<model_shape>& model, number_format kv_format) {
  const auto& keys = settings.sim();
  const auto layout = layout_of(settings.parallel());
  if (model)
    DYNAMO_RETURN_IF_ERROR(check_layout(*model, layout));
  worker_timing timing{
      .description = "sim",
      .gpus = layout.gpus(),
      .step_seconds = timer_of({.step = static_cast<double>(keys.step_ms()) / 1000,
                                .stream = 1.0 / keys.decode_rate(),
                                .prompt_token = 1.0 / keys.prefill_rate()}),
      .context_length = model ? model->context_length : modelless_context,
      .kv_token_bytes = model ? model->kv_token_bytes(kv_format)
                              : static_cast<std::uint64_t>(modelless_token_numbers * bytes_of(kv_format))};
  const double rate = keys.transfer_rate() > 0 ? static_cast<double>(keys.transfer_rate()) : default_transfer_rate;
  set_rates(timing, rate, rate, rate);
  return timing;
}

/// Before its profile and its sizes are applied.
absl::StatusOr<worker_timing> timing_of_engine(const pb::WorkerSettings& settings,
                                               const std::filesystem::path& folder) {
  if (settings.engine() == pb::ECHO)
    return timing_of_echo();
  const std::string_view kv_dtype = settings.kv_dtype();
  DYNAMO_ASSIGN_OR_RETURN(const auto kv_format, parse_number_format(kv_dtype.empty()     ? "f16"
                                                                    : kv_dtype == "int8" ? "fp8"
                                                                                         : kv_dtype));
  std::optional<model_shape> model;
  if (!folder.empty()) {
    DYNAMO_ASSIGN_OR_RETURN(model, shape_in(folder, settings.engine()));
  }
  if (settings.engine() == pb::NATIVE)
    return model ? timing_of_native(*model, kv_format) : invalid("a native worker cannot be timed without its model");

  // Tokens are those of the model that it serves, whichever it is timed as.
  const int vocab_size = model ? model->vocab_size : 0;
  if (!settings.sim().model().empty()) {
    DYNAMO_ASSIGN_OR_RETURN(model, find_model_shape(settings.sim().model()));
  }
  auto timing = settings.sim().gpu().empty() ? timing_of_rates(settings, model, kv_format)
                                             : timing_of_gpu(settings, model, kv_format);
  if (timing.ok())
    timing->vocab_size = vocab_size;
  return timing;
}

/// It holds only the tower, so the rest of the model need not fit its GPU.
absl::StatusOr<worker_timing> timing_of_encoder(pb::WorkerSettings settings, const std::filesystem::path& folder) {
  const auto gpu = find_hardware(settings.sim().gpu());
  settings.mutable_sim()->clear_gpu();
  DYNAMO_ASSIGN_OR_RETURN(auto timing, timing_of_engine(settings, folder));
  if (gpu.ok()) {
    timing.start_seconds = gpu_start_seconds;
    timing.peer_rate = gpu->network_bandwidth;
  }
  return timing;
}

double image_token_flops(const vision_config& tower) {
  const double width = tower.hidden_size;
  const double seen = tower.is_tiled() ? tower.position_side * tower.position_side : usual_image_patches;
  const double for_patch = 2 * width * (4 * width + 2.0 * tower.intermediate_size) + 4 * width * seen;
  return for_patch * tower.layers * tower.patches_per_token();
}

void apply_tower(const pb::WorkerSettings& settings, std::filesystem::path folder, worker_timing& timing) {
  if (const std::filesystem::path named = settings.sim().model(); !named.empty())
    folder = named.filename() == "config.json" ? named.parent_path() : named;
  if (folder.empty())
    return;
  const auto config = load_model_config(folder);
  if (!config.ok())
    return;
  const auto& tower = config->vision;
  if (!tower)
    return;
  timing.embedding_width = config->embedding_width();
  if (tower->is_tiled())
    timing.tile_tokens = tower->position_side * tower->position_side / tower->patches_per_token();
  if (const auto device = find_hardware(settings.engine() == pb::NATIVE ? "cpu" : settings.sim().gpu()); device.ok())
    timing.image_token_seconds = image_token_flops(*tower) / (tower_share_of_peak * device->bf16_flops);
}

void apply_profile(const timing_profile& profile, worker_timing& timing) {
  timing.description = profile.description.empty() ? "a profile" : "the profile of " + profile.description;
  timing.is_of_a_device = true;
  timing.is_a_guess = false;
  timing.step_seconds = timer_of(profile.costs);
  timing.request_seconds = profile.request_seconds;
  if (profile.start_seconds > 0)
    timing.start_seconds = profile.start_seconds;
  if (profile.image_token_seconds > 0)
    timing.image_token_seconds = profile.image_token_seconds;
  if (profile.transfer_rate > 0)
    timing.peer_rate = profile.transfer_rate;
}

void apply_sim_keys(const pb::SimSettings& keys, worker_timing& timing) {
  if (keys.kv_tokens() > 0)
    timing.kv_bytes = keys.kv_tokens() * timing.kv_token_bytes;
  if (keys.transfer_rate() > 0)
    timing.peer_rate = static_cast<double>(keys.transfer_rate());
  if (keys.encode_rate() > 0)
    timing.image_token_seconds = 1.0 / keys.encode_rate();
  if (keys.has_start_ms())
    timing.start_seconds = static_cast<double>(keys.start_ms()) / 1000;
}

}  // namespace

worker_timing timing_of(const roofline& model) {
  const auto& [shape, gpu, layout, kv_format] = model.replica();
  worker_timing timing{
      .description = fmt::format("the roofline of {} in {} on {} {} ({})", shape.name, name_of(shape.expert_format),
                                 layout.gpus(), gpu.name, describe(layout)),
      .is_of_a_device = true,
      .gpus = layout.gpus(),
      .step_seconds = [model](const step_work& work) { return model.step_seconds(work); },
      .request_seconds = gpu_request_seconds,
      .start_seconds = gpu_start_seconds + model.weight_bytes_per_gpu() / weight_bytes_a_second,
      .context_length = shape.context_length,
      .kv_token_bytes = shape.kv_token_bytes(kv_format),
      .kv_bytes = model.kv_tokens() * shape.kv_token_bytes(kv_format)};
  if (layout.data > 1)  // A sequence stays in one group.
    timing.context_length =
        static_cast<int>(std::min<std::uint64_t>(shape.context_length, model.kv_tokens() / layout.data));
  set_rates(timing, model.kv_rate(gpu.links_replicas ? gpu.nvlink_bandwidth : gpu.network_bandwidth),
            model.kv_rate(gpu.host_bandwidth), model.kv_rate(gpu.network_bandwidth));
  return timing;
}

absl::StatusOr<worker_timing> timing_of(const pb::WorkerSettings& settings, const std::filesystem::path& model_folder,
                                        pb::Role role) {
  const bool is_encoder = role == pb::ENCODE;
  DYNAMO_ASSIGN_OR_RETURN(
      auto timing, is_encoder ? timing_of_encoder(settings, model_folder) : timing_of_engine(settings, model_folder));
  apply_tower(settings, model_folder, timing);
  if (!settings.profile().empty()) {
    DYNAMO_ASSIGN_OR_RETURN(const auto profile, parse_profile(settings.profile()));
    if (is_encoder && profile.image_token_seconds == 0)
      return invalid("the profile has no image_token; measure it on a model that takes images");
    apply_profile(profile, timing);
  }
  if (settings.kv_cache_bytes() > 0)
    timing.kv_bytes = settings.kv_cache_bytes();
  if (settings.engine() == pb::SIM)
    apply_sim_keys(settings.sim(), timing);
  if (is_encoder)
    timing.description = fmt::format("{:.0f} image tokens a second", 1 / timing.image_token_seconds);
  return timing;
}

}  // namespace dynamo
