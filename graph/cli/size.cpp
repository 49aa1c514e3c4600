#include "graph/cli/size.hpp"

#include <cmath>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/json.hpp"
#include "graph/cli/console.hpp"
#include "graph/cli/tool_support.hpp"
#include "graph/file/values.hpp"
#include "graph/report/sizing.hpp"
#include "graph/sim/trace_file.hpp"
#include "graph/size/graph_text.hpp"

namespace dynamo::cli {
namespace {

namespace fs = std::filesystem;

constexpr auto size_usage = R"(
Usage: dynamo-run size --model M --gpu GPU --gpus N --isl I --osl O --ttft T --itl L [OPTIONS]
       dynamo-run size --model M --gpu GPU --gpus N --trace FILE --ttft T --itl L [OPTIONS]
)";

constexpr auto size_examples = R"(Examples:
  dynamo-run size --model Qwen3-32B --gpu h200 --gpus 8 --isl 4000 --osl 500 --ttft 600ms --itl 20ms
  dynamo-run size --model DeepSeek-R1 --gpu gb200 --gpus 72 --output r1.yaml --report r1.html
  dynamo-run size --model Llama-3.1-8B --gpu h100 --gpus 4 --trace trace.jsonl --ttft 2s --itl 50ms --json
  dynamo-run size --model HuggingFaceTB/SmolLM2-135M-Instruct --profile cpu.json --gpus 2 --isl 300 --osl 100)";

constexpr std::uint32_t most_gpus = 4096;

/// In milliseconds, which is also what a bare number counts.
absl::StatusOr<std::uint64_t> read_target(const arguments& given, const std::string& flag,
                                          const std::string& fallback) {
  auto text = given.find(flag) != nullptr ? *given.find(flag) : fallback;
  if (!text.empty() && text.find_first_not_of("0123456789.") == std::string::npos)
    text += "ms";
  DYNAMO_ASSIGN_OR_RETURN(const auto target, graph_file::duration("1ms", "24h")({flag, text}));
  return target.number;
}

absl::StatusOr<sizing::question> read_question(const arguments& given) {
  if (!given.operands.empty() || given.find("in") != nullptr || given.find("out") != nullptr)
    return invalid("'size' takes only options; name the model with --model and the graph to write with --output");
  sizing::question asked;
  for (const auto& [flag, value] : {std::pair{"--model", &asked.model},
                                    {"--gpu", &asked.gpu},
                                    {"--engine", &asked.engine},
                                    {"--profile", &asked.profile},
                                    {"--weight-dtype", &asked.weight_dtype},
                                    {"--kv-dtype", &asked.kv_dtype}}) {
    if (const auto* text = given.find(flag)) {
      if (text->empty())
        return invalid("the value of {} is empty", flag);
      *value = *text;
    }
  }
  flag_reader flags{given};
  double slowdown = 0;
  flags.count("--gpus", 1, most_gpus, asked.gpus);
  flags.count("--isl", 1, sim::max_trace_tokens, asked.input_tokens);
  flags.count("--osl", 1, sim::max_trace_tokens, asked.output_tokens);
  flags.number("--ttft-slowdown", 1, 1e6, slowdown);
  DYNAMO_RETURN_IF_ERROR(flags.status());
  DYNAMO_ASSIGN_OR_RETURN(const auto ttft, read_target(given, "--ttft", "2s"));
  DYNAMO_ASSIGN_OR_RETURN(const auto itl, read_target(given, "--itl", "30ms"));
  asked.slo.set_ttft_ms(ttft);
  asked.slo.set_ttft_slowdown(slowdown);
  asked.slo.set_itl_ms(itl);
  if (const auto* text = given.find("--kv-cache")) {
    DYNAMO_ASSIGN_OR_RETURN(const auto size, graph_file::size("1KiB", "16TiB")({"--kv-cache", *text}));
    asked.kv_cache_bytes = size.number;
  }
  if (flags.has("--trace")) {
    DYNAMO_ASSIGN_OR_RETURN(asked.trace, read_load(given));
  }
  return asked;
}

struct output_files {
  fs::path graph;
  std::optional<fs::path> page;
};

