#include "graph/cli/schema.hpp"

#include "graph/cli/console.hpp"
#include "graph/file/schema.hpp"

namespace dynamo::cli {
namespace {

absl::Status print_graph_schema(const arguments& given) {
  if (!given.operands.empty() || !given.values.empty() || !given.sets.empty())
    return invalid("'schema' takes no arguments");
  return print(graph_file::json_schema());
}

}  // namespace

tool schema_tool() {
  return {.name = "schema",
          .summary = "Print a JSON Schema for graph files",
          .usage = "\nUsage: dynamo-run schema\n",
          .examples = "Example:\n  dynamo-run schema > graph.schema.json",
          .run = print_graph_schema};
}

}  // namespace dynamo::cli
