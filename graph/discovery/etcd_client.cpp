#include "graph/discovery/etcd_client.hpp"

#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>

#include <nlohmann/json.hpp>

#include "graph/file/wording.hpp"

namespace dynamo {
namespace {

using absl::StatusCode;

/// Null if absent: the gateway leaves out every field that has its default.
const json& field(const json& object, const char* name) {
  static const json absent;
  const auto found = object.find(name);
  return found == object.end() ? absent : *found;
}

std::string text_of(const json& value) {
  return value.is_string() ? value.get<std::string>() : "";
}

/// 64-bit numbers are written as strings.
std::int64_t number_of(const json& value) {
  std::int64_t result = 0;
  return absl::SimpleAtoi(text_of(value), &result) ? result : 0;
}

std::string bytes_of(const json& value) {
  std::string result;
  return absl::Base64Unescape(text_of(value), &result) ? result : "";
}

etcd_revision revision_of(const json& reply) {
  return number_of(field(field(reply, "header"), "revision"));
}

etcd_entry entry_of(const json& pair) {
  return {bytes_of(field(pair, "key")), bytes_of(field(pair, "value")), number_of(field(pair, "mod_revision"))};
}

json keys_under(const std::string& prefix) {
  auto end = prefix;
  ++end.back();
  return {{"key", absl::Base64Escape(prefix)}, {"range_end", absl::Base64Escape(end)}};
}

/// Streaming calls wrap each reply in "result" and each failure in "error".
absl::StatusOr<json> read_reply(const std::string& text) {
  if (const auto parsed = parse_json(text); parsed.ok()) {
    const auto& reply = parsed->contains("result") ? field(*parsed, "result") : *parsed;
    if (reply.contains("header"))
      return reply;
    const auto& failure = field(reply, "error").is_object() ? field(reply, "error") : reply;
    if (const auto message = text_of(field(failure, "message")); !message.empty())
      return make_error(StatusCode::kUnavailable, "it answered {}", graph_file::quote(message));
  }
  return make_error(StatusCode::kUnavailable, "it answered {}, which is not etcd's v3 JSON API",
                    graph_file::quote(text));
}

}  // namespace

absl::StatusOr<json> etcd_client::call(const char* path, const json& request) {
  DYNAMO_ASSIGN_OR_RETURN(const auto reply, connection_.post(origin_ + path, dump_json(request)));
  return read_reply(reply);
}

absl::Status etcd_client::grant(std::uint64_t lease, std::chrono::seconds time_to_live) {
  return call("/v3/lease/grant", {{"ID", std::to_string(lease)}, {"TTL", time_to_live.count()}}).status();
}

absl::Status etcd_client::revoke(std::uint64_t lease) {
  return call("/v3/lease/revoke", {{"ID", std::to_string(lease)}}).status();
}

absl::StatusOr<etcd_revision> etcd_client::keep_alive(std::uint64_t lease) {
  DYNAMO_ASSIGN_OR_RETURN(const auto reply, call("/v3/lease/keepalive", {{"ID", std::to_string(lease)}}));
  if (number_of(field(reply, "TTL")) <= 0)
    return absl::NotFoundError("the lease is lost");
  return revision_of(reply);
}

absl::StatusOr<etcd_revision> etcd_client::put(const std::string& key, const std::string& value, std::uint64_t lease) {
  const json request{
      {"key", absl::Base64Escape(key)}, {"value", absl::Base64Escape(value)}, {"lease", std::to_string(lease)}};
  DYNAMO_ASSIGN_OR_RETURN(const auto reply, call("/v3/kv/put", request));
  return revision_of(reply);
}

absl::StatusOr<etcd_listing> etcd_client::range(const json& request) {
  DYNAMO_ASSIGN_OR_RETURN(const auto reply, call("/v3/kv/range", request));
  etcd_listing result{revision_of(reply), static_cast<std::size_t>(number_of(field(reply, "count")))};
  for (const auto& pair : field(reply, "kvs"))
    result.entries.push_back(entry_of(pair));
  return result;
}

absl::StatusOr<etcd_listing> etcd_client::list(const std::string& prefix) {
  return range(keys_under(prefix));
}

absl::StatusOr<etcd_listing> etcd_client::summarise(const std::string& prefix) {
  auto request = keys_under(prefix);
  request.update({{"keys_only", true}, {"sort_target", "MOD"}, {"sort_order", "DESCEND"}, {"limit", 1}});
  return range(request);
}

void etcd_client::watch(const std::string& prefix, etcd_revision first) {
  auto request = keys_under(prefix);
  request["start_revision"] = std::to_string(first);
  connection_.open_stream(origin_ + "/v3/watch", dump_json({{"create_request", request}}));
}

absl::StatusOr<std::vector<etcd_entry>> etcd_client::take_changes() {
  DYNAMO_ASSIGN_OR_RETURN(const auto lines, connection_.take_lines());
  std::vector<etcd_entry> changes;
  for (const auto& line : lines) {
    DYNAMO_ASSIGN_OR_RETURN(const auto reply, read_reply(line));
    if (reply.contains("compact_revision"))
      return absl::UnavailableError("the changes that the watch needs are compacted");
    if (field(reply, "canceled") == true)
      return make_error(StatusCode::kUnavailable, "it cancelled the watch: {}",
                        graph_file::quote(text_of(field(reply, "cancel_reason"))));
    for (const auto& event : field(reply, "events")) {
      auto& change = changes.emplace_back(entry_of(field(event, "kv")));
      if (text_of(field(event, "type")) == "DELETE")
        change.value.reset();
    }
  }
  return changes;
}

}  // namespace dynamo
