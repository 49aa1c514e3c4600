#include <algorithm>
#include <vector>

#include "dynamo/dynamo.hpp"
#include "graph/cli/console.hpp"
#include "graph/cli/inputs.hpp"
#include "graph/cli/options.hpp"
#include "graph/cli/report.hpp"
#include "graph/supervisor/replica.hpp"
#include "transport/certificates.hpp"

namespace dynamo {
namespace cli {
namespace {

constexpr int exit_failure = 1;
constexpr int exit_usage = 2;

absl::Status print_report(const graph_file::resolved_graph& graph, report_format format) {
  if (format == report_format::dot)
    return print(graph_as_dot(graph));
  if (format == report_format::json)
    return print(graph_as_json(graph));
  return print(graph_as_text(graph) + "The graph is valid.\n");
}

absl::Status write_certificates(const std::string& folder) {
  DYNAMO_RETURN_IF_ERROR(make_certificates(folder));
  return print(
      fmt::format("Wrote {}, {} and {} in {}\nCopy the folder to each host and name it with --certs. Keep {} secret.\n",
                  authority_file, certificate_file, key_file, folder, key_file));
}

absl::Status run(const invocation& call) {
  if (call.what == command::print)
    return print(call.text);
  if (call.what == command::tool)
    return call.run_tool();
  if (call.what == command::certificates)
    return write_certificates(call.cluster.certificates);
  DYNAMO_ASSIGN_OR_RETURN(const auto graph, graph_file::validate(call.graph));
  switch (call.what) {
    case command::http:
      raise_descriptor_limit();
      return serve_http(call, graph);
    case command::text:
      return chat(call, graph);
    case command::standard_input:
      return answer_standard_input(call, graph);
    case command::batch:
      return run_batch(call, graph);
    default:
      return print_report(graph, call.format);
  }
}

int fail(std::string_view sentence, bool is_usage) {
  tell(sentence);
  return is_usage ? exit_usage : exit_failure;
}

}  // namespace
}  // namespace cli

int run_command_line(int argc, char** argv) {
  try {
    init(argc, argv);
    const auto call = cli::parse_command_line(std::vector<std::string>(argv + std::min(argc, 1), argv + argc));
    if (!call.ok())
      return cli::fail(message_of(call.status()), true);
    const auto status = cli::run(*call);
    return status.ok() ? 0 : cli::fail(message_of(status), absl::IsInvalidArgument(status));
  } catch (const error& failure) {
    return cli::fail(failure.what(), failure.kind() == error_kind::bad_graph);
  } catch (const std::exception& failure) {
    return cli::fail(failure.what(), false);
  }
}

}  // namespace dynamo
