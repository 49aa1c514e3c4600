// The parts of scripts/gpu-check.sh that run on GPU 0. `--tiny` shrinks the models, for the tests' stand-in.
#include <algorithm>
#include <chrono>
#include <deque>

#include "engine/gpu/checked_gpu.hpp"
#include "engine/model/native_executor.hpp"
#include "engine/step_future.hpp"
#include "gpu/random_model.hpp"
#include "kernels/check/made_up_step.hpp"

namespace dynamo::bench {
namespace {

constexpr int block_size = 16;
constexpr double decode_target = 0.8;
constexpr double prefill_target = 0.6;

/// Each sequence has room for `context` tokens, and gains those from `first` up to `end`.
batch_plan plan_of(int sequences, int context, int first, int end, int top_logprobs = -1) {
  batch_plan plan;
  for (int sequence = 0; sequence < sequences; ++sequence) {
    plan.sequences.push_back(
        {static_cast<int>(plan.tokens.size()), end - first, first, static_cast<int>(plan.block_tables.size())});
    for (int block = 0; block < divide_up(context, block_size); ++block)
      plan.block_tables.push_back(static_cast<block_id>(plan.block_tables.size()));
    for (int position = first; position < end; ++position) {
      plan.tokens.push_back((position * 31 + sequence * 7) % 199);
      plan.positions.push_back(position);
    }
    plan.samples.push_back({.row = static_cast<int>(plan.tokens.size()) - 1, .top_logprobs = top_logprobs});
  }
  return plan;
}

absl::Status check_kernels(const cuda_module& cuda) {
  absl::Status status;
  for (const auto& [name, path, error] : check_gpu(cuda, 0, all_checks(), /*thorough=*/true).findings) {
    fmt::print("{:<42}{:<28}{}\n", name, path,
               error.ok() ? fmt::format("ok, off by {:.2g}", *error) : "FAILED: " + message_of(error.status()));
    status.Update(error.status());
  }
  return status;
}

/// The 20 highest logprobs after three prompts, and after each of five more tokens.
absl::StatusOr<std::vector<sample_result>> run_model(const std::string& config, std::optional<gpu_share> gpu,
                                                     int prompt) {
  const executor_options options{
      .kv_cache_bytes = 16 << 20, .max_step_tokens = 3 * prompt, .max_step_sequences = 4, .gpu = gpu};
  DYNAMO_ASSIGN_OR_RETURN(const auto packer, make_packer(options));
  DYNAMO_ASSIGN_OR_RETURN(const auto weights, make_random_model(config, *packer));
  DYNAMO_ASSIGN_OR_RETURN(const auto device, make_native_executor(weights, options, {}));
  std::vector<sample_result> all;
  for (int first = 0, end = prompt; end <= prompt + 5; first = end++) {
    DYNAMO_ASSIGN_OR_RETURN(const auto some,
                            launch_step(*device, plan_of(3, prompt + 5, first, end, max_top_logprobs)).get());
    all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}

absl::Status compare_models(bool is_tiny) {
  const std::string deepseek = R"("model_type": "deepseek_v3", "first_k_dense_replace": 1, "moe_intermediate_size": 128,
    "n_routed_experts": 16, "num_experts_per_tok": 4, "n_group": 4, "topk_group": 2, "q_lora_rank": 128)";
  const std::tuple<const char*, std::string, float> families[] = {
      {"Llama", R"("model_type": "llama", "head_dim": 128)", 0.1F},
      {"Qwen3-MoE", R"("model_type": "qwen3_moe", "head_dim": 64, "num_experts": 16, "moe_intermediate_size": 64)",
       0.1F},
      {"Mixtral", R"("model_type": "mixtral")", 0.1F},
      {"DeepSeek-V3", deepseek, 0.1F},
      {"DeepSeek-V3 in f8",
       deepseek + R"(, "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]})", 0.6F}};
  absl::Status status;
  for (const auto& [name, keys, tolerance] : families) {
    const auto config =
        fmt::format(R"({{{0}, "vocab_size": 200, "hidden_size": {1}, "intermediate_size": {1}, "num_hidden_layers": 2,
      "num_attention_heads": {2}, "num_key_value_heads": 1}})",
                    keys, is_tiny ? 128 : 512, is_tiny ? 1 : 8);
    const int prompt = is_tiny ? 3 : 150;
    DYNAMO_ASSIGN_OR_RETURN(const auto expected, run_model(config, std::nullopt, prompt));
    DYNAMO_ASSIGN_OR_RETURN(const auto actual, run_model(config, gpu_share{}, prompt));
    std::vector<float> errors(expected.size());
    for (std::size_t row = 0; row < errors.size(); ++row) {
      const auto& theirs = expected[row].alternatives;
      for (const auto& ours : actual[row].alternatives)
        errors[row] = std::max(
            errors[row],
            std::abs(ours.logprob -
                     std::ranges::find(theirs.begin(), theirs.end() - 1, ours.token, &token_logprob::token)->logprob));
    }
    // Rounding may tip the choice of an expert for a token or two.
    std::ranges::sort(errors);
    const float median = errors[errors.size() / 2];
    fmt::print("{:<20}logprobs differ from the CPU's by {:.3f} at the median and {:.3f} at worst{}\n", name, median,
               errors.back(), median <= tolerance ? "" : ": FAILED");
    if (!(median <= tolerance))
      status = absl::DataLossError("a model differs from the CPU's");
  }
  return status;
}

