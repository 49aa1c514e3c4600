#include "graph/kube/api_server.hpp"

#include <absl/strings/ascii.h>

#include <nlohmann/json.hpp>
#include <utility>

#include "base/files.hpp"
#include "graph/file/wording.hpp"

namespace dynamo::kube {

api_server::api_server(const pod& self, std::chrono::milliseconds timeout)
    : address_{web::authority(self.api_host, self.api_port)},
      token_file_{self.account / "token"},
      connection_{{.authority = self.account / "ca.crt"}, timeout} {}

/// The token is read each time, since the kubelet replaces it within the hour.
absl::Status api_server::complete(web::request& what) const {
  const auto token = read_text_file(token_file_, std::size_t{1} << 16U);
  if (!token.ok())
    return absl::UnavailableError(token.status().message());
  what.url = "https://" + address_ + what.url;
  what.headers.push_back("Authorization: Bearer " + std::string{absl::StripAsciiWhitespace(*token)});
  return absl::OkStatus();
}

absl::StatusOr<json> api_server::send(web::request what) {
  DYNAMO_RETURN_IF_ERROR(complete(what));
  DYNAMO_ASSIGN_OR_RETURN(const auto reply, connection_.call(std::move(what)));
  auto body = parse_json(reply.body);
  if (reply.is_good() && body.ok() && body->is_object())
    return body;
  const auto code = reply.status == 404   ? absl::StatusCode::kNotFound
                    : reply.status == 403 ? absl::StatusCode::kPermissionDenied
                                          : absl::StatusCode::kUnavailable;
  return make_error(
      code, "it answered {}: {}", reply.status,
      body.ok() ? graph_file::printable(text_or_empty(member_of(*body, "message"))) : graph_file::quote(reply.body));
}

absl::StatusOr<json> api_server::get(const std::string& path) {
  return send({.url = path});
}

absl::StatusOr<json> api_server::merge(const std::string& path, const json& patch) {
  return send(
      {.method = "PATCH", .url = path, .json_body = dump_json(patch), .json_type = "application/merge-patch+json"});
}

absl::StatusOr<json> api_server::apply(const std::string& path, const json& object) {
  return send({.method = "PATCH",
               .url = path + "?fieldManager=dynamo&force=true",
               .json_body = dump_json(object),
               .json_type = "application/apply-patch+yaml"});
}

absl::Status api_server::remove(const std::string& path, const std::string& version) {
  const auto options = version.empty() ? "" : dump_json({{"preconditions", {{"resourceVersion", version}}}});
  return send({.method = "DELETE", .url = path, .json_body = options}).status();
}

absl::Status api_server::watch(const std::string& path) {
  web::request what{.url = path};
  DYNAMO_RETURN_IF_ERROR(complete(what));
  connection_.open_stream(std::move(what));
  return absl::OkStatus();
}

}  // namespace dynamo::kube
