#include "graph/discovery/etcd_client.hpp"

#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>

#include <nlohmann/json.hpp>

#include "graph/file/wording.hpp"
#include "transport/certificates.hpp"

namespace dynamo {
namespace {

using absl::StatusCode;

/// 64-bit numbers are written as strings.
std::int64_t number_of(const json& value) {
  std::int64_t result = 0;
  return absl::SimpleAtoi(text_or_empty(value), &result) ? result : 0;
}

std::string bytes_of(const json& value) {
  std::string result;
  return absl::Base64Unescape(text_or_empty(value), &result) ? result : "";
}

store_revision revision_of(const json& reply) {
  return number_of(member_of(member_of(reply, "header"), "revision"));
}

stored_record entry_of(const json& pair) {
  return {bytes_of(member_of(pair, "key")), bytes_of(member_of(pair, "value")),
          number_of(member_of(pair, "mod_revision"))};
}

json keys_under(const std::string& prefix) {
  auto end = prefix;
  ++end.back();
  return {{"key", absl::Base64Escape(prefix)}, {"range_end", absl::Base64Escape(end)}};
}

/// Streaming calls wrap each reply in "result" and each failure in "error".
absl::StatusOr<json> read_reply(const std::string& text) {
  if (const auto parsed = parse_json(text); parsed.ok()) {
    const auto& reply = parsed->contains("result") ? member_of(*parsed, "result") : *parsed;
    if (reply.contains("header"))
      return reply;
    const auto& failure = member_of(reply, "error").is_object() ? member_of(reply, "error") : reply;
    if (const auto message = text_or_empty(member_of(failure, "message")); !message.empty())
      return make_error(StatusCode::kUnavailable, "it answered {}", graph_file::quote(message));
  }
  return make_error(StatusCode::kUnavailable, "it answered {}, which is not etcd's v3 JSON API",
                    graph_file::quote(text));
}

}  // namespace

web::tls_files etcd_tls(const std::string& folder) {
  if (folder.empty())
    return {};
  // As between nodes, the graph's own authority vouches for a peer under any name.
  const std::filesystem::path in{folder};
  return {in / authority_file, in / certificate_file, in / key_file, /*checks_name=*/false};
}

absl::StatusOr<json> etcd_client::call(const char* path, const json& request) {
  DYNAMO_ASSIGN_OR_RETURN(const auto reply,
                          connection_.call({.method = "POST", .url = origin_ + path, .json_body = dump_json(request)}));
  return read_reply(reply.body);
}

absl::Status etcd_client::grant(std::uint64_t lease, std::chrono::seconds time_to_live) {
  return call("/v3/lease/grant", {{"ID", std::to_string(lease)}, {"TTL", time_to_live.count()}}).status();
}

absl::Status etcd_client::revoke(std::uint64_t lease) {
  return call("/v3/lease/revoke", {{"ID", std::to_string(lease)}}).status();
}

absl::StatusOr<store_revision> etcd_client::keep_alive(std::uint64_t lease) {
  DYNAMO_ASSIGN_OR_RETURN(const auto reply, call("/v3/lease/keepalive", {{"ID", std::to_string(lease)}}));
  if (number_of(member_of(reply, "TTL")) <= 0)
    return absl::NotFoundError("the lease is lost");
  return revision_of(reply);
}

absl::StatusOr<store_revision> etcd_client::put(const std::string& key, const std::string& value, std::uint64_t lease) {
  const json request{
      {"key", absl::Base64Escape(key)}, {"value", absl::Base64Escape(value)}, {"lease", std::to_string(lease)}};
  DYNAMO_ASSIGN_OR_RETURN(const auto reply, call("/v3/kv/put", request));
  return revision_of(reply);
}

absl::StatusOr<record_listing> etcd_client::range(const json& request) {
  DYNAMO_ASSIGN_OR_RETURN(const auto reply, call("/v3/kv/range", request));
  record_listing result{revision_of(reply), static_cast<std::size_t>(number_of(member_of(reply, "count")))};
  for (const auto& pair : member_of(reply, "kvs"))
    result.entries.push_back(entry_of(pair));
  return result;
}

absl::StatusOr<record_listing> etcd_client::list(const std::string& prefix) {
  return range(keys_under(prefix));
}

absl::StatusOr<record_listing> etcd_client::summarise(const std::string& prefix) {
  auto request = keys_under(prefix);
  request.update({{"keys_only", true}, {"sort_target", "MOD"}, {"sort_order", "DESCEND"}, {"limit", 1}});
  return range(request);
}

void etcd_client::watch(const std::string& prefix, store_revision first) {
  auto request = keys_under(prefix);
  request["start_revision"] = std::to_string(first);
  connection_.open_stream(
      {.method = "POST", .url = origin_ + "/v3/watch", .json_body = dump_json({{"create_request", request}})});
}

absl::StatusOr<std::vector<stored_record>> etcd_client::take_changes() {
  DYNAMO_ASSIGN_OR_RETURN(const auto lines, connection_.take_lines());
  std::vector<stored_record> changes;
  for (const auto& line : lines) {
    DYNAMO_ASSIGN_OR_RETURN(const auto reply, read_reply(line));
    if (reply.contains("compact_revision"))
      return absl::UnavailableError("the changes that the watch needs are compacted");
    if (member_of(reply, "canceled") == true)
      return make_error(StatusCode::kUnavailable, "it cancelled the watch: {}",
                        graph_file::quote(text_or_empty(member_of(reply, "cancel_reason"))));
    for (const auto& event : member_of(reply, "events")) {
      auto& change = changes.emplace_back(entry_of(member_of(event, "kv")));
      if (text_or_empty(member_of(event, "type")) == "DELETE")
        change.value.reset();
    }
  }
  return changes;
}

}  // namespace dynamo
