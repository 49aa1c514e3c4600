#include "graph/cli/inputs.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "graph/cli/batch_file.hpp"
#include "graph/cli/console.hpp"
#include "graph/cli/report.hpp"
#include "graph/cli/session.hpp"
#include "text/utf8.hpp"

namespace dynamo::cli {
namespace {

/// Each entry in flight has a thread.
constexpr std::size_t max_batch_concurrency = 256;

bool is_blank(std::string_view text) {
  return text.find_first_not_of(" \t\r\n") == std::string_view::npos;
}

request single_message(request sampling, std::string text) {
  sampling.messages = {{"user", std::move(text)}};
  return sampling;
}

/// Streams the answer to standard output and ends its line. Fails only if it cannot be written.
absl::StatusOr<answer> ask_aloud(session& running, const request& what) {
  absl::Status written;
  auto result = running.ask(what, [&](std::string_view text) {
    written = print(text);
    return written.ok();
  });
  DYNAMO_RETURN_IF_ERROR(written);
  if (!result.error || !result.text.empty())
    DYNAMO_RETURN_IF_ERROR(print("\n"));
  return result;
}

/// The first on this host. The command line has refused an input other than HTTP that has none.
const pb::GatewaySettings* local_gateway(const invocation& call, const graph_file::resolved_graph& graph) {
  const auto found = std::ranges::find_if(graph.nodes, [&](const graph_file::resolved_node& node) {
    return node.is_gateway() && call.cluster.runs(node.spec.name());
  });
  return found == graph.nodes.end() ? nullptr : &found->spec.gateway();
}

/// Enough requests to fill every decode worker's batch, within the gateway's limit.
std::size_t concurrency_of(const graph_file::resolved_graph& graph, const pb::GatewaySettings& gateway) {
  std::size_t slots = 0;
  for (const auto& node : graph.nodes) {
    if (node.spec.role() == pb::DECODE && node.spec.model() == graph.models.front().key())
      slots += std::size_t{node.spec.replicas()} * node.spec.worker().max_batch();
  }
  return std::min({std::max<std::size_t>(slots, 1), std::size_t{gateway.max_sequences()}, max_batch_concurrency});
}

/// Hands the entries to threads in order. After a stop, those that are left are written as interrupted.
class batch_run {
public:
  batch_run(session& running, const request& sampling, const std::vector<batch_entry>& entries, batch_output& output)
      : session_{running}, sampling_{sampling}, entries_{entries}, output_{output} {}

  /// The number of entries with a response.
  absl::StatusOr<std::size_t> run(std::size_t concurrency) {
    std::vector<std::jthread> threads(std::min(concurrency, entries_.size()));
    for (auto& thread : threads)
      thread = std::jthread{[this] { work(); }};
    threads.clear();
    DYNAMO_RETURN_IF_ERROR(written_);
    return answered_;
  }

private:
  void work() {
    for (auto index = next_++; index < entries_.size(); index = next_++) {
      const auto& entry = entries_[index];
      const auto result = session_.stopping() ? answer{} : session_.ask(single_message(sampling_, entry.text));
      auto line = result_line(entry, result);
      const std::scoped_lock lock{mutex_};
      answered_ += result.finish ? 1 : 0;
      written_.Update(output_.add(index, std::move(line)));
      if (!written_.ok())
        return;
    }
  }

