#include "actors/gateway/openai/graph_routes.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "actors/gateway/openai/field_reader.hpp"
#include "actors/gateway/openai/graph_json.hpp"

namespace dynamo::openai {
namespace {

absl::StatusOr<std::uint32_t> parse_replicas(std::string_view body, int max_depth) {
  DYNAMO_ASSIGN_OR_RETURN(const auto document, parse_body(body, max_depth));
  for (const auto& member : document->items())
    if (member.key() != "replicas")
      return invalid("only `replicas` can be changed, not {}", excerpt(member.key()));
  absl::Status outcome;
  std::int64_t replicas = 0;
  if (!field_reader{document.get(), "", outcome}.read("replicas", replicas))
    return bad_field("replicas", "is required");
  DYNAMO_RETURN_IF_ERROR(outcome);
  if (!std::in_range<std::uint32_t>(replicas))
    return bad_field("replicas", fmt::format("cannot be {}", replicas));
  return static_cast<std::uint32_t>(replicas);
}

http::response scaling_error(const absl::Status& error) {
  if (absl::IsNotFound(error))
    return error_response(404, message_of(error), {}, "node_not_found");
  if (absl::IsFailedPrecondition(error))
    return error_response(409, message_of(error));
  return error_response(absl::IsInvalidArgument(error) ? blame("replicas", error) : error);
}

}  // namespace

http::response graph_routes::show(const visit& current) const {
  return json_response(describe_graph(current.frontends->catalog().spec, current.frontends->topology(), wanted_()));
}

http::response graph_routes::scale(const visit& current) const {
  // A browser asks before it sends a PATCH to another site, and is told no. It does not ask if the page's own name has
  // been pointed at loopback, but it sends Origin all the same.
  if (loopback_ && !current.message.header("origin").empty())
    return error_response(403, "a web page may not change the graph, and this request has an Origin header");

  const auto& catalog = current.frontends->catalog();
  const auto replicas = parse_replicas(current.message.body, current.max_json_depth());
  if (!replicas.ok())
    return error_response(replicas.status());
  const auto find_node = [&]() -> absl::StatusOr<node_view> {
    std::vector<std::string> names;
    for (auto& node : view_graph(catalog.spec, current.frontends->topology())) {
      if (node.name == current.argument)
        return std::move(node);
      names.push_back(node.name);
    }
    return make_error(absl::StatusCode::kNotFound, "the graph has no node {}; it has {}", excerpt(current.argument),
                      fmt::format("{}", fmt::join(names, ", ")));
  };
  const auto before = find_node();
  if (const auto status = before.ok() ? scale_(before->name, *replicas) : before.status(); !status.ok())
    return scaling_error(status);
  return json_response(describe_node(find_node().value_or(*before), wanted_()));
}

}  // namespace dynamo::openai
