#include "discovery/local_etcd.hpp"

#include <absl/strings/escaping.h>
#include <absl/strings/str_split.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/files.hpp"
#include "graph/discovery/etcd_connection.hpp"
#include "transport/certificates.hpp"

namespace dynamo::test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

fs::path etcd_program() {
  const char* path = std::getenv("PATH");
  std::vector<std::string> folders = absl::StrSplit(path != nullptr ? path : "", ':');
  folders.insert(folders.begin(), source_path(".cache/bin"));
  for (const fs::path folder : folders) {
    if (::access((folder / "etcd").c_str(), X_OK) == 0)
      return folder / "etcd";
  }
  return {};
}

/// The child dies with this thread, so that a test that crashes leaves nothing running.
pid_t spawn(std::vector<std::string> words, const fs::path& log) {
  std::vector<char*> arguments(words.size() + 1);
  std::ranges::transform(words, arguments.begin(), [](auto& word) { return word.data(); });
  const unique_fd output{::open(log.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600)};
  const pid_t pid = ::fork();
  if (pid == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    ::dup2(output.get(), STDOUT_FILENO);
    ::dup2(output.get(), STDERR_FILENO);
    ::close_range(STDERR_FILENO + 1, ~0U, 0);
    ::execv(arguments.front(), arguments.data());
    ::_exit(EXIT_FAILURE);
  }
  REQUIRE(pid > 0);
  return pid;
}

}  // namespace

bool has_etcd() {
  if (etcd_program().empty())
    skip("etcd is neither in .cache/bin nor on the PATH");
  return !etcd_program().empty();
}

local_etcd::local_etcd(fs::path certificates) : certificates_{std::move(certificates)} {
  start();
}

void local_etcd::start() {
  const auto peer = fmt::format("http://127.0.0.1:{}", peer_.number);
  std::vector<std::string> words{etcd_program(),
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
  if (pid_ == 0)
    return;
  ::kill(pid_, SIGKILL);
  ::waitpid(std::exchange(pid_, 0), nullptr, 0);
}

std::string local_etcd::origin() const {
  return fmt::format("{}://127.0.0.1:{}", certificates_.empty() ? "http" : "https", port());
}

absl::StatusOr<json> local_etcd::try_call(const std::string& path, const json& request) const {
  etcd_connection connection{certificates_, 30s};
  DYNAMO_ASSIGN_OR_RETURN(const auto text, connection.post(origin() + "/v3/" + path, dump_json(request)));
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
