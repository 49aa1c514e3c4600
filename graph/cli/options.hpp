#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "base/status.hpp"
#include "dynamo/dynamo.hpp"
#include "graph/discovery/network.hpp"
#include "graph/file/description.hpp"

namespace dynamo::cli {

enum class command : std::uint8_t { print, check, certificates, tool, http, text, standard_input, batch };

enum class report_format : std::uint8_t { text, dot, json };

/// What a command line asks for.
struct invocation {
  command what = command::http;
  std::string text;  ///< The help or the version, for `print`.
  std::function<absl::Status()> run_tool;
  graph_file::description graph;  ///< With the flags applied, and not yet validated.
  /// Reads the graph file as it is now and applies the flags. Empty for a generated graph.
  std::function<absl::StatusOr<graph_file::description>()> read_again;
  cluster_options cluster;  ///< The names in `only` are nodes of `graph`; `choose_network` checks the rest.
  report_format format = report_format::text;
  request sampling;  ///< For the inputs other than HTTP.
  std::filesystem::path batch_input;
  std::optional<std::filesystem::path> batch_output;
};

/// Takes the arguments after the program's name, and reads the graph file that they name.
absl::StatusOr<invocation> parse_command_line(std::span<const std::string> words);

}  // namespace dynamo::cli