/// The best of three rounds, for one call.
absl::StatusOr<double> best_seconds(int calls, const std::function<absl::Status()>& round) {
  double best = INFINITY;
  for (int rounds = 0; rounds < 3; ++rounds) {
    const auto began = std::chrono::steady_clock::now();
    DYNAMO_RETURN_IF_ERROR(round());
    best = std::min(best, to_seconds(std::chrono::steady_clock::now() - began) / calls);
  }
  return best;
}

/// Of cuBLASLt on square matrices of random bf16, in operations a second.
absl::StatusOr<double> measure_matrix_rate(const cuda_module& cuda, int size, int calls) {
  DYNAMO_ASSIGN_OR_RETURN(const auto device, cuda.make_backend(0, {}));
  trial run{*device};
  const auto* weights = run.matrix({dtype::bf16, size, size});
  auto* in = run.rows(size, size);
  auto* out = run.rows(size, size);
  run.note(device->reserve(limits_for_rows(size, 1)));
  DYNAMO_RETURN_IF_ERROR(run.status());
  auto step = made_up_step::of_rows(size);
  device->begin_step(step.inputs());
  run.fill(*in, size, size);
  const auto round = [&] {
    for (int call = 0; call < calls; ++call)
      device->linear(row_set::all, *in, *weights, nullptr, *out);
    return finish_operations(*device);
  };
  DYNAMO_ASSIGN_OR_RETURN(const double seconds, best_seconds(calls, round));
  return 2.0 * size * size * size / seconds;
}

/// With two steps in flight, as a worker has them.
absl::StatusOr<double> time_steps(executor& device, const batch_plan& plan, int steps) {
  return best_seconds(steps, [&] {
    absl::Status status;
    std::deque<step_future> in_flight;
    for (int launched = 0; launched < steps || !in_flight.empty(); in_flight.pop_front()) {
      for (; launched < steps && in_flight.size() < 2; ++launched)
        in_flight.push_back(launch_step(device, plan));
      status.Update(in_flight.front().get().status());
    }
    return status;
  });
}

