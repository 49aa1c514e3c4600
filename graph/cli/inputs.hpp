/// The values of `in=`. Each checks its input, starts the graph and runs to its end. A start that fails throws `error`.
/// In the status, kInvalidArgument means bad usage.
#pragma once

#include "base/status.hpp"
#include "graph/cli/options.hpp"
#include "graph/file/validate.hpp"

namespace dynamo::cli {

absl::Status serve_http(const invocation& call, const graph_file::resolved_graph& graph);
absl::Status chat(const invocation& call, const graph_file::resolved_graph& graph);
absl::Status answer_standard_input(const invocation& call, const graph_file::resolved_graph& graph);
absl::Status run_batch(const invocation& call, const graph_file::resolved_graph& graph);

}  // namespace dynamo::cli
