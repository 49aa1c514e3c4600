#include "actors/gateway/openai/graph_routes.hpp"

#include <absl/strings/match.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "actors/gateway/openai/field_reader.hpp"
#include "actors/gateway/openai/graph_json.hpp"

namespace dynamo::openai {
namespace {

/// Takes a time that depends on the length of `offered` alone. `key` is not empty.
bool is_same_key(std::string_view offered, std::string_view key) {
  auto difference = offered.size() ^ key.size();
  for (std::size_t i = 0; i < offered.size(); ++i)
    difference |= static_cast<unsigned char>(offered[i] ^ key[i % key.size()]);
  return difference == 0;
}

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
  if (auto refusal = refuse_non_admin(current))
    return *std::move(refusal);
  return json_response(describe_graph(current.frontends->catalog().spec, current.frontends->topology(), wanted_()));
}

http::response graph_routes::scale(const visit& current) const {
  if (auto refusal = refuse_non_admin(current))
    return *std::move(refusal);
  // A browser asks before it sends a PATCH to another site, and is told no. It does not ask if the page's own name has
  // been pointed at loopback, but it sends Origin all the same.
  if (loopback_ && !current.message.header("origin").empty())
    return error_response(403, "a web page may not change the graph, and this request has an Origin header");

  const auto& catalog = current.frontends->catalog();
  const auto replicas = parse_replicas(current.message.body, static_cast<int>(catalog.settings.max_json_depth()));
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

std::optional<http::response> graph_routes::refuse_non_admin(const visit& current) const {
  if (loopback_)
    return std::nullopt;
  const auto& variable = current.frontends->catalog().settings.admin_key_env();
  const char* key = std::getenv(variable.c_str());
  if (key == nullptr || *key == '\0')
    return error_response(
        403,
        fmt::format(
            "beyond loopback this route needs an admin key: start the server with one in the environment variable {}",
            variable));
  constexpr std::string_view scheme = "Bearer ";
  const std::string offered{current.message.header("authorization")};
  if (absl::StartsWithIgnoreCase(offered, std::string{scheme}) && is_same_key(offered.substr(scheme.size()), key))
    return std::nullopt;
  auto reply = error_response(
      401,
      fmt::format("this route needs the header 'Authorization: Bearer KEY', with the key that the server has in {}",
                  variable));
  reply.headers.emplace_back("WWW-Authenticate", "Bearer");
  return reply;
}

}  // namespace dynamo::openai
