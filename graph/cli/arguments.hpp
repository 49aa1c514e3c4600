#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/status.hpp"
#include "graph/cli/options.hpp"
#include "graph/file/wording.hpp"

namespace dynamo::cli {

struct tool;

/// The command line, sorted but not yet interpreted.
struct arguments {
  std::optional<std::string> reply;   ///< To --help or --version.
  std::optional<command> subcommand;  ///< `check` or `certificates`.
  const tool* chosen_tool = nullptr;
  report_format format = report_format::text;
  std::map<std::string, std::string> values;  ///< By flag, "in" or "out". The last one given counts.
  std::vector<std::string> sets;
  std::vector<std::string> only;
  std::map<std::string, std::vector<std::string>> repeats;  ///< By flag, every value that it was given.
  bool insecure = false;
  std::vector<std::string> operands;

  std::vector<std::string> all_of(const std::string& flag) const {
    return repeats.contains(flag) ? repeats.at(flag) : std::vector<std::string>{};
  }

  const std::string* find(const std::string& name) const {
    const auto found = values.find(name);
    return found == values.end() ? nullptr : &found->second;
  }
};

/// Refuses unknown flags and those that lack a value. It reads no file.
absl::StatusOr<arguments> sort_arguments(std::span<const std::string> words);

/// The options of the program itself, whose name is empty, and then of each command. The flags are those that
/// `sort_arguments` takes, and `run` is not set.
std::vector<tool> outline_commands();

/// What `in=` takes.
graph_file::names input_forms();

/// The values of --label, unchecked but for their form.
absl::StatusOr<host_labels> read_labels(const arguments& given);

/// Whether an operand is a graph file, rather than a model.
bool names_graph_file(const std::string& word);

/// The graph that the operands name, with the flags applied.
absl::StatusOr<graph_file::description> read_graph(const arguments& given, const cluster_options& cluster = {});

}  // namespace dynamo::cli
