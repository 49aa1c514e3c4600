#include "graph/cli/options.hpp"

#include <absl/strings/numbers.h>
#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>

#include <limits>
#include <map>

#include "graph/file/values.hpp"

namespace dynamo::cli {
namespace {

namespace fs = std::filesystem;
using graph_file::description;
using graph_file::is_among;
using graph_file::names;
using graph_file::printable;
using graph_file::quote;
using graph_file::setting;

constexpr auto usage = R"(
Usage: dynamo-run GRAPH [in=INPUT] [OPTIONS]
       dynamo-run [in=INPUT] [out=ENGINE] [MODEL] [OPTIONS]
       dynamo-run check GRAPH [--dot | --json] [OPTIONS]

  GRAPH                       A graph file
  MODEL                       A Hugging Face name or a folder
  in=http                     Serve OpenAI's API (the default)
  in=text                     Chat in the terminal
  in=stdin                    Answer standard input as one message
  in=batch:FILE               Answer each {"text": ...} line of FILE
  out=native|echo             Run this engine in a generated graph (the default is native)
)";

constexpr auto examples = R"(Examples:
  dynamo-run configs/disaggregated.yaml --http-port 8080 --set decode.replicas=4
  dynamo-run in=text HuggingFaceTB/SmolLM2-135M-Instruct
  dynamo-run configs/aggregated.yaml in=batch:prompts.jsonl --max-tokens 100
  dynamo-run check configs/disaggregated.yaml --dot | dot -Tsvg > graph.svg

Exit codes: 0 success, 2 bad usage or graph, 1 anything else.)";

/// Shows the forms above in place of CLI11's one line.
struct help_formatter final : CLI::Formatter {
  std::string make_usage(const CLI::App* /*app*/, std::string /*name*/) const override { return usage; }
};

/// The command line, sorted but not yet interpreted.
struct arguments {
  std::optional<std::string> reply;  // To --help or --version.
  bool check = false;
  report_format format = report_format::text;
  std::map<std::string, std::string> values;  // By flag, "in" or "out". The last one given counts.
  std::vector<std::string> sets;
  std::vector<std::string> operands;

  const std::string* find(const std::string& name) const {
    const auto found = values.find(name);
    return found == values.end() ? nullptr : &found->second;
  }
};

CLI::Option* add_repeatable(CLI::App& app, const std::string& flag, const std::string& value, const std::string& help) {
  return app.add_option(flag, CLI::callback_t{}, help)->type_name(value)->take_all();
}

void add_value(CLI::App& app, arguments& given, const std::string& flag, const std::string& value,
               const std::string& help) {
  add_repeatable(app, flag, value, help)->each([&given, flag](const std::string& text) { given.values[flag] = text; });
}

void add_graph_options(CLI::App& app, arguments& given) {
  add_value(app, given, "--model", "MODEL", "Replace the graph's model");
  add_value(app, given, "--http-host", "HOST", "Listen on this address (default 127.0.0.1)");
  add_value(app, given, "--http-port", "PORT", "Listen on this port (default 8000; 0 takes a free one)");
  add_repeatable(app, "--set", "NODE.KEY=VALUE", "Set a key of a node; may be repeated")
      ->each([&](const std::string& text) { given.sets.push_back(text); });
}

absl::Status unknown_option(const CLI::App& app, const std::string& word) {
  const auto flag = word.substr(0, word.find('='));
  if (is_among(flag, {"--only", "--discovery"}))
    return graph_file::unsupported("the option " + flag);
  for (const auto* subcommand : app.get_subcommands({})) {
    if (subcommand->get_option_no_throw(flag) != nullptr)
      return invalid("the option {} goes after 'dynamo-run {}'", flag, subcommand->get_name());
  }
  std::vector<std::string> flags;
  for (const auto* option : app.get_options(&CLI::Option::nonpositional))
    flags.push_back(option->get_name());
  const auto near = graph_file::nearest(flag, names(flags.begin(), flags.end()));
  return invalid("unknown option {}; {}", quote(flag), near ? "did you mean " + quote(*near) + "?" : "see --help");
}

