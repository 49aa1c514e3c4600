#pragma once

#include <absl/strings/escaping.h>
#include <httplib.h>
#include <openssl/sha.h>

#include <array>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "support/environment.hpp"

namespace dynamo::test {

inline std::string sha256_hex(const std::string& content) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(content.data()), content.size(), digest.data());
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), digest.size()});
}

/// An HTTP server on loopback that calls `handler` for every request.
class loopback_server {
public:
  explicit loopback_server(httplib::Server::Handler handler) {
    server_.Put(".*", handler);
    server_.Get(".*", std::move(handler));
    port_ = server_.bind_to_any_port("127.0.0.1");
    REQUIRE(port_ > 0);
    server_.set_tcp_nodelay(true).set_keep_alive_max_count(1);
    thread_ = std::jthread{[this] { server_.listen_after_bind(); }};
    while (!server_.is_running())
      std::this_thread::yield();
  }
  ~loopback_server() { server_.stop(); }

  std::string url() const { return fmt::format("http://127.0.0.1:{}", port_); }

private:
  httplib::Server server_;
  int port_ = 0;
  std::jthread thread_;
};

/// Serves the model "acme/tiny" as huggingface.co does: small files behind a relative redirect, and safetensors behind
/// a redirect to a second server. Change its fields only between downloads.
class mock_hub {
public:
  struct seen_request {
    std::string method;
    std::string file;
    std::string range;
    std::string authorization;
    bool at_storage;
  };

  std::string commit = std::string(40, 'a');
  std::string branch = "main";
  std::map<std::string, std::string> files;
  /// Like a mirror: no redirects and no error codes.
  bool plain = false;
  /// Answers a request itself by returning true.
  std::function<bool(const httplib::Request&, httplib::Response&)> intercept;

  // Faults in the bodies of safetensors files.
  bool ignores_ranges = false;
  std::size_t drop_after_bytes = std::string::npos;
  bool stalls_once = false;
  std::function<void(std::string&)> tamper;

  std::string url() const { return hub_.url(); }

  /// The requests since the last call.
  std::vector<seen_request> take_requests() {
    const std::scoped_lock lock{mutex_};
    return std::exchange(requests_, {});
  }

private:
  static std::string file_of(const httplib::Request& request) {
    const auto in_folder = request.path.find("/1_Pooling/");
    return request.path.substr((in_folder != std::string::npos ? in_folder : request.path.rfind('/')) + 1);
  }

  void record(const httplib::Request& request, bool at_storage) {
    const std::scoped_lock lock{mutex_};
    requests_.push_back({request.method, file_of(request), request.get_header_value("Range"),
                         request.get_header_value("Authorization"), at_storage});
    request_arrived_.notify_all();
  }

  void refuse(httplib::Response& response, int status, const char* code) const {
    response.status = plain ? 404 : status;
    if (!plain)
      response.set_header("X-Error-Code", code);
  }

  void answer(const httplib::Request& request, httplib::Response& response) {
    record(request, false);
    if (intercept && intercept(request, response))
      return;
    const auto file = file_of(request);
    const auto at = [&](const std::string& revision) {
      return request.path == fmt::format("/acme/tiny/resolve/{}/{}", revision, file);
    };
    const bool redirected = request.path.starts_with("/api/resolve-cache/");
    if (!redirected && !request.path.starts_with("/acme/tiny/"))
      return refuse(response, 401, "RepoNotFound");
    if (!redirected && !at(branch) && !at(commit))
      return refuse(response, 404, "RevisionNotFound");
    if (!files.contains(file))
      return refuse(response, 404, "EntryNotFound");

    const bool large = file.ends_with(".safetensors");
    const auto etag = '"' + sha256_hex(files.at(file)).substr(0, large ? 64 : 40) + '"';
    response.set_header("X-Repo-Commit", commit);
    if (plain || redirected) {
      response.set_header("ETag", large ? etag : "W/" + etag);
      return send(request, response);
    }
    response.set_header("X-Linked-Etag", etag);
    if (large)
      response.set_header("X-Linked-Size", std::to_string(files.at(file).size()));
    response.set_redirect(large ? storage_.url() + "/" + file : "/api/resolve-cache/" + file, large ? 302 : 307);
    response.set_content("Redirecting", "text/plain");
    forget_ranges(request);
  }

  /// httplib applies ranges by itself unless it finds none.
  static void forget_ranges(const httplib::Request& request) { const_cast<httplib::Request&>(request).ranges.clear(); }

  void send(const httplib::Request& request, httplib::Response& response) {
    auto content = files.at(file_of(request));
    if (request.method == "HEAD" || !file_of(request).ends_with(".safetensors"))
      return response.set_content(content, "application/octet-stream");
    if (tamper)
      tamper(content);
    if (ignores_ranges)
      forget_ranges(request);
    const auto provider = [this, content](std::size_t offset, std::size_t length, httplib::DataSink& sink) {
      std::unique_lock lock{mutex_};
      const bool stall = std::exchange(stalls_once, false);
      const auto sent = stall ? length / 2 : std::min(length, drop_after_bytes);
      const auto seen = requests_.size();
      lock.unlock();
      sink.write(content.data() + offset, sent);
      lock.lock();
      if (stall)
        request_arrived_.wait(lock, [&] { return requests_.size() != seen; });
      return sent == length;
    };
    response.set_content_provider(content.size(), "application/octet-stream", provider);
  }

  std::mutex mutex_;
  std::condition_variable request_arrived_;
  std::vector<seen_request> requests_;
  loopback_server storage_{[this](const httplib::Request& request, httplib::Response& response) {
    record(request, true);
    response.set_header("ETag", "\"an-etag-of-the-storage\"");
    send(request, response);
  }};
  loopback_server hub_{[this](const auto& request, auto& response) { answer(request, response); }};
};

}  // namespace dynamo::test