absl::Status measure_speed(const cuda_module& cuda, bool is_tiny) {
  const int context = is_tiny ? 16 : 1024;
  const int prompt = 4 * context;
  const int batch = is_tiny ? 2 : 32;
  DYNAMO_ASSIGN_OR_RETURN(const double bandwidth, cuda.measure_bandwidth(0));
  DYNAMO_ASSIGN_OR_RETURN(const double matrix_rate, measure_matrix_rate(cuda, is_tiny ? 32 : 8192, is_tiny ? 1 : 50));
  fmt::print("The card copies {:.0f} GB/s, and multiplies at {:.0f} TFLOP/s in bf16.\n", bandwidth / 1e9,
             matrix_rate / 1e12);

  const auto shape =
      is_tiny ? R"("vocab_size": 200, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1)"
              : R"("vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32)";
  DYNAMO_ASSIGN_OR_RETURN(const auto weights,
                          make_random_model(fmt::format(R"({{"model_type": "llama", "num_attention_heads": 32,
    "num_key_value_heads": 8, "max_position_embeddings": 8192, "rope_theta": 500000, {}}})",
                                                        shape),
                                            *cuda.make_packer()));
  const auto& config = weights.config();
  const std::uint64_t token_bytes = std::uint64_t{4} * config.layers * config.kv_heads * config.head_size;
  const executor_options options{.kv_cache_bytes = token_bytes * std::max(batch * context, prompt),
                                 .max_step_tokens = prompt,
                                 .max_step_sequences = batch,
                                 .gpu = gpu_share{}};
  DYNAMO_ASSIGN_OR_RETURN(const auto device, make_native_executor(weights, options, {}));
  const auto report = [](const std::string& what, double seconds, double least, const char* limit, double target) {
    fmt::print("{:<48}{:>8.2f} ms, {:.0f}% of the {} (target {:.0f}%: {})\n", what, 1000 * seconds,
               100 * least / seconds, limit, 100 * target, least / seconds >= target ? "met" : "MISSED");
  };

  // Only what is really computed counts: the last layer stops at its KV for all rows but the sampled one.
  const double table = 1.0 * config.vocab_size * config.hidden_size;
  const double layer = (static_cast<double>(weights.image().payload.size()) / 2 - 2 * table) / config.layers;
  const double qkv = 1.0 * config.hidden_size * (config.heads + 2 * config.kv_heads) * config.head_size;
  const double operations =
      2.0 * prompt * ((config.layers - 1) * (layer + 1.0 * prompt * config.heads * config.head_size) + qkv);
  DYNAMO_ASSIGN_OR_RETURN(const double prefill, time_steps(*device, plan_of(1, prompt, 0, prompt), is_tiny ? 1 : 4));
  report(fmt::format("Prefill of {} tokens", prompt), prefill, operations / matrix_rate, "matrix rate", prefill_target);
  for (const auto& [streams, top_p] : {std::pair{1, 1.0F}, {batch, 1.0F}, {batch, 0.9F}}) {
    auto plan = plan_of(streams, context, context - 1, context);
    for (auto& sample : plan.samples)
      sample = {.row = sample.row, .temperature = top_p < 1 ? 1.0F : 0, .top_p = top_p};
    const double bytes = 2 * (config.layers * layer + table) + static_cast<double>(token_bytes) * streams * context;
    DYNAMO_ASSIGN_OR_RETURN(const double step, time_steps(*device, plan, is_tiny ? 2 : 50));
    report(fmt::format("Decode step of {} at a context of {}{}", streams, context, top_p < 1 ? ", top-p" : ""), step,
           bytes / bandwidth, "bandwidth limit", decode_target);
  }
  return absl::OkStatus();
}

absl::Status run_part(std::span<char*> arguments) {
  const std::string_view part = arguments.empty() ? "" : arguments[0];
  const bool is_tiny = arguments.size() == 2 && std::string_view{arguments[1]} == "--tiny";
  if ((part != "kernels" && part != "models" && part != "speed") || arguments.size() > (is_tiny ? 2U : 1U))
    return invalid("usage: gpu_bench kernels|models|speed [--tiny]");
  DYNAMO_ASSIGN_OR_RETURN(const auto* cuda, module_for(0));
  fmt::print("{}; {}\n", find_cuda()->gpus.front().name, cuda->versions());
  if (part == "kernels")
    return check_kernels(*cuda);
  return part == "models" ? compare_models(is_tiny) : measure_speed(*cuda, is_tiny);
}

}  // namespace
}  // namespace dynamo::bench

int main(int count, char** arguments) {
  const auto status = dynamo::bench::run_part(std::span{arguments, static_cast<std::size_t>(count)}.subspan(1));
  if (!status.ok())
    fmt::print(stderr, "{}\n", dynamo::message_of(status));
  return status.ok() ? 0 : 1;
}
