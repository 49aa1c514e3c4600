#include "graph/file/models.hpp"

#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>

#include <algorithm>
#include <filesystem>

#include "actors/external/placeholders.hpp"
#include "media/processor.hpp"
#include "text/utf8.hpp"

namespace dynamo::graph_file {
namespace {

/// A `model` setting and what it names.
struct mention {
  const setting* written = nullptr;
  std::string source;                   // A folder, or else the text, which the model loader takes for a hub name.
  const resolved_node* node = nullptr;  // Null for the graph's.
};

/// What one worker node runs.
struct assignment {
  resolved_node* worker = nullptr;
  const mention* model = nullptr;  // The first mention of its source, or null if it has no model.
  std::string name;
};

bool inherits(const resolved_node& node) {
  return node.is_worker() && !node.model;
}

absl::StatusOr<mention> read_mention(const setting& written, const resolved_node* node) {
  DYNAMO_RETURN_IF_ERROR(read_value(written, one_line).status());
  if (written.text.empty())
    return invalid("{}: model has no value", written.place);
  auto source = find_path(written).value_or(expand_home(written.text)).string();
  if (!is_utf8(source))
    return invalid("{}: the path {} is not UTF-8", written.place, quote(source));
  return mention{&written, std::move(source), node};
}

/// The graph's model if a worker inherits it, then those of the nodes.
absl::StatusOr<std::vector<mention>> read_mentions(const std::optional<setting>& graph_model,
                                                   const resolved_graph& graph) {
  std::vector<mention> mentions;
  if (graph_model) {
    DYNAMO_RETURN_IF_ERROR(read_value(*graph_model, one_line).status());
    if (!graph_model->text.empty() && std::ranges::any_of(graph.nodes, inherits)) {
      DYNAMO_ASSIGN_OR_RETURN(mentions.emplace_back(), read_mention(*graph_model, nullptr));
    }
  }
  for (const auto& node : graph.nodes) {
    if (node.model && !node.takes_jobs()) {
      DYNAMO_ASSIGN_OR_RETURN(mentions.emplace_back(), read_mention(*node.model, &node));
    }
  }
  return mentions;
}

/// The worker's own model, else the graph's, else the one that other nodes name, leaving out workers of other engines.
absl::StatusOr<const mention*> mention_for(const resolved_node& worker, const std::vector<mention>& mentions) {
  for (const auto* owner : {&worker, static_cast<const resolved_node*>(nullptr)}) {
    if (const auto found = std::ranges::find(mentions, owner, &mention::node); found != mentions.end())
      return &*found;
  }
  const auto engine = worker.spec.worker().engine();
  const mention* chosen = nullptr;
  for (const auto& other : mentions) {
    if (other.node->is_worker() && other.node->spec.worker().engine() != engine)
      continue;
    if (chosen != nullptr && chosen->source != other.source)
      return invalid("{}: the node {} needs a model of its own, since other nodes name both {} and {}", worker.place,
                     quote(worker.spec.name()), quote(chosen->written->text), quote(other.written->text));
    chosen = &other;
  }
  if (chosen == nullptr && engine != pb::ECHO && engine != pb::SIM && engine != pb::OPENAI)
    return invalid("{}: the node {} needs a model; give a hub name or a folder with 'model:' or --model", worker.place,
                   quote(worker.spec.name()));
  return chosen;
}

/// One for each worker node, starting with one of the first model.
absl::StatusOr<std::vector<assignment>> assign(resolved_graph& graph, const std::vector<mention>& mentions) {
  std::vector<assignment> assignments;
  for (auto& node : graph.nodes) {
    if (!node.is_worker())
      continue;
    DYNAMO_ASSIGN_OR_RETURN(const auto* model, mention_for(node, mentions));
    if (model != nullptr)
      model = &*std::ranges::find(mentions, model->source, &mention::source);
    assignments.push_back({&node, model, node.key("served_name").content.text});
  }
  for (const auto& other : mentions) {
    const auto runs_it = [&](const assignment& a) { return a.model != nullptr && a.model->source == other.source; };
    if (std::ranges::none_of(assignments, runs_it))
      return invalid("{}: no worker runs the model {}; name it on a prefill or decode node", other.written->place,
                     quote(other.written->text));
  }
  std::ranges::stable_partition(assignments,
                                [](const assignment& a) { return a.model != nullptr && a.model->node == nullptr; });
  return assignments;
}

/// The first of these nodes that sets a key, or null. Fails if another sets it differently.
absl::StatusOr<const resolved_node*> setter_of(const std::vector<const resolved_node*>& nodes, std::string_view key) {
  const resolved_node* first = nullptr;
  for (const auto* node : nodes) {
    if (node->key(key).content.text.empty())
      continue;
    if (first == nullptr)
      first = node;
    else if (first->key(key).content.text != node->key(key).content.text)
      return invalid("{}: the {} of {} differs from that of {} ({}), and both apply to the same model",
                     node->place_of(key), key, quote(node->spec.name()), quote(first->spec.name()),
                     first->place_of(key));
  }
  return first;
}

/// The name in the API when no `served_name` applies.
const std::string& plain_name(const assignment& a) {
  if (a.model != nullptr)
    return a.model->written->text;
  return a.worker->key(a.worker->is_set("engine_model") ? "engine_model" : "engine").content.text;
}

/// Gives the gateways' `served_name` to the workers of the first model that have none, and moves those to the front.
absl::Status name_models(const std::vector<const resolved_node*>& gateways, std::vector<assignment>& assignments) {
  DYNAMO_ASSIGN_OR_RETURN(const auto* gateway, setter_of(gateways, "served_name"));
  const auto first = assignments.front();
  for (auto& a : assignments) {
    const bool is_first = a.model == first.model && plain_name(a) == plain_name(first);
    if (a.name.empty())
      a.name = is_first && gateway != nullptr ? gateway->key("served_name").content.text : plain_name(a);
  }
  if (gateway == nullptr)
    return absl::OkStatus();
  const auto is_named = [&](const assignment& a) {
    return a.model == first.model && a.name == gateway->key("served_name").content.text;
  };
  if (std::ranges::none_of(assignments, is_named))
    return setter_of({first.worker, gateway}, "served_name").status();
  std::ranges::stable_partition(assignments, is_named);
  return absl::OkStatus();
}

absl::Status check_same_source(const assignment& first, const assignment& other) {
  if (first.model == other.model)
    return absl::OkStatus();
  const auto source_of = [](const assignment& a) {
    return a.model != nullptr ? quote(a.model->written->text) : "no model";
  };
  return invalid("{}: {} runs {} and {} runs {}, but both are served as {}; give one of them another served_name",
                 other.worker->place_of("served_name"), quote(first.worker->spec.name()), source_of(first),
                 quote(other.worker->spec.name()), source_of(other), quote(first.name));
}

/// The model that goes by the name of `first`. `nodes` are those besides its workers that may set its template.
absl::StatusOr<pb::Model> make_model(const assignment& first, const std::vector<assignment>& assignments,
                                     std::vector<const resolved_node*> nodes) {
  for (const auto& other : assignments) {
    if (other.name != first.name)
      continue;
    DYNAMO_RETURN_IF_ERROR(check_same_source(first, other));
    nodes.push_back(other.worker);
  }
  pb::Model model;
  model.set_name(first.name);
  model.set_key(
      fmt::format("{}:{}@{}", first.name.size(), first.name, first.model != nullptr ? first.model->written->text : ""));
  if (first.model != nullptr)
    model.set_source(first.model->source);
  DYNAMO_ASSIGN_OR_RETURN(const auto* setter, setter_of(nodes, "chat_template"));
  if (setter != nullptr)
    model.set_chat_template(setter->key("chat_template").content.text);
  for (const auto& [key, store] : {std::pair{"tool_parser", &pb::Model::set_tool_parser},
                                   {"reasoning_parser", &pb::Model::set_reasoning_parser}}) {
    auto setters = nodes;
    std::erase_if(setters, [name = key](const resolved_node* node) { return node->key(name).content.number == 0; });
    DYNAMO_ASSIGN_OR_RETURN(const auto* chooser, setter_of(setters, key));
    if (chooser != nullptr)
      (model.*store)(chooser->key(key).content.count());
  }
  return model;
}

/// A model that has yet to be downloaded is checked when the encoder starts.
bool is_known_to_lack_vision(const pb::Model& model) {
  if (std::error_code ignored;
      !std::filesystem::is_regular_file(std::filesystem::path{model.source()} / "config.json", ignored))
    return false;
  const auto processor = media::image_processor::load(model.source());
  return processor.ok() && *processor == nullptr;
}

/// An encode node runs the model of the workers that it leads to.
absl::Status assign_encoder(resolved_node& encoder, const resolved_edge& edge, const std::vector<mention>& mentions,
                            const resolved_graph& graph) {
  const auto& name = encoder.spec.name();
  const auto& worker = graph.nodes[edge.to].spec;
  const auto& model = *std::ranges::find(graph.models, worker.model(), &pb::Model::key);
  const auto own = std::ranges::find(mentions, &encoder, &mention::node);
  if ((own != mentions.end() && own->source != model.source()) ||
      (!encoder.spec.model().empty() && encoder.spec.model() != model.key()))
    return invalid("{}: the edge {} -> {} joins two models; an encode node serves the workers of one", edge.place, name,
                   worker.name());
  if (encoder.spec.worker().engine() == pb::NATIVE && is_known_to_lack_vision(model))
    return invalid("{}: the model {} takes no images, so the encode node {} has nothing to run", encoder.place,
                   quote(model.name()), quote(name));
  auto& sim = *encoder.spec.mutable_worker()->mutable_sim();
  if (const auto& timed = worker.worker().sim().model(); !sim.model().empty() && sim.model() != timed)
    return invalid("{}: {} and {} need the same sim_model", edge.place, quote(name), quote(worker.name()));
  sim.set_model(worker.worker().sim().model());
  encoder.spec.set_model(model.key());
  return absl::OkStatus();
}

absl::Status assign_encoders(const std::vector<mention>& mentions, resolved_graph& graph) {
  for (const auto& edge : graph.edges)
    if (auto& from = graph.nodes[edge.from]; from.is_encoder())
      DYNAMO_RETURN_IF_ERROR(assign_encoder(from, edge, mentions, graph));
  for (auto& node : graph.nodes) {
    const auto serves_it = [&](const resolved_node& other) {
      return other.is_encoder() && other.spec.model() == node.spec.model();
    };
    if (node.is_worker())
      node.spec.mutable_worker()->set_encodes(std::ranges::none_of(graph.nodes, serves_it));
  }
  return absl::OkStatus();
}

void show_name(resolved_node& node, const std::string& name) {
  node.overrule_default("served_name", {name});
}

absl::Status resolve_text_models(const std::optional<setting>& graph_model, resolved_graph& graph) {
  std::vector<const resolved_node*> gateways;
  for (const auto& node : graph.nodes) {
    if (node.is_gateway())
      gateways.push_back(&node);
  }
  DYNAMO_ASSIGN_OR_RETURN(const auto mentions, read_mentions(graph_model, graph));
  DYNAMO_ASSIGN_OR_RETURN(auto assignments, assign(graph, mentions));
  DYNAMO_RETURN_IF_ERROR(name_models(gateways, assignments));
  for (const auto& a : assignments) {
    auto model = std::ranges::find(graph.models, a.name, &pb::Model::name);
    if (model == graph.models.end()) {
      DYNAMO_ASSIGN_OR_RETURN(auto made,
                              make_model(a, assignments, graph.models.empty() ? gateways : decltype(gateways){}));
      model = graph.models.insert(model, std::move(made));
    }
    a.worker->spec.set_model(model->key());
    show_name(*a.worker, a.name);
  }
  for (auto& node : graph.nodes) {
    if (node.is_gateway()) {
      show_name(node, graph.models.front().name());
      node.spec.mutable_gateway()->set_served_name(graph.models.front().name());
    }
  }
  return assign_encoders(mentions, graph);
}

/// Nothing of it is read here, so it is only a name for the API and the replicas.
absl::Status resolve_job_model(const std::optional<setting>& written, const resolved_graph& graph,
                               resolved_node& node) {
  auto& settings = *node.spec.mutable_worker()->mutable_external();
  auto name = settings.model().empty() ? node.spec.name() : settings.model();
  if (written) {
    DYNAMO_ASSIGN_OR_RETURN(const auto found, read_mention(*written, &node));
    settings.set_source(found.source);
    name = written->text;
  } else if (!node.is_diffusion()) {
    return invalid("{}: the node {} needs a model to embed texts with", node.place, quote(node.spec.name()));
  }
  if (const auto& served = node.key("served_name").content.text; !served.empty())
    name = served;
  if (std::ranges::count(graph.models, name, &pb::Model::name) > 0)
    return invalid("{}: {} is the name of a text model too; give {} another served_name", node.place, quote(name),
                   quote(node.spec.name()));
  node.spec.set_model(name);
  show_name(node, name);
  return absl::OkStatus();
}

}  // namespace

absl::Status resolve_models(const std::optional<setting>& graph_model, resolved_graph& graph) {
  const bool has_text = std::ranges::any_of(graph.nodes, &resolved_node::is_worker);
  if (has_text)
    DYNAMO_RETURN_IF_ERROR(resolve_text_models(graph_model, graph));
  for (auto& node : graph.nodes) {
    if (node.takes_jobs())
      DYNAMO_RETURN_IF_ERROR(resolve_job_model(node.model || has_text ? node.model : graph_model, graph, node));
    if (!has_text && node.is_gateway() && node.is_set("served_name"))
      return invalid("{}: without text workers, served_name goes on the node that runs the model",
                     node.place_of("served_name"));
    if (external::mentions(node.spec.worker().external(), "model") &&
        (node.is_diffusion() ? node.spec.worker().external().source()
                             : std::ranges::find(graph.models, node.spec.model(), &pb::Model::key)->source())
            .empty())
      return invalid("{}: command has {{model}}, but {} has no model", node.place_of("command"),
                     quote(node.spec.name()));
  }
  return absl::OkStatus();
}

std::string describe_model(std::string_view key) {
  const auto whole = [](std::string_view text) { return "'" + absl::Utf8SafeCHexEscape(std::string{text}) + "'"; };
  const auto colon = key.find(':');
  std::size_t length = 0;
  if (colon == std::string_view::npos || !absl::SimpleAtoi(std::string{key.substr(0, colon)}, &length) ||
      length >= key.size() - colon - 1)
    return whole(key);
  const auto source = key.substr(colon + length + 2);
  return fmt::format("{} as {}", source.empty() ? "no model" : whole(source), whole(key.substr(colon + 1, length)));
}

}  // namespace dynamo::graph_file
