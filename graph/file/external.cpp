#include "graph/file/external.hpp"

#include <absl/strings/ascii.h>
#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "actors/external/placeholders.hpp"
#include "actors/topology.hpp"
#include "base/shell.hpp"

namespace dynamo::graph_file {
namespace {

absl::StatusOr<std::string> server_url(std::string url) {
  // This comes first, as the other errors quote the text.
  if (url.find('@') != std::string::npos)
    return invalid("urls take no user or password; name the variable that holds a key with api_key_env");
  const auto written = url;
  if (url.find("://") == std::string::npos)
    url.insert(0, "http://");
  const auto host = url.find("://") + 3;
  while (url.size() > host && (url.ends_with('/') || url.ends_with("/v1")))
    url.resize(url.rfind('/'));
  const auto is_allowed = [](char c) {
    return absl::ascii_isgraph(static_cast<unsigned char>(c)) && c != '?' && c != '#';
  };
  if ((!url.starts_with("http://") && !url.starts_with("https://")) || url.size() <= host ||
      url.find_first_of("/:", host) == host || !std::ranges::all_of(url, is_allowed))
    return invalid("urls must be such as http://10.0.0.5:8000, not {}", quote(written));
  return url;
}

/// A word in braces that is no placeholder may be the engine's own, unless it is a slip for one.
absl::Status check_placeholders(std::string_view word) {
  names known(external::port_placeholders.begin(), external::port_placeholders.end());
  known.insert(known.end(), external::other_placeholders.begin(), external::other_placeholders.end());
  for (auto open = word.find('{'); open != std::string_view::npos; open = word.find('{', open + 1)) {
    const auto name = word.substr(open + 1, word.find('}', open) - open - 1);
    const auto fits_name = [](unsigned char c) { return absl::ascii_isalnum(c) || c == '_' || c == '-'; };
    if ((open > 0 && word[open - 1] == '$') || !std::ranges::all_of(name, fits_name))
      continue;
    if (const auto near = nearest(name, known); near && !is_among(name, known))
      return invalid("command has the unknown placeholder {}; did you mean {{{}}}?", quote(name), *near);
  }
  return absl::OkStatus();
}

absl::Status settle_urls(resolved_node& node) {
  const auto& settings = node.spec.worker().external();
  const auto count = static_cast<std::uint32_t>(settings.urls_size());
  for (const auto* name : {"replicas", "min_replicas", "max_replicas"})
    if (node.is_set(name) && node.key(name).content.number > count)
      return invalid("{}: {} is {}, but there are only {} urls, and each replica fronts one", node.place_of(name), name,
                     node.key(name).content.number, count);
  if (!node.is_set("replicas")) {
    node.spec.set_replicas(node.spec.max_replicas() > 0 ? node.spec.max_replicas() : count);
    node.overrule_default("replicas", {std::to_string(node.spec.replicas()), node.spec.replicas(), value_type::number});
  }
  if (node.spec.max_replicas() == 0)
    node.spec.set_max_replicas(count);
  for (const auto& [name, size] :
       {std::pair{"kv_events", settings.kv_events_size()}, {"kv_replay", settings.kv_replay_size()}})
    if (size > 0 && size != settings.urls_size())
      return invalid("{}: {} needs one endpoint for each of the {} urls, in their order", node.place_of(name), name,
                     count);
  if (settings.kv_events().empty() && !settings.kv_replay().empty())
    return invalid("{}: kv_replay needs kv_events", node.place_of("kv_replay"));
  for (const auto* name : {"device", "threads", "hosts"})
    if (node.is_set(name))
      return invalid("{}: {} is for an engine that a command launches, and the servers at urls run already",
                     node.place_of(name), name);
  return absl::OkStatus();
}

absl::Status check_command(const resolved_node& node) {
  const auto& settings = node.spec.worker().external();
  const auto& place = node.place_of("command");
  if (!external::mentions(settings, "port"))
    return invalid("{}: command must give the engine its port, as in '--port {{port}}'", place);
  for (const auto* name : {"kv_events", "kv_replay"})
    if (node.is_set(name))
      return invalid("{}: {} goes with urls; a command says where with {{events_port}} and {{replay_port}}",
                     node.place_of(name), name);
  if (external::mentions(settings, "events_port") && node.find("kv_events") == nullptr)
    return invalid("{}: {{events_port}} is for the KV events of vllm and sglang workers", place);
  if (external::mentions(settings, "replay_port") && !external::mentions(settings, "events_port"))
    return invalid("{}: {{replay_port}} needs {{events_port}}", place);
  if (node.spec.worker().parallel().hosts() > 1 && !external::mentions(settings, "host_rank"))
    return invalid("{}: with several hosts, command must tell each its place with {{host_rank}}", place);
  return absl::OkStatus();
}

absl::Status check_handshake(const resolved_node& prefill, const resolved_edge& edge, const resolved_graph& graph) {
  const auto& engine = prefill.key("engine").content.text;
  if (engine == "llamacpp" || engine == "openai")
    return invalid("{}: the engine {} cannot hand KV to another server, so it has no prefill nodes",
                   prefill.place_of("engine"), engine);
  for (const auto& other : graph.edges)
    if (engine == "sglang" && other.to == edge.to && graph.nodes[other.from].spec.role() == pb::ROUTER)
      return invalid("{}: an SGLang decode server computes no prompts, so no edge may lead around {}", other.place,
                     quote(prefill.spec.name()));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<value> server_urls(const setting& written) {
  std::vector<std::string> urls;
  std::set<std::string> seen;
  for (const auto& item : items_of(written.text)) {
    DYNAMO_ASSIGN_OR_RETURN(urls.emplace_back(), server_url(item));
    if (!seen.insert(urls.back()).second)
      return invalid("urls has {} twice", quote(item));
  }
  if (urls.size() > max_replicas)
    return invalid("a node has at most {} urls", max_replicas);
  return value{fmt::to_string(fmt::join(urls, ", "))};
}

absl::StatusOr<value> event_endpoints(const setting& written) {
  DYNAMO_RETURN_IF_ERROR(one_line(written).status());
  for (const auto& item : items_of(written.text)) {
    const bool is_tcp = item.starts_with("tcp://") && item.rfind(':') > 6 && absl::ascii_isdigit(item.back());
    if ((!is_tcp && !item.starts_with("ipc://")) || item.find('*') != std::string::npos)
      return invalid("{} must be where to connect, such as tcp://10.0.0.5:5557, not {}", written.key, quote(item));
  }
  return value{written.text};
}

absl::StatusOr<value> command_line(const setting& written) {
  const auto words = shell_words(written.text);
  if (!words.ok())
    return invalid("command {}", message_of(words.status()));
  if (written.text.find('\0') != std::string::npos)
    return invalid("command has a NUL character");
  if (!words->empty() && words->front().find('=') < words->front().find('/'))
    return invalid("command must start with a program; to set a variable, write 'env NAME=VALUE PROGRAM'");
  for (const auto& word : *words)
    DYNAMO_RETURN_IF_ERROR(check_placeholders(word));
  return value{written.text};
}

absl::Status settle_external(resolved_node& node) {
  if (!is_external(node.spec.worker().engine())) {
    if (node.spec.has_worker())
      node.spec.mutable_worker()->clear_external();
    return absl::OkStatus();
  }
  const auto& engine = node.key("engine").content.text;
  if (node.is_encoder())
    return invalid("{}: the engine {} encodes images by itself, so it has no encode nodes", node.place_of("engine"),
                   engine);
  auto& worker = *node.spec.mutable_worker();
  auto& settings = *worker.mutable_external();
  if (settings.urls().empty() == settings.command().empty())
    return invalid(
        "{}: with the engine {}, {} needs either the urls of running servers or a command that launches one{}",
        node.place_of("engine"), engine, quote(node.spec.name()), settings.urls().empty() ? "" : ", not both");
  if (worker.parallel().data() > 1 && (!settings.kv_events().empty() || external::mentions(settings, "events_port")))
    return invalid(
        "{}: a server with data_parallel chooses among several caches by itself, so its KV events do not "
        "say what a request will find; run a replica for each rank, or do without the events",
        node.place_of("data_parallel"));
  if (node.is_worker() && !node.is_set("max_batch")) {
    settings.set_max_batch_is_auto(true);
    worker.set_max_batch(256);
    node.overrule_default("max_batch", {"auto"});
  }
  return settings.urls().empty() ? check_command(node) : settle_urls(node);
}

absl::Status check_external(const resolved_graph& graph) {
  for (const auto& edge : graph.edges)
    if (const auto& from = graph.nodes[edge.from];
        from.spec.role() == pb::PREFILL && is_external(from.spec.worker().engine()))
      DYNAMO_RETURN_IF_ERROR(check_handshake(from, edge, graph));
  for (const auto& node : graph.nodes) {
    if (!node.is_worker() || node.spec.worker().engine() != pb::OPENAI)
      continue;
    const auto& model = *std::ranges::find(graph.models, node.spec.model(), &pb::Model::key);
    const bool renders = node.spec.worker().external().takes_rendered_chats();
    if (!renders && !model.chat_template().empty())
      return invalid(
          "{}: the server renders chats with its own template; to use a chat_template, set "
          "'engine_api: completions'",
          node.place_of("engine_api"));
    if (renders && model.source().empty() && model.chat_template().empty())
      return invalid("{}: 'engine_api: completions' needs a model or a chat_template to render chats with",
                     node.place_of("engine_api"));
  }
  return absl::OkStatus();
}

}  // namespace dynamo::graph_file
