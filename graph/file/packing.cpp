#include "graph/file/packing.hpp"

#include <utility>

namespace dynamo::graph_file {
namespace {

constexpr std::string_view preference_word = "prefer ";

/// In the order of `pb::Packing::Domain`.
const names& domain_names() {
  static const names all{"any", "region", "zone", "datacenter", "block", "rack", "host", "numa"};
  return all;
}

}  // namespace

std::string_view domain_name(pb::Packing::Domain domain) {
  return domain_names().at(domain);
}

absl::StatusOr<value> packing_wish(const setting& written) {
  auto domain = written;
  if (domain.text.starts_with(preference_word))
    domain.text.erase(0, preference_word.size());
  DYNAMO_ASSIGN_OR_RETURN(const auto chosen, choice(domain_names())(domain));
  return value{written.text, chosen.number};
}

pb::Packing packing_of(const value& wish) {
  pb::Packing packing;
  packing.set_domain(static_cast<pb::Packing::Domain>(wish.number));
  packing.set_is_preference(wish.text.starts_with(preference_word));
  return packing;
}

absl::Status resolve_packing(const std::optional<setting>& of_graph, resolved_graph& graph) {
  if (of_graph) {
    DYNAMO_ASSIGN_OR_RETURN(const auto wish, read_value(*of_graph, packing_wish));
    graph.packing = packing_of(wish);
  }
  for (const auto& node : graph.nodes) {
    const auto& own = node.spec.packing();
    if (own.domain() != pb::Packing::ANYWHERE && own.domain() < graph.packing.domain())
      return invalid("{}: {} is wider than the graph's topology, {}", node.place_of("topology"),
                     domain_name(own.domain()), domain_name(graph.packing.domain()));
    for (const auto* wish : {&own, &std::as_const(graph).packing})
      if (node.spec.worker().parallel().hosts() > 1 && wish->domain() >= pb::Packing::HOST &&
          (wish != &own || own.domain() == pb::Packing::HOST))
        return invalid("{}: a replica that spans hosts cannot be packed into one {}", node.place_of("hosts"),
                       domain_name(wish->domain()));
  }
  return absl::OkStatus();
}

}  // namespace dynamo::graph_file
