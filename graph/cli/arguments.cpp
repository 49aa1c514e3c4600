#include "graph/cli/arguments.hpp"

#include <absl/strings/str_split.h>
#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>

#include "graph/cli/tools.hpp"
#include "graph/file/wording.hpp"

namespace dynamo::cli {
namespace {

using graph_file::is_among;
using graph_file::names;
using graph_file::printable;
using graph_file::quote;

constexpr auto usage = R"(
Usage: dynamo-run GRAPH [in=INPUT] [OPTIONS]
       dynamo-run [in=INPUT] [out=ENGINE] [MODEL] [OPTIONS]
       dynamo-run check GRAPH [--dot | --json] [OPTIONS]
       dynamo-run simulate|size|profile|render|doctor ...   (each has its own --help)
       dynamo-run certs DIR
       dynamo-run schema
       dynamo-run completion bash|zsh|fish

  GRAPH                       A graph file, or the name of a shipped graph
  MODEL                       A Hugging Face name or a folder
  in=http                     Serve OpenAI's API (the default)
  in=text                     Chat in the terminal
  in=stdin                    Answer standard input as one message
  in=batch:FILE               Answer each {"text": ...} line of FILE
  out=ENGINE                  Run a generated graph: native (the default), sim, echo, or with
                              --set decode.urls=URL one of vllm, sglang, trtllm, llamacpp, openai
)";

constexpr auto examples = R"(Examples:
  dynamo-run disaggregated --http-port 8080 --set decode.replicas=4
  dynamo-run in=text HuggingFaceTB/SmolLM2-135M-Instruct
  dynamo-run configs/aggregated.yaml in=batch:prompts.jsonl --max-tokens 100
  dynamo-run check configs/disaggregated.yaml --dot | dot -Tsvg > graph.svg
  dynamo-run simulate configs/sim-h200-llama8b.yaml --rate 40 --isl 4000 --osl 300 --report report.html
  dynamo-run configs/disaggregated.yaml --only decode --discovery etcd://10.0.0.1 --certs certs

Exit codes: 0 success, 2 bad usage or graph, 1 anything else.)";

/// Shows a command's forms in place of CLI11's one line.
struct help_formatter final : CLI::Formatter {
  explicit help_formatter(std::string text) : forms{std::move(text)} {}
  std::string make_usage(const CLI::App* /*app*/, std::string /*name*/) const override { return forms; }

  std::string forms;
};

CLI::Option* add_repeatable(CLI::App& app, const std::string& flag, const std::string& value, const std::string& help) {
  return app.add_option(flag, CLI::callback_t{}, help)->type_name(value)->take_all();
}

void add_value(CLI::App& app, arguments& given, const std::string& flag, const std::string& value,
               const std::string& help) {
  add_repeatable(app, flag, value, help)->each([&given, flag](const std::string& text) {
    given.values[flag] = text;
    given.repeats[flag].push_back(text);
  });
}

void add_graph_overrides(CLI::App& app, arguments& given) {
  add_value(app, given, "--model", "MODEL", "Replace the graph's model");
  add_repeatable(app, "--set", "NODE.KEY=VALUE", "Set a key of a node; may be repeated")
      ->each([&](const std::string& text) { given.sets.push_back(text); });
}

void add_graph_options(CLI::App& app, arguments& given) {
  add_graph_overrides(app, given);
  add_value(app, given, "--http-host", "HOST", "Listen on this address (default 127.0.0.1)");
  add_value(app, given, "--http-port", "PORT", "Listen on this port (default 8000; 0 takes a free one)");
}

void add_cluster_options(CLI::App& app, arguments& given) {
  add_repeatable(app, "--only", "NODE[,NODE]", "Run only these nodes on this host; may be repeated")
      ->each([&](const std::string& text) {
        const std::vector<std::string> nodes = absl::StrSplit(text, ',');
        given.only.insert(given.only.end(), nodes.begin(), nodes.end());
      });
  add_value(app, given, "--discovery", "URL",
            "Find the other hosts through etcd://HOST[:PORT][,...][/PREFIX] or kubernetes://NAME");
  add_value(app, given, "--advertise", "ADDRESS", "Where other hosts reach this one (default: the route to etcd)");
  add_value(app, given, "--certs", "DIR", "Use mutual TLS between nodes, with what 'certs DIR' made");
  add_value(app, given, "--label", "NAME=VALUE", "Say where this host is, as in nvlink=rack7; may be repeated");
  add_value(app, given, "--probe-port", "PORT", "Answer /live and /health for this host on that port");
  app.add_flag_callback("--insecure-plaintext", [&] { given.insecure = true; }, "Go beyond loopback without TLS");
}