  session& session_;
  const request& sampling_;
  const std::vector<batch_entry>& entries_;
  std::atomic<std::size_t> next_ = 0;
  std::mutex mutex_;  // Guards what follows.
  batch_output& output_;
  absl::Status written_;
  std::size_t answered_ = 0;
};

}  // namespace

absl::Status serve_http(const invocation& call, const graph_file::resolved_graph& graph) {
  const auto* gateway = local_gateway(call, graph);
  if (gateway != nullptr && !gateway->http())
    return invalid("the gateway has 'http: false', so nothing could reach it; choose an input with in=");
  const session running{call, on_interrupt::stop};
  const auto greeting = gateway == nullptr
                            ? fmt::format("Running {}\n", fmt::join(call.cluster.only, ", "))
                            : fmt::format("{}Listening on {}\nTry it:\n  {}\n", graph_as_text(graph), running.url(),
                                          graph.models.empty() ? job_curl_line(running.url(), graph)
                                                               : curl_line(running.url(), graph.models.front().name(),
                                                                           running.can_chat().ok()));
  print(greeting).IgnoreError();  // Clients are served even if nobody reads this.
  running.wait_for_stop();
  return absl::OkStatus();
}

absl::Status chat(const invocation& call, const graph_file::resolved_graph& graph) {
  session running{call, on_interrupt::cancel_answer};
  DYNAMO_RETURN_IF_ERROR(running.can_chat());
  const auto prompt = [is_terminal = ::isatty(STDIN_FILENO) != 0](std::string_view text) {
    if (is_terminal)
      write_all(STDERR_FILENO, text, "").IgnoreError();
  };
  prompt("Ctrl-C cancels an answer, and Ctrl-D ends the chat.\n");
  message_reader input{STDIN_FILENO, local_gateway(call, graph)->max_body_bytes(), running.stop_fd()};
  auto history = call.sampling;
  while (!running.stopping()) {
    prompt("> ");
    DYNAMO_ASSIGN_OR_RETURN(auto line, input.line());
    if (!line)
      break;
    if (is_blank(*line))
      continue;
    history.messages.push_back({"user", *std::move(line)});
    DYNAMO_ASSIGN_OR_RETURN(auto result, ask_aloud(running, history));
    if (result.error)
      tell(*result.error);
    // Templates need the roles to alternate, so a turn with no answer is forgotten.
    if (result.error || result.text.empty())
      history.messages.pop_back();
    else
      history.messages.push_back({"assistant", std::move(result.text)});
  }
  prompt("\n");
  return absl::OkStatus();
}

absl::Status answer_standard_input(const invocation& call, const graph_file::resolved_graph& graph) {
  DYNAMO_ASSIGN_OR_RETURN(auto text, message_reader(STDIN_FILENO, local_gateway(call, graph)->max_body_bytes()).rest());
  if (is_blank(text))
    return invalid("standard input is empty, and in=stdin answers what it holds");
  if (!is_utf8(text))
    return invalid("standard input is not UTF-8");
  session running{call, on_interrupt::stop};
  DYNAMO_ASSIGN_OR_RETURN(const auto result, ask_aloud(running, single_message(call.sampling, std::move(text))));
  return result.error ? absl::UnknownError(*result.error) : absl::OkStatus();
}

absl::Status run_batch(const invocation& call, const graph_file::resolved_graph& graph) {
  const auto entries = read_batch(call.batch_input);
  if (!entries.ok())
    return invalid("{}", message_of(entries.status()));
  DYNAMO_ASSIGN_OR_RETURN(const auto path, choose_output(call.batch_input, call.batch_output));
  session running{call, on_interrupt::stop};
  DYNAMO_RETURN_IF_ERROR(running.can_chat());
  DYNAMO_ASSIGN_OR_RETURN(auto output, batch_output::create(path));
  if (const auto& earlier = output.earlier())
    tell(fmt::format("the earlier {} is now {}", path.string(), earlier->string()));
  DYNAMO_ASSIGN_OR_RETURN(
      const auto answered,
      batch_run(running, call.sampling, *entries, output).run(concurrency_of(graph, *local_gateway(call, graph))));
  const auto summary = fmt::format("answered {} of {} entries in {}", answered, entries->size(), path.string());
  if (answered < entries->size())
    return make_error(absl::StatusCode::kUnknown, "{}{}; the others have an 'error' there",
                      running.stopping() ? "interrupted: " : "", summary);
  tell(summary);
  return absl::OkStatus();
}

}  // namespace dynamo::cli
