#include "graph/size/problem.hpp"

#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "engine/hub/hub.hpp"
#include "engine/model/config.hpp"
#include "graph/file/timing.hpp"
#include "graph/file/values.hpp"
#include "graph/sim/summary.hpp"
#include "graph/sim/synthetic.hpp"

namespace dynamo::sizing {
namespace {

namespace fs = std::filesystem;
using graph_file::quote;

constexpr auto engines = std::to_array<engine_abilities>({
    {.name = "native",
     .kind = pb::NATIVE,
     .is_real = true,
     .least_block = 16,
     .most_block = 16,
     .placement = "process",
     .caveat = "Workers on one host share its cores, and the figures hold only if each has as many as were timed."},
    {.name = "sim",
     .kind = pb::SIM,
     .has_pipelines = true,
     .least_block = 64,
     .most_block = 256,
     .placement = "thread",
     .caveat =
         "The graph's workers are simulated: they take the predicted time and answer with nonsense. --engine native "
         "writes a graph that runs the model."},
});

constexpr std::string_view gpu_caveat =
    "The times are those of a well-tuned engine on that GPU. The native engine's own have not been measured on one.";

constexpr std::uint64_t default_cpu_kv_bytes = std::uint64_t{2} << 30;
constexpr double blocks_of_a_sequence = 32;

absl::Status choose_engine_and_device(const question& asked, problem& into) {
  if (asked.gpu.empty() && asked.profile.empty())
    return invalid("expected a device, such as --gpu h200 or --gpu cpu, or a worker's --profile");
  DYNAMO_ASSIGN_OR_RETURN(into.gpu, asked.gpu.empty() ? generic_cpu() : find_hardware(asked.gpu));
  const bool is_gpu = into.gpu.name != generic_cpu().name;
  const char* usual = is_gpu ? "sim" : "native";
  DYNAMO_ASSIGN_OR_RETURN(into.engine, find_engine(asked.engine.empty() ? usual : asked.engine));
  if (is_gpu && into.engine.is_real)
    into.engine.caveat = gpu_caveat;
  into.timed_engine = is_gpu ? engines.back() : into.engine;
  // A profile times one replica as it was.
  into.is_parallel = is_gpu && asked.profile.empty();
  return absl::OkStatus();
}

absl::Status find_simulated_model(const std::string& name, problem& into) {
  std::error_code ignored;
  std::string source = graph_file::expand_home(name).string();
  const bool is_path = fs::exists(source, ignored);
  if (is_path) {
    source = fs::absolute(source, ignored).lexically_normal().string();
  } else if (!known_model(name)) {
    const auto found = resolve_model(name, model_parts::config_only);
    if (!found.ok())
      return make_error(found.status().code(), "{}. These models are built in: {}", message_of(found.status()),
                        graph_file::one_of(known_model_names()));
    source = found->folder.string();
  }
  DYNAMO_ASSIGN_OR_RETURN(into.model, find_model_shape(source));
  into.model_name = is_path ? into.model.name : name;
  into.worker.mutable_sim()->set_model(source);
  into.worker.mutable_sim()->set_gpu(std::string{into.gpu.name});
  return absl::OkStatus();
}

absl::Status find_real_model(const std::string& name, problem& into) {
  std::error_code ignored;
  auto path = fs::absolute(graph_file::expand_home(name), ignored).lexically_normal();
  const bool is_path = fs::exists(path, ignored);
  if (!is_path && name.find('/') == std::string::npos && known_model(name))
    return invalid("the engine {} needs the weights of {}; give its hub name, with the owner, or its folder",
                   into.engine.name, quote(name));
  if (is_path && (path.filename() == "config.json" || !path.has_filename()))
    path = path.parent_path();
  into.model_source = is_path ? path.string() : name;
  DYNAMO_ASSIGN_OR_RETURN(const auto found, resolve_model(into.model_source, model_parts::config_only));
  const auto config = load_model_config(found.folder);
  if (!config.ok())
    return invalid("the engine {} cannot run this model, though --engine sim may simulate it: {}", into.engine.name,
                   message_of(config.status()));
  const auto has = [&](const char* file) { return fs::exists(found.folder / file, ignored); };
  if (is_path && !(has("tokenizer.json") && (has("model.safetensors") || has("model.safetensors.index.json"))))
    return invalid("the engine {} needs tokenizer.json and safetensors weights in {}; --engine sim does not",
                   into.engine.name, found.folder.string());
  into.model_name = is_path ? path.filename().string() : name;
  into.model = {.name = into.model_name, .context_length = config->context_length};
  into.model_folder = found.folder;
  if (into.timed_engine.is_real)
    return absl::OkStatus();
  DYNAMO_RETURN_IF_ERROR(find_simulated_model(found.folder.string(), into));
  into.model_name = is_path ? path.filename().string() : name;
  return absl::OkStatus();
}

absl::Status choose_worker_settings(const question& asked, problem& into) {
  auto& worker = into.worker;
  worker.set_engine(into.timed_engine.kind);
  DYNAMO_ASSIGN_OR_RETURN(const auto profile, graph_file::profile_source({"--profile", asked.profile}));
  worker.set_profile(profile.text);
  const auto formats = into.engine.is_real ? graph_file::names{"f16", "f32"} : graph_file::names{"f16", "f32", "fp8"};
  DYNAMO_RETURN_IF_ERROR(graph_file::choice(formats)({"--kv-dtype", asked.kv_dtype}).status());
  worker.set_kv_dtype(asked.kv_dtype);
  if (!asked.weight_dtype.empty()) {
    if (into.engine.is_real)
      return invalid("--weight-dtype does not go with the engine {}, which runs the weights as they are",
                     into.engine.name);
    DYNAMO_RETURN_IF_ERROR(
        graph_file::choice({"bf16", "f16", "fp8", "fp4"})({"--weight-dtype", asked.weight_dtype}).status());
    worker.mutable_sim()->set_weight_dtype(asked.weight_dtype);
  }
  if (into.gpu.name == generic_cpu().name)
    worker.set_kv_cache_bytes(asked.kv_cache_bytes > 0 ? asked.kv_cache_bytes : default_cpu_kv_bytes);
  else if (asked.kv_cache_bytes > 0)
    return invalid("--kv-cache is for workers on a CPU; a GPU's pool is what the weights leave of its memory");
  return absl::OkStatus();
}

/// As if a cache kept every prefix. How much of that the pools achieve is for the simulator to say.
workload workload_of(const sim::trace& trace, int context_length) {
  workload sum{.input = 0, .output = 0, .computed = 0, .stream_length = 0};
  absl::flat_hash_set<std::uint64_t> seen;
  std::vector<double> computed;
  for (const auto& request : trace.requests) {
    const double input = request.input_tokens;
    const double output = std::min<double>(request.output_tokens, context_length - input);
    if (output < 1)
      continue;
    const auto first_new = std::ranges::find_if_not(request.pieces, [&](auto piece) { return seen.contains(piece); });
    const double shared =
        std::min(static_cast<double>(first_new - request.pieces.begin()) * trace.piece_tokens, input - 1);
    seen.insert(first_new, request.pieces.end());
    computed.push_back(input - shared);
    sum.input += input;
    sum.output += output;
    sum.computed += input - shared;
    sum.prompt_position += (input - shared) * (input + shared) / 2;
    sum.stream_length += output * (input + output / 2);
    sum.longest = std::max(sum.longest, input + output);
  }
  const auto count = static_cast<double>(computed.size());
  const auto all = static_cast<double>(trace.requests.size());
  if (computed.empty())
    return {.too_long_share = 1};
  std::ranges::sort(computed);
  return {.input = sum.input / count,
          .output = sum.output / count,
          .computed = sum.computed / count,
          .prompt_position = sum.prompt_position / sum.computed,
          .stream_length = sum.stream_length / sum.output,
          .long_computed = computed[static_cast<std::size_t>(std::min(sim::capacity_attainment * all, count - 1))],
          .longest_computed = computed.back(),
          .longest = sum.longest,
          .too_long_share = 1 - count / all};
}

absl::Status describe_load(const question& asked, problem& into) {
  const int context = into.model.context_length;
  if (!asked.trace) {
    const double tokens = 1.0 * asked.input_tokens + asked.output_tokens;
    if (tokens > context)
      return make_error(absl::StatusCode::kOutOfRange,
                        "a request has {} tokens with its output, and the context of {} holds {}; lower --isl or --osl",
                        tokens, into.model_name, context);
    into.load = workload_of({.requests = {{0, asked.input_tokens, asked.output_tokens}}}, context);
    return absl::OkStatus();
  }
  if (sim::mean_rate(*asked.trace) == 0)
    return invalid("the trace's requests all come at once, so it has no rate to raise; use --isl and --osl");
  into.load = workload_of(*asked.trace, context);
  if (1 - into.load.too_long_share < sim::capacity_attainment)
    return make_error(absl::StatusCode::kOutOfRange,
                      "{:.1f}% of the trace's prompts are too long for the context of {}, which holds {} tokens, and "
                      "only {:.0f}% may miss the targets; choose a model with a longer context",
                      100 * into.load.too_long_share, into.model_name, context, 100 * (1 - sim::capacity_attainment));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<engine_abilities> find_engine(const std::string& name) {
  graph_file::names known(engines.size());
  std::ranges::transform(engines, known.begin(), &engine_abilities::name);
  if (graph_file::is_among(name, {"vllm", "sglang", "trtllm", "llamacpp", "openai"}))
    return invalid("{} cannot be sized, since its scheduler is not ours to simulate; use {}", name,
                   graph_file::one_of(known));
  DYNAMO_ASSIGN_OR_RETURN(const auto chosen, graph_file::choice(known)({"--engine", name}));
  return engines[chosen.number];
}

absl::StatusOr<worker_timing> problem::timing_of(const parallel_layout& layout) const {
  auto settings = worker;
  auto& degrees = *settings.mutable_parallel();
  degrees.set_tensor(layout.tensor);
  degrees.set_pipeline(layout.pipeline);
  degrees.set_expert(layout.expert);
  degrees.set_data(layout.data);
  return dynamo::timing_of(settings, model_folder);
}

std::string problem::devices_text(int count) const {
  return fmt::format("{} {} {}{}", count, gpu.name, unit(), count == 1 ? "" : "s");
}

absl::StatusOr<problem> pose(question asked) {
  problem result{.gpus = static_cast<int>(asked.gpus), .slo = asked.slo};
  if (asked.model.empty())
    return invalid("expected --model with a hub name, a folder, a config.json or one of {}",
                   graph_file::one_of(known_model_names()));
  DYNAMO_RETURN_IF_ERROR(choose_engine_and_device(asked, result));
  DYNAMO_RETURN_IF_ERROR(choose_worker_settings(asked, result));
  DYNAMO_RETURN_IF_ERROR(result.engine.is_real ? find_real_model(asked.model, result)
                                               : find_simulated_model(asked.model, result));
  DYNAMO_RETURN_IF_ERROR(describe_load(asked, result));
  const auto block = std::bit_floor(static_cast<unsigned>(result.load.stream_length / blocks_of_a_sequence));
  result.worker.set_block_size(
      std::clamp(static_cast<int>(block), result.engine.least_block, result.engine.most_block));
  result.trace = std::move(asked.trace);
  return result;
}

}  // namespace dynamo::sizing
