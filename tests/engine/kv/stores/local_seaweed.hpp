#pragma once

#include <array>
#include <csignal>

#include "base/files.hpp"
#include "engine/kv/stores/s3_client.hpp"
#include "store_rig.hpp"
#include "support/loopback.hpp"
#include "support/process.hpp"

namespace dynamo::test {

/// A real S3 server on loopback that checks signatures. It has one bucket, since each takes volumes of its own.
class local_seaweed {
public:
  static constexpr auto access_key = "tester";
  static constexpr auto secret_key = "not-a-real-secret";

  /// Running, and the same for the whole program. Skips and returns null if SeaweedFS is absent.
  static local_seaweed* shared() {
    if (find_program("weed").empty()) {
      skip("SeaweedFS (weed) is neither in .cache/bin nor on the PATH");
      return nullptr;
    }
    static local_seaweed server;
    if (server.pid_ == 0)
      server.start();
    server.signal(SIGCONT);
    return &server;
  }

  local_seaweed(const local_seaweed&) = delete;
  local_seaweed& operator=(const local_seaweed&) = delete;
  ~local_seaweed() { kill(); }

  void kill() { kill_child(pid_); }
  void signal(int number) const { ::kill(pid_, number); }
  pid_t pid() const { return pid_; }

  std::string origin() const { return fmt::format("http://127.0.0.1:{}", ports_.front().number); }
  std::string bucket() const { return origin() + "/blocks"; }

  /// Sends one request, and returns the body of the answer.
  static absl::StatusOr<std::string> call(s3_request::verb method, const std::string& url, std::string body = {}) {
    s3_client client{{.region = "us-east-1", .access_key = access_key, .secret_key = secret_key}};
    std::string answer;
    const auto result = store_rig::await([&](const auto& done) {
      client.send({.count = 1,
                   .make = [&](int) { return s3_request{method, url, {std::as_writable_bytes(std::span{body})}}; },
                   .check =
                       [&](int, const s3_reply& reply) {
                         answer = reply.text;
                         return absl::OkStatus();
                       },
                   .done = done});
    });
    DYNAMO_RETURN_IF_ERROR(result.status);
    return answer;
  }

private:
  local_seaweed() = default;

  void start() {
    ::setenv("no_proxy", "127.0.0.1", 1);
    const auto data = source_path("tests/data/seaweedfs").string();
    std::vector<std::string> words{find_program("weed"), "server", "-options=" + data + "/options",
                                   "-s3.config=" + data + "/s3.json"};
    const auto* port = ports_.data();
    for (const auto* part : {"s3", "master", "volume", "filer"}) {
      for (const auto* kind : {"", ".grpc"})
        words.push_back(fmt::format("-{}.port{}={}", part, kind, port++->number));
    }
    const auto log = folder_.path() / "log";
    pid_ = spawn(std::move(words), log);
    const auto stores = [&] {
      call(s3_request::verb::put, bucket()).IgnoreError();
      return call(s3_request::verb::put, bucket() + "/probe", "x").ok();
    };
    REQUIRE_MESSAGE(eventually(stores), read_text_file(log, 1 << 20).value_or(""));
  }

  scratch_folder folder_;
  std::array<reserved_port, 8> ports_;
  pid_t pid_ = 0;
};

}  // namespace dynamo::test
