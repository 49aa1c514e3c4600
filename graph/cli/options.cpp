#include "graph/cli/options.hpp"

#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <limits>

#include "graph/cli/arguments.hpp"
#include "graph/cli/shipped_graphs.hpp"
#include "graph/cli/tools.hpp"
#include "graph/file/values.hpp"

namespace dynamo::cli {
namespace {

namespace fs = std::filesystem;
using graph_file::description;
using graph_file::is_among;
using graph_file::printable;
using graph_file::quote;

/// What is left beside `check`, `in=` and `out=` is one graph file or one model.
absl::Status check_operands(const arguments& given) {
  graph_file::names commands{"check", "certs"};
  for (const auto& each : tools())
    commands.push_back(each.name);
  for (const auto& word : given.operands) {
    if (names_graph_file(word))
      continue;
    if (word.find('=') != std::string::npos && word.find('=') < word.find('/'))
      return invalid("unknown argument {}; expected in=INPUT, out=ENGINE or --set NODE.KEY=VALUE", quote(word));
    if (const auto near = graph_file::nearest(word, commands); near && given.operands.size() > 1 && !given.subcommand)
      return invalid("unknown command {}; did you mean {}?", quote(word), quote(*near));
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

std::string shipped_graphs_clause() {
  const auto shipped = shipped_graph_names();
  return shipped.empty() ? "" : ", and the shipped graphs are " + printable(absl::StrJoin(shipped, ", "));
}

/// Puts a shipped graph's file in place of its name, unless that names something here or `out=` makes it a model.
void expand_shipped_name(arguments& given) {
  const bool takes_graph =
      given.chosen_tool != nullptr ? given.chosen_tool->takes_graph : given.subcommand != command::certificates;
  if (!takes_graph || given.operands.size() != 1 || given.find("out") != nullptr)
    return;
  auto& word = given.operands.front();
  if (std::error_code ignored; fs::exists(fs::symlink_status(word, ignored)))
    return;
  if (const auto file = find_shipped_graph(word))
    word = file->string();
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
    return invalid("there is no graph file {}{}; to serve a model of that name, put out=native before it",
                   quote(*operand), shipped_graphs_clause());
  }
  auto graph = generated_graph(engine != nullptr ? *engine : "native");
  if (operand != nullptr && given.find("--model") != nullptr)
    return invalid("the model is named twice, as {} and by --model", quote(*operand));
  if (operand != nullptr)
    graph.set_model(*operand, "MODEL");
  return graph;
}

/// The first that runs on this host, or null.
graph_file::node_description* local_gateway(description& graph, const cluster_options& cluster) {
  const auto found = std::ranges::find_if(graph.nodes, [&](const auto& node) {
    const auto* kind = node.find("kind");
    return kind != nullptr && kind->text == "gateway" && cluster.runs(node.name);
  });
  return found == graph.nodes.end() ? nullptr : &*found;
}

/// A host without a gateway ignores the flags for HTTP, so that every host can be given the same ones.
absl::Status set_up_gateway(const arguments& given, const cluster_options& cluster, description& graph) {
  auto* gateway = local_gateway(graph, cluster);
  const auto* input = given.find("in");
  if (gateway == nullptr) {
    if (input != nullptr && *input != "http" && !cluster.only.empty())
      return invalid("in={} needs a gateway on this host, and --only names none", printable(*input));
    return absl::OkStatus();
  }
  for (const auto& [flag, key] : {std::pair{"--http-host", "host"}, {"--http-port", "port"}}) {
    if (const auto* text = given.find(flag))
      gateway->set({key, *text, flag});
  }
  if (input != nullptr)
    gateway->set({"http", *input == "http" ? "true" : "false", "in="});
  return absl::OkStatus();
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
  return absl::OkStatus();
}

absl::StatusOr<cluster_options> read_cluster_options(const arguments& given) {
  cluster_options result{.only = given.only, .insecure = given.insecure};
  for (const auto& [flag, value] : {std::pair{"--discovery", &result.discovery},
                                    {"--advertise", &result.advertise},
                                    {"--certs", &result.certificates}}) {
    const auto* text = given.find(flag);
    if (text == nullptr)
      continue;
    // An unset shell variable must not pass for a flag that was left out.
    if (text->empty())
      return invalid("the value of {} is empty", flag);
    *value = *text;
  }
  DYNAMO_ASSIGN_OR_RETURN(result.labels, read_labels(given));
  if (const auto* text = given.find("--probe-port")) {
    DYNAMO_ASSIGN_OR_RETURN(const auto port, graph_file::count(1, 65535)({"--probe-port", *text}));
    result.probe_port = static_cast<std::uint16_t>(port.number);
  }
  result.certificates = graph_file::expand_home(result.certificates).string();
  return result;
}

absl::StatusOr<invocation> certificates_invocation(const arguments& given) {
  if (given.operands.size() != 1 || given.operands.front().empty() || !given.values.empty())
    return invalid("'certs' takes one folder and nothing else, as in: dynamo-run certs DIR");
  return invocation{.what = command::certificates,
                    .cluster = {.certificates = graph_file::expand_home(given.operands.front()).string()}};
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
    return invalid("unknown input {}{}", quote(input), graph_file::suggest(input, input_forms()));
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

absl::StatusOr<host_labels> read_labels(const arguments& given) {
  host_labels labels;
  for (const auto& text : given.all_of("--label")) {
    const auto equals = text.find('=');
    if (equals == std::string::npos)
      return invalid("--label takes NAME=VALUE, not {}", quote(text));
    labels[text.substr(0, equals)] = text.substr(equals + 1);
  }
  return labels;
}

bool names_graph_file(const std::string& word) {
  std::error_code ignored;
  const auto path = graph_file::expand_home(word);
  return is_among(path.extension().string(), {".yaml", ".yml"}) ||
         (!is_among(path.extension().string(), {".gguf", ".safetensors"}) && fs::exists(path, ignored) &&
          !fs::is_directory(path, ignored));
}

absl::StatusOr<description> read_graph(const arguments& given, const cluster_options& cluster) {
  DYNAMO_ASSIGN_OR_RETURN(auto graph, choose_graph(given));
  DYNAMO_RETURN_IF_ERROR(apply_overrides(given, graph));
  for (const auto& node : cluster.only)
    DYNAMO_RETURN_IF_ERROR(graph_file::located("--only", graph.index_of(node).status()));
  DYNAMO_RETURN_IF_ERROR(set_up_gateway(given, cluster, graph));
  return graph;
}

absl::StatusOr<invocation> parse_command_line(std::span<const std::string> words) {
  DYNAMO_ASSIGN_OR_RETURN(auto given, sort_arguments(words));
  if (given.reply)
    return invocation{.what = command::print, .text = *given.reply};
  expand_shipped_name(given);
  if (given.chosen_tool != nullptr)
    return invocation{.what = command::tool, .run_tool = [given] { return given.chosen_tool->run(given); }};
  if (given.subcommand == command::certificates)
    return certificates_invocation(given);
  invocation result{.format = given.format};
  if (const auto* input = given.find("in"))
    DYNAMO_RETURN_IF_ERROR(choose_input(*input, result));
  DYNAMO_RETURN_IF_ERROR(read_input_options(given, result));
  DYNAMO_ASSIGN_OR_RETURN(result.cluster, read_cluster_options(given));
  DYNAMO_ASSIGN_OR_RETURN(result.graph, read_graph(given, result.cluster));
  if (!given.operands.empty() && names_graph_file(given.operands.front()))
    result.read_again = [given, cluster = result.cluster] { return read_graph(given, cluster); };
  result.what = given.subcommand.value_or(result.what);
  return result;
}

}  // namespace dynamo::cli