absl::StatusOr<arguments> sort_arguments(std::span<const std::string> words) {
  if (!words.empty() && is_among(words.front(), {"simulate", "size", "render", "doctor", "profile"}))
    return graph_file::unsupported("the command " + quote(words.front()));
  arguments given;
  CLI::App app{"Serves a language model through a graph of gateway, router and workers.", "dynamo-run"};
  app.formatter(std::make_shared<help_formatter>())->allow_extras();
  app.set_version_flag("--version", fmt::format("dynamo-run {}\n", version()), "Print the version and exit");
  add_graph_options(app, given);
  add_value(app, given, "--max-tokens", "N", "Limit each answer (not for in=http)");
  add_value(app, given, "--temperature", "T", "From 0, the likeliest token, to 2 (default 1; not for in=http)");
  add_value(app, given, "--output", "FILE", "Where in=batch writes (default output.jsonl beside the input)");

  auto& check = *app.add_subcommand("check", "Validate a graph and print it, without loading the model");
  add_graph_options(check, given);
  auto* dot = check.add_flag_callback("--dot", [&] { given.format = report_format::dot; }, "Print it for Graphviz");
  check.add_flag_callback("--json", [&] { given.format = report_format::json; }, "Print it as JSON")->excludes(dot);
  app.footer(examples);

  try {
    app.parse(std::vector<std::string>(words.rbegin(), words.rend()));
  } catch (const CLI::CallForHelp&) {
    return arguments{.reply = app.help()};
  } catch (const CLI::CallForVersion& reply) {
    return arguments{.reply = reply.what()};
  } catch (const CLI::ParseError& failure) {
    return invalid("{}; see --help", printable(failure.what()));
  }
  given.check = check.parsed();
  // Positionals are taken from the extras, since CLI11 would read one in brackets as a list.
  for (const auto* level : {&app, &check}) {
    for (const auto& word : level->remaining()) {
      if (word.starts_with("in=") || word.starts_with("out="))
        given.values[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
      else if (!word.starts_with('-'))
        given.operands.push_back(word);
      else if (word != "--")
        return unknown_option(*level, word);
    }
  }
  return given;
}

bool names_graph_file(const std::string& word) {
  std::error_code ignored;
  const auto path = graph_file::expand_home(word);
  return is_among(path.extension().string(), {".yaml", ".yml"}) ||
         (!is_among(path.extension().string(), {".gguf", ".safetensors"}) && fs::exists(path, ignored) &&
          !fs::is_directory(path, ignored));
}

/// What is left beside `check`, `in=` and `out=` is one graph file or one model.
absl::Status check_operands(const arguments& given) {
  for (const auto& word : given.operands) {
    if (names_graph_file(word))
      continue;
    if (word.find('=') != std::string::npos && word.find('=') < word.find('/'))
      return invalid("unknown argument {}; expected in=INPUT, out=ENGINE or --set NODE.KEY=VALUE", quote(word));
    if (given.operands.size() > 1 && !given.check && graph_file::nearest(word, {"check"}))
      return invalid("unknown command {}; did you mean 'check'?", quote(word));
  }
  if (given.operands.size() > 1)
    return invalid("expected one graph file or one model, not {} and {}; --model replaces a graph's model",
                   quote(given.operands[0]), quote(given.operands[1]));
  return absl::OkStatus();
}

description generated_graph(const std::string& engine) {
  description graph{.place = "out=" + printable(engine)};
  for (const auto* kind : {"gateway", "router", "decode"})
    graph.nodes.push_back({kind, graph.place, {{"kind", kind, graph.place}}});
  graph.nodes.back().set({"engine", engine, graph.place});
  graph.chains.push_back({"gateway -> router -> decode", graph.place});
  return graph;
}

absl::StatusOr<description> choose_graph(const arguments& given) {
  DYNAMO_RETURN_IF_ERROR(check_operands(given));
  const auto* engine = given.find("out");
  const auto* operand = given.operands.empty() ? nullptr : &given.operands.front();
  if (operand != nullptr && names_graph_file(*operand)) {
    if (engine != nullptr)
      return invalid(
          "out= makes its own graph, so it cannot go with the file {}; name a model by its folder, or use --set "
          "NODE.engine=ENGINE with a graph",
          quote(*operand));
    return graph_file::load_description(*operand);
  }
  if (engine == nullptr && given.find("in") == nullptr) {
    if (operand == nullptr)
      return invalid("expected a graph file, or in= and out=; see --help");
    return invalid("there is no graph file {}; to serve a model of that name, put out=native before it",
                   quote(*operand));
  }
  auto graph = generated_graph(engine != nullptr ? *engine : "native");
  if (operand != nullptr && given.find("--model") != nullptr)
    return invalid("the model is named twice, as {} and by --model", quote(*operand));
  if (operand != nullptr)
    graph.set_model(*operand, "MODEL");
  return graph;
}

/// A graph with no gateway is left for validation to refuse.
void set_on_gateway(description& graph, const setting& value) {
  for (auto& node : graph.nodes) {
    if (const auto* kind = node.find("kind"); kind != nullptr && kind->text == "gateway")
      node.set(value);
  }
}

absl::Status apply_overrides(const arguments& given, description& graph) {
  if (const auto* model = given.find("--model"))
    graph.set_model(*model, "--model");
  for (const auto& text : given.sets) {
    const auto dot = text.find('.');
    const auto equals = text.find('=');
    if (equals == std::string::npos || dot >= equals)
      return invalid("--set takes NODE.KEY=VALUE, such as decode.replicas=2, not {}", quote(text));
    const auto key = text.substr(dot + 1, equals - dot - 1);
    // The place leaves the value out, as it may be a whole template.
    const auto place = "--set " + printable(text.substr(0, equals));
    DYNAMO_RETURN_IF_ERROR(graph.set(text.substr(0, dot), {key, text.substr(equals + 1), place}));
  }
  for (const auto& [flag, key] : {std::pair{"--http-host", "host"}, {"--http-port", "port"}}) {
    if (const auto* text = given.find(flag))
      set_on_gateway(graph, {key, *text, flag});
  }
  if (const auto* input = given.find("in"))
    set_on_gateway(graph, {"http", *input == "http" ? "true" : "false", "in="});
  return absl::OkStatus();
}

absl::Status choose_input(const std::string& input, invocation& result) {
  constexpr std::string_view batch = "batch:";
  if (input == "http") {
    result.what = command::http;
  } else if (input == "text") {
    result.what = command::text;
  } else if (input == "stdin") {
    result.what = command::standard_input;
  } else if (input.starts_with(batch) && input != batch) {
    result.what = command::batch;
    result.batch_input = graph_file::expand_home(input.substr(batch.size()));
  } else {
    return invalid("unknown input {}{}", quote(input),
                   graph_file::suggest(input, {"http", "text", "stdin", "batch:FILE"}));
  }
  return absl::OkStatus();
}

absl::Status read_input_options(const arguments& given, invocation& result) {
  for (const auto* flag : {"--max-tokens", "--temperature"}) {
    if (result.what == command::http && given.find(flag) != nullptr)
      return invalid("{} is for in=text, in=stdin and in=batch; over HTTP each request sets its own", flag);
  }
  if (const auto* text = given.find("--max-tokens")) {
    DYNAMO_ASSIGN_OR_RETURN(const auto tokens,
                            graph_file::count(1, std::numeric_limits<int>::max())({"--max-tokens", *text}));
    result.sampling.max_tokens = static_cast<int>(tokens.number);
  }
  if (const auto* text = given.find("--temperature")) {
    auto& temperature = result.sampling.temperature;
    const bool is_valid = absl::SimpleAtod(*text, &temperature) && temperature >= 0 && temperature <= 2;
    if (!is_valid)
      return invalid("--temperature must be a number from 0 to 2, not {}", quote(*text));
  }
  if (const auto* file = given.find("--output")) {
    if (result.what != command::batch || file->empty())
      return invalid("--output names the file that in=batch:FILE writes");
    result.batch_output = graph_file::expand_home(*file);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<invocation> parse_command_line(std::span<const std::string> words) {
  DYNAMO_ASSIGN_OR_RETURN(const auto given, sort_arguments(words));
  if (given.reply)
    return invocation{.what = command::print, .text = *given.reply};
  invocation result{.format = given.format};
  if (const auto* input = given.find("in"))
    DYNAMO_RETURN_IF_ERROR(choose_input(*input, result));
  DYNAMO_RETURN_IF_ERROR(read_input_options(given, result));
  DYNAMO_ASSIGN_OR_RETURN(result.graph, choose_graph(given));
  DYNAMO_RETURN_IF_ERROR(apply_overrides(given, result.graph));
  if (given.check)
    result.what = command::check;
  return result;
}

}  // namespace dynamo::cli
