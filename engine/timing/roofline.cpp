#include "engine/timing/roofline.hpp"

#include <algorithm>
#include <cmath>

namespace dynamo {
namespace {

// These are set, not fitted. Left free, the first would come out higher than any library's matrix product reaches.
constexpr double bf16_efficiency = 0.8;
constexpr double attention_efficiency = 0.4;
constexpr double hops_of_network = 3;  // A step between hosts takes as long as this many over NVLink.
constexpr double kernels_of_layer = 10;
constexpr double kernels_of_latent_attention = 5;
constexpr double kernels_of_experts = 7;
constexpr double usable_memory = 0.9;
constexpr double working_bytes = 0x1p31;
constexpr double activation_bytes = 2;
constexpr double least_pipelined_tokens = 1024;  // Prompts are cut no finer to keep the stages busy.

constexpr int most_gpus = 4096;

double flops_of(const hardware& gpu, number_format format, const efficiencies& achieved) {
  if (format == number_format::fp8 && gpu.fp8_flops > 0)
    return gpu.fp8_flops * achieved.quantized_compute;
  if (format == number_format::fp4 && gpu.fp4_flops > 0)
    return gpu.fp4_flops * achieved.quantized_compute;
  return gpu.bf16_flops * bf16_efficiency;
}

/// Outside the routed experts and the embeddings.
double matrix_parameters(const model_shape& model) {
  return model.attention_parameters() + model.feed_forward_parameters();
}

double embedding_parameters(const model_shape& model) {
  return 1.0 * model.vocab_size * model.hidden_size;
}

/// What one device of a group holds of a token's KV. Heads are copied once there are more devices than heads, and a
/// latent vector always is.
double kv_bytes_in_group(const deployment& replica) {
  const int parts = replica.model.has_latent_attention() ? 1 : std::min(replica.layout.tensor, replica.model.kv_heads);
  return static_cast<double>(replica.model.kv_token_bytes(replica.kv_format)) / parts;
}

/// Among some devices that fill one NVLink domain after another.
struct collective {
  double latency = 0;
  double reduce_seconds = 0;   // For each byte of a vector that all add up.
  double scatter_seconds = 0;  // For each byte that one deals out evenly to all, and gets back.

