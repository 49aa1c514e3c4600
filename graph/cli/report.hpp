/// What `check` and start-up print.
#pragma once

#include <string>
#include <string_view>

#include "graph/file/validate.hpp"

namespace dynamo::cli {

/// For people: a line for each model and node, and the edges.
std::string graph_as_text(const graph_file::resolved_graph& graph);

std::string graph_as_dot(const graph_file::resolved_graph& graph);

/// One line, with every key of every node.
std::string graph_as_json(const graph_file::resolved_graph& graph);

/// A chat request, or else a completion, for a POSIX shell.
std::string curl_line(std::string_view url, std::string_view served_name, bool chat);
std::string job_curl_line(std::string_view url, const graph_file::resolved_graph& graph);

}  // namespace dynamo::cli
