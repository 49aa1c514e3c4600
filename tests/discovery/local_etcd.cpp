#include "discovery/local_etcd.hpp"

#include <absl/strings/escaping.h>

#include <nlohmann/json.hpp>

#include "base/files.hpp"
#include "graph/discovery/etcd_client.hpp"
#include "support/process.hpp"
#include "transport/certificates.hpp"

namespace dynamo::test {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

bool has_etcd() {
  if (find_program("etcd").empty())
    skip("etcd is neither in .cache/bin nor on the PATH");
  return !find_program("etcd").empty();
}

local_etcd::local_etcd(fs::path certificates) : certificates_{std::move(certificates)} {
  start();
}

void local_etcd::start() {
  const auto peer = fmt::format("http://127.0.0.1:{}", peer_.number);
  std::vector<std::string> words{find_program("etcd"),
                                 "--data-dir=" + data().string(),
                                 "--listen-client-urls=" + origin(),
                                 "--advertise-client-urls=" + origin(),
                                 "--listen-peer-urls=" + peer,
                                 "--initial-advertise-peer-urls=" + peer,
                                 "--initial-cluster=default=" + peer,
                                 "--heartbeat-interval=10",
                                 "--election-timeout=100"};
  if (!certificates_.empty())
    words.insert(words.end(), {"--client-cert-auth", "--trusted-ca-file", certificates_ / authority_file, "--cert-file",
                               certificates_ / certificate_file, "--key-file", certificates_ / key_file});
  const auto log = folder_.path() / "log";
  pid_ = spawn(std::move(words), log);
  REQUIRE_MESSAGE(eventually([&] { return try_call("kv/range", {{"key", "AA=="}}).ok(); }),
                  read_text_file(log, 1 << 20).value_or(""));
}

void local_etcd::kill() {
  kill_child(pid_);
}

std::string local_etcd::origin() const {
  return fmt::format("{}://127.0.0.1:{}", certificates_.empty() ? "http" : "https", port());
}

absl::StatusOr<json> local_etcd::try_call(const std::string& path, const json& request) const {
  store_connection connection{etcd_tls(certificates_), 30s};
  DYNAMO_ASSIGN_OR_RETURN(
      const auto answer,
      connection.call({.method = "POST", .url = origin() + "/v3/" + path, .json_body = dump_json(request)}));
  const auto& text = answer.body;
  DYNAMO_ASSIGN_OR_RETURN(auto reply, parse_json(text));
  if (!reply.contains("header"))
    return absl::UnknownError(text);
  return reply;
}

json local_etcd::call(const std::string& path, const json& request) const {
  return must(try_call(path, request));
}

void local_etcd::put(const std::string& key, const std::string& value) const {
  call("kv/put", {{"key", absl::Base64Escape(key)}, {"value", absl::Base64Escape(value)}});
}

std::int64_t local_etcd::revision() const {
  return std::stoll(call("kv/range", {{"key", "AA=="}})["header"]["revision"].get<std::string>());
}

}  // namespace dynamo::test
