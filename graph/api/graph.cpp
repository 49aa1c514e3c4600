#include "graph/api/access.hpp"
#include "graph/file/validate.hpp"

namespace dynamo {
namespace {

using graph_file::quote;

void throw_if_bad(const absl::Status& status) {
  if (!status.ok())
    throw error{error_kind::bad_graph, message_of(status)};
}

template <class T>
T value_or_throw(absl::StatusOr<T> result) {
  throw_if_bad(result.status());
  return *std::move(result);
}

}  // namespace

std::string_view version() {
  return DYNAMO_VERSION;
}

struct graph::state {
  graph_file::description written;
};

graph::graph() : state_{std::make_unique<state>()} {}

graph::graph(const graph& other) : state_{std::make_unique<state>(*other.state_)} {}

graph& graph::operator=(const graph& other) {
  if (this != &other)
    *state_ = *other.state_;
  return *this;
}

graph::~graph() = default;

graph graph::load(const std::filesystem::path& file) {
  return api_access::make_graph(value_or_throw(graph_file::load_description(file)));
}

graph graph::parse(std::string_view yaml) {
  return api_access::make_graph(value_or_throw(graph_file::parse_description(yaml, "<yaml>")));
}

graph& graph::model(const std::string& name) {
  state_->written.set_model(name, fmt::format("model({})", quote(name)));
  return *this;
}

graph& graph::node(const std::string& name, const std::string& kind, const settings& keys) {
  graph_file::node_description added{.name = name, .place = fmt::format("node({})", quote(name))};
  for (const auto& [key, text] : keys)
    added.set({key, text, added.place});
  added.set({"kind", kind, added.place});
  state_->written.nodes.push_back(std::move(added));
  return *this;
}

graph& graph::edge(const std::string& chain) {
  state_->written.chains.push_back({chain, fmt::format("edge({})", quote(chain))});
  return *this;
}

graph& graph::set(const std::string& node, const std::string& key, const std::string& value) {
  throw_if_bad(state_->written.set(node, {key, value, fmt::format("set({}, {})", quote(node), quote(key))}));
  return *this;
}

void graph::check() const {
  throw_if_bad(graph_file::validate(state_->written).status());
}

pb::GraphSpec api_access::spec(const graph& description) {
  return value_or_throw(graph_file::validate(description.state_->written)).spec();
}

graph api_access::make_graph(graph_file::description written) {
  graph result;
  result.state_->written = std::move(written);
  return result;
}

}  // namespace dynamo