  collective(const hardware& gpu, double devices, const efficiencies& achieved) {
    const double near = std::min<double>(devices, gpu.nvlink_domain);
    const double domains = std::ceil(devices / near);
    const double nvlink = gpu.nvlink_bandwidth * achieved.link;
    const double network = gpu.network_bandwidth * achieved.link;
    latency = achieved.hop_seconds * (std::log2(near) + hops_of_network * std::log2(domains));
    // Each domain adds up its own first, so each device sends only its slice over the network.
    reduce_seconds = 2 * ((near - 1) / nvlink + (domains - 1) / domains / network) / near;
    scatter_seconds = 2 * std::max((near - 1) / nvlink, (devices - near) / network) / devices;
  }
};

}  // namespace

std::string describe(const parallel_layout& layout) {
  auto text = fmt::format("tp{}", layout.tensor);
  for (const auto& [name, degree] : {std::pair{"pp", layout.pipeline}, {"dp", layout.data}, {"ep", layout.expert}}) {
    if (degree > 1)
      text += fmt::format(" {}{}", name, degree);
  }
  return text;
}

absl::Status check_layout(const model_shape& model, const parallel_layout& layout) {
  const auto [tensor, pipeline, expert, data] = layout;
  if (std::min({tensor, pipeline, expert, data}) < 1 || 1.0 * tensor * pipeline * data > most_gpus)
    return invalid("each degree of parallelism must be at least 1, and a replica has at most {} GPUs", most_gpus);
  if (model.heads % tensor != 0)
    return invalid("tensor_parallel {} does not divide the {} attention heads of {}", tensor, model.heads, model.name);
  if (!model.has_latent_attention() && model.kv_heads % tensor != 0 && tensor % model.kv_heads != 0)
    return invalid("tensor_parallel {} is neither a divisor nor a multiple of the {} KV heads of {}", tensor,
                   model.kv_heads, model.name);
  if (pipeline > model.layers)
    return invalid("pipeline_parallel {} is more than the {} layers of {}", pipeline, model.layers, model.name);
  if (!model.has_experts())
    return expert == 1 ? absl::OkStatus() : invalid("expert_parallel needs experts, and {} has none", model.name);
  if (tensor * data % expert != 0)
    return invalid(
        "expert_parallel {} adds no GPUs, so it must divide tensor_parallel times data_parallel, which is {}", expert,
        tensor * data);
  if (model.experts.count % expert != 0)
    return invalid("expert_parallel {} does not divide the {} experts of {}", expert, model.experts.count, model.name);
  if (const int slices = tensor * data / expert; model.experts.size % slices != 0)
    return invalid("an expert of {} is {} wide, and cannot be sliced over {} GPUs; change expert_parallel", model.name,
                   model.experts.size, slices);
  return absl::OkStatus();
}

double experts_touched(const model_shape& model, double tokens) {
  const double count = model.experts.count;
  return model.has_experts() ? count * (1 - std::pow(1 - model.experts.active / count, tokens)) : 0;
}

absl::StatusOr<roofline> roofline::make(const deployment& replica, const efficiencies& achieved) {
  const auto& [model, gpu, layout, kv_format] = replica;
  DYNAMO_RETURN_IF_ERROR(check_layout(model, layout));
  roofline result;
  result.replica_ = replica;

  // The fullest stage sets the limit.
  const double stage_share = std::ceil(1.0 * model.layers / layout.pipeline) / model.layers;
  const double layer_bytes = matrix_parameters(model) * bytes_of(model.weight_format) +
                             model.expert_parameters() * bytes_of(model.expert_format) / layout.data;
  const double tables = model.tied_embeddings || layout.pipeline > 1 ? 1 : 2;
  result.weight_bytes_per_gpu_ =
      (stage_share * layer_bytes + tables * embedding_parameters(model) * bytes_of(number_format::bf16)) /
      layout.tensor;

  const double room = gpu.memory_bytes * usable_memory - working_bytes;
  const double token_bytes = stage_share * kv_bytes_in_group(replica);
  const double group_tokens = std::floor((room - result.weight_bytes_per_gpu_) / token_bytes);
  if (group_tokens < 1)
    return make_error(absl::StatusCode::kResourceExhausted,
                      "{} does not fit {} {} ({}): its {} weights take {:.1f}GiB of each, which has {:.1f}GiB for "
                      "weights and KV; spread it over more GPUs, or quantize it",
                      model.name, layout.gpus(), gpu.name, describe(layout), name_of(model.expert_format),
                      result.weight_bytes_per_gpu_ / 0x1p30, room / 0x1p30);
  result.kv_tokens_ = static_cast<std::uint64_t>(group_tokens) * layout.data;
  result.kv_lanes_ = achieved.link * layout.data * static_cast<double>(model.kv_token_bytes(kv_format)) / token_bytes;
  result.price_computation(achieved);
  result.price_communication(achieved);
  return result;
}

void roofline::price_computation(const efficiencies& achieved) {
  const auto& [model, gpu, layout, kv_format] = replica_;
  const double bandwidth = gpu.memory_bandwidth * achieved.memory;
  const auto product = [&](double parameters, number_format format) {
    return operation{parameters * bytes_of(format) / bandwidth,
                     2 * parameters / flops_of(replica_.gpu, format, achieved)};
  };
  const bool is_latent = model.has_latent_attention();
  fixed_seconds_ =
      achieved.kernel_seconds * (model.layers * (kernels_of_layer + (is_latent ? kernels_of_latent_attention : 0)) +
                                 model.experts.layers * kernels_of_experts);
  stream_seconds_ = achieved.stream_seconds;
  matrices_ = product(matrix_parameters(model) / layout.tensor, model.weight_format);
  output_ = product(embedding_parameters(model) / layout.tensor, number_format::bf16);

  // A stream attends to latent vectors as they are. For a prompt it is cheaper to expand them into heads first.
  const auto& latent = model.latent;
  const double prompt_width = is_latent ? model.head_size + latent.rope_size + latent.value_size : 2 * model.head_size;
  const double stream_width = is_latent ? 2 * latent.kv_rank + latent.rope_size : prompt_width;
  const double width_seconds =
      2.0 * model.layers * model.heads / layout.tensor / (gpu.bf16_flops * attention_efficiency);
  attention_ = {kv_bytes_in_group(replica_) / bandwidth, stream_width * width_seconds};
  prompt_attention_seconds_ = prompt_width * width_seconds;
  windowed_share_ = 1.0 * model.windowed_layers / model.layers;

  if (!model.has_experts())
    return;
  const double chosen_share = 1.0 * model.experts.active / model.experts.count;
  experts_ = product(model.expert_parameters() / (layout.tensor * layout.data), model.expert_format);
  experts_.computing *= chosen_share;
  expert_spread_ = 2 * std::log(layout.expert) * layout.expert / model.experts.count;
}

void roofline::price_communication(const efficiencies& achieved) {
  const auto& [model, gpu, layout, kv_format] = replica_;
  const double token_bytes = model.hidden_size * activation_bytes;
  const auto add = [&](double times, double latency, double byte_seconds) {
    fixed_seconds_ += times * latency;
    exchange_seconds_ += times * token_bytes * byte_seconds;
  };
  // A group adds up its slices after attention and after the feed-forward part, unless that spans the groups.
  const int spanning_layers = layout.data > 1 ? model.experts.layers : 0;
  const collective group{gpu, 1.0 * layout.tensor, achieved};
  add(2 * model.layers - spanning_layers, group.latency, group.reduce_seconds);

  // Then every token goes to every device, or only to those with its experts, whichever is quicker.
  const double devices = layout.tensor * layout.data;
  const collective stage{gpu, devices, achieved};
  const double copies = model.experts.active * devices / layout.expert;
  add(spanning_layers, stage.latency,
      std::min(layout.data * stage.reduce_seconds, copies / layout.tensor * stage.scatter_seconds));

  const bool is_near = layout.gpus() <= gpu.nvlink_domain;
  add(layout.pipeline - 1, achieved.hop_seconds * (is_near ? 1 : hops_of_network),
      1 / ((is_near ? gpu.nvlink_bandwidth : gpu.network_bandwidth) * achieved.link * layout.tensor));
}

/// The two overlap, though not perfectly where they are about equal, so the roof's corner is rounded.
double roofline::operation::seconds(double units_read, double units_computed) const {
  const double read = reading * units_read;
  const double computed = computing * units_computed;
  return std::sqrt(read * read + computed * computed);
}

/// Of a set's experts, the share that is read. All wait for the unluckiest set, whose share is near the expected
/// maximum of that many normal draws.
double roofline::busiest_expert_share(double tokens) const {
  const double share = experts_touched(replica_.model, tokens) / replica_.model.experts.count;
  return std::min(1.0, share + std::sqrt(expert_spread_ * share * (1 - share)));
}

double roofline::step_seconds(const step_work& work) const {
  const auto& layout = replica_.layout;
  // The stages work on different parts of the batch at once, so a step lasts as long as one part takes through all of
  // them. Within a stage, the groups wait for the one that has most.
  const double stream_parts = std::clamp<double>(work.streams, 1, layout.pipeline);
  const double streams = work.streams / std::clamp<double>(work.streams, 1, layout.pipeline * layout.data);
  const double length = work.streams > 0 ? work.stream_context / work.streams : 0;

  // A prompt stays in one group. Its length is about twice the mean position.
  const double position = work.prompt_tokens > 0 ? work.prompt_context / work.prompt_tokens : 0;
  // Its parts follow one another through the stages, and the step ends when the last has come out.
  const double prompt_parts = std::clamp<double>(work.prompt_tokens / least_pipelined_tokens, 1, layout.pipeline);
  const double all_prompt_tokens =
      work.prompt_tokens / prompt_parts * (prompt_parts + layout.pipeline - 1) / layout.pipeline;
  const double prompt_tokens = std::clamp(2 * position, all_prompt_tokens / layout.data, all_prompt_tokens);

  const auto seen = [&](double positions) {
    return positions - windowed_share_ * std::max(positions - replica_.model.window, 0.0);
  };
  const double tokens = streams + prompt_tokens;
  const double stream_positions = streams * seen(length);
  double seconds = fixed_seconds_ + stream_seconds_ * streams + exchange_seconds_ * tokens +
                   matrices_.seconds(1, tokens) + output_.seconds(1, streams) +
                   attention_.seconds(stream_positions, stream_positions) +
                   prompt_attention_seconds_ * prompt_tokens * seen(position);
  if (replica_.model.has_experts()) {
    const double all_tokens = work.streams / stream_parts + all_prompt_tokens;
    seconds += experts_.seconds(busiest_expert_share(all_tokens), all_tokens);
  }
  if (layout.pipeline == 1)
    return seconds;
  // The fuller the pipeline, the more its longest stage sets the pace.
  const int layers = replica_.model.layers;
  const double excess = std::ceil(1.0 * layers / layout.pipeline) * layout.pipeline / layers - 1;
  return seconds * (1 + excess * (std::max(stream_parts, prompt_parts) - 1) / (layout.pipeline - 1));
}

}  // namespace dynamo