/// The graph goes where --output says, or else to a name that nothing has yet.
absl::StatusOr<output_files> choose_output_files(arguments given) {
  std::error_code ignored;
  for (int number = 1; given.find("--output") == nullptr; ++number) {
    const auto name = number == 1 ? "sized.yaml" : fmt::format("sized-{}.yaml", number);
    if (!fs::exists(fs::symlink_status(name, ignored)))
      given.values["--output"] = name;
  }
  for (const auto* flag : {"--model", "--profile"}) {
    if (const auto* input = given.find(flag))
      given.operands.insert(given.operands.end(), {*input, *input + "/config.json"});
  }
  DYNAMO_ASSIGN_OR_RETURN(const auto graph, choose_output_file(given, "--output"));
  output_files files{.graph = graph.value_or("")};
  DYNAMO_ASSIGN_OR_RETURN(files.page, choose_output_file(given, "--report"));
  const auto full = [&](const fs::path& path) { return fs::weakly_canonical(fs::absolute(path, ignored), ignored); };
  if (files.page && full(*files.page) == full(files.graph))
    return invalid("--report and the graph would both be written to {}", files.graph.string());
  return files;
}

absl::Status answer_question(const arguments& given) {
  DYNAMO_ASSIGN_OR_RETURN(auto asked, read_question(given));
  DYNAMO_ASSIGN_OR_RETURN(const auto files, choose_output_files(given));
  DYNAMO_ASSIGN_OR_RETURN(const auto problem, sizing::pose(std::move(asked)));
  report::sizing_answer answer{
      .given = problem, .trace_file = problem.trace ? *given.find("--trace") : "", .graph_file = files.graph.string()};
  DYNAMO_ASSIGN_OR_RETURN(answer.found, sizing::survey_plans(problem));
  silence_log();
  {
    progress_line progress;
    DYNAMO_ASSIGN_OR_RETURN(
        answer.trials, sizing::run_trials(problem, answer.found, std::bind_front(&progress_line::show, &progress)));
  }
  const auto graph = report::as_graph(answer);
  DYNAMO_RETURN_IF_ERROR(sizing::read_back(problem, graph, answer.trials.front().candidate.what).status());
  DYNAMO_RETURN_IF_ERROR(write_output_file(files.graph, graph));
  auto status = files.page ? write_output_file(*files.page, report::as_html(answer)) : absl::OkStatus();
  status.Update(print(given.find("--json") != nullptr ? report::as_json(answer) : report::as_text(answer)));
  return status;
}

absl::Status run_size(const arguments& given) {
  auto status = answer_question(given);
  if (given.find("--json") != nullptr && (absl::IsResourceExhausted(status) || absl::IsOutOfRange(status)))
    status.Update(print(dump_json({{"simulated", true}, {"fits", false}, {"reason", message_of(status)}}) + "\n"));
  return status;
}

}  // namespace

tool size_tool() {
  return {
      .name = "size",
      .summary = "Find the layout that serves most within latency targets, and write its graph",
      .usage = size_usage,
      .examples = size_examples,
      .flags = {{"--model", "MODEL", "A built-in name, a Hugging Face name, a folder or a config.json"},
                {"--gpu", "GPU", "a100, h100, h200, b200, gb200 or cpu"},
                {"--gpus", "N", "The most GPUs to use, or workers on a CPU (default 8)"},
                {"--isl", "N", "Prompt tokens (default 4000)"},
                {"--osl", "N", "Output tokens (default 1000)"},
                {"--trace", "FILE", "Size for this trace in place of --isl and --osl"},
                {"--ttft", "TIME", "The target for the first token; a bare number is ms (default 2s)"},
                {"--ttft-slowdown", "X", "Allow a prompt X times its unloaded time, if that is more"},
                {"--itl", "TIME", "The target for the mean time between tokens (default 30ms)"},
                {"--engine", "ENGINE", "What runs the graph: sim (default for a GPU) or native (default for a CPU)"},
                {"--profile", "FILE", "Time each worker by what 'dynamo-run profile' measured"},
                {"--weight-dtype", "TYPE", "bf16, fp8 or fp4 (default: the model's)"},
                {"--kv-dtype", "TYPE", "f16 (the default), f32 or fp8"},
                {"--kv-cache", "SIZE", "The KV pool of each worker on a CPU (default 2GiB)"},
                {"--output", "FILE", "Write the graph here (default: sized.yaml, or the next free name)"},
                {"--report", "FILE", "Write a page with the Pareto frontier, as HTML"},
                {"--json", "", "Print the result as JSON"}},
      .run = run_size};
}

}  // namespace dynamo::cli