void add_tool(CLI::App& app, arguments& given, const tool& what) {
  auto& command = *app.add_subcommand(what.name, what.summary);
  command.formatter(std::make_shared<help_formatter>(what.usage))->footer(what.examples);
  if (what.takes_graph)
    add_graph_overrides(command, given);
  for (const auto& flag : what.flags) {
    if (flag.value.empty())
      command.add_flag_callback(flag.name, [&] { given.values[flag.name]; }, flag.help);
    else
      add_value(command, given, flag.name, flag.value, flag.help);
  }
}

absl::Status unknown_option(const CLI::App& app, const std::string& word) {
  const auto flag = word.substr(0, word.find('='));
  if (const auto* parent = app.get_parent(); parent != nullptr && parent->get_option_no_throw(flag) != nullptr)
    return invalid("the option {} does not go with 'dynamo-run {}'", flag, app.get_name());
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

void define_commands(CLI::App& app, arguments& given) {
  app.formatter(std::make_shared<help_formatter>(usage))->allow_extras();
  app.set_version_flag("--version", fmt::format("dynamo-run {}\n", version()), "Print the version and exit");
  add_graph_options(app, given);
  add_value(app, given, "--max-tokens", "N", "Limit each answer (not for in=http)");
  add_value(app, given, "--temperature", "T", "From 0, the likeliest token, to 2 (default 1; not for in=http)");
  add_value(app, given, "--output", "FILE", "Where in=batch writes (default output.jsonl beside the input)");
  add_cluster_options(app, given);

  auto& check = *app.add_subcommand("check", "Validate a graph and print it, without loading the model");
  add_graph_options(check, given);
  auto* dot = check.add_flag_callback("--dot", [&] { given.format = report_format::dot; }, "Print it for Graphviz");
  check.add_flag_callback("--json", [&] { given.format = report_format::json; }, "Print it as JSON")->excludes(dot);
  app.add_subcommand("certs", "Make the certificates for --certs in the folder DIR");
  for (const auto& each : tools())
    add_tool(app, given, each);
  app.require_subcommand(0, 1);
  app.footer(examples);
}

tool outline_of(const CLI::App& command) {
  tool outline{.name = command.get_name(), .summary = command.get_description()};
  outline.takes_graph = command.get_option_no_throw("--set") != nullptr;
  if (const auto found = std::ranges::find(tools(), outline.name, &tool::name); found != tools().end())
    outline.words = found->words;
  for (const auto* option : command.get_options())
    outline.flags.push_back({option->get_name(), option->get_expected_max() == 0 ? "" : option->get_type_name(),
                             option->get_description()});
  return outline;
}

}  // namespace

std::vector<tool> outline_commands() {
  arguments unused;
  CLI::App app;
  define_commands(app, unused);
  std::vector<tool> outlines{outline_of(app)};
  for (const auto* command : app.get_subcommands({}))
    outlines.push_back(outline_of(*command));
  return outlines;
}

names input_forms() {
  return {"http", "text", "stdin", "batch:FILE"};
}

absl::StatusOr<arguments> sort_arguments(std::span<const std::string> words) {
  arguments given;
  CLI::App app{"Serves a language model through a graph of gateway, router and workers.", "dynamo-run"};
  define_commands(app, given);
  try {
    app.parse(std::vector<std::string>(words.rbegin(), words.rend()));
  } catch (const CLI::CallForHelp&) {
    return arguments{.reply = app.help()};
  } catch (const CLI::CallForVersion& reply) {
    return arguments{.reply = reply.what()};
  } catch (const CLI::ParseError& failure) {
    return invalid("{}; see --help", printable(failure.what()));
  }
  if (app.got_subcommand("check"))
    given.subcommand = command::check;
  if (app.got_subcommand("certs"))
    given.subcommand = command::certificates;
  for (const auto& each : tools())
    if (app.got_subcommand(each.name))
      given.chosen_tool = &each;
  // Positionals are taken from the extras, since CLI11 would read one in brackets as a list.
  auto levels = app.get_subcommands();
  levels.insert(levels.begin(), &app);
  for (const auto* level : levels) {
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

}  // namespace dynamo::cli
