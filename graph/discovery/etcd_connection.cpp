#include "graph/discovery/etcd_connection.hpp"

#include <absl/strings/str_split.h>
#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <optional>

#include "base/units.hpp"
#include "transport/certificates.hpp"

namespace dynamo {
namespace {

using std::chrono::steady_clock;

constexpr std::size_t max_reply_bytes = 64 << 20;

void use_certificates(CURL* curl, const std::filesystem::path& folder) {
  curl_easy_setopt(curl, CURLOPT_CAINFO, (folder / authority_file).c_str());
  curl_easy_setopt(curl, CURLOPT_SSLCERT, (folder / certificate_file).c_str());
  curl_easy_setopt(curl, CURLOPT_SSLKEY, (folder / key_file).c_str());
  // As between nodes, the graph's own authority vouches for a peer under any name, so the system's must not count.
  curl_easy_setopt(curl, CURLOPT_CAPATH, nullptr);
  curl_easy_setopt(curl, CURLOPT_SSL_VERIFYHOST, 0L);
}

void poll_until(CURLM* multi, time_point deadline) {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - steady_clock::now());
  curl_multi_poll(multi, nullptr, 0, static_cast<int>(std::clamp<std::int64_t>(left.count(), 0, 60'000)), nullptr);
}

}  // namespace

struct etcd_connection::transfer {
  explicit transfer(CURLM* owner) : multi{owner} { DYNAMO_ASSERT(curl != nullptr); }
  transfer(const transfer&) = delete;
  transfer& operator=(const transfer&) = delete;
  ~transfer() {
    curl_multi_remove_handle(multi, curl);
    curl_easy_cleanup(curl);
  }

  static std::size_t on_body(char* data, std::size_t /*one*/, std::size_t size, void* context) {
    auto& received = static_cast<transfer*>(context)->received;
    if (received.size() + size > max_reply_bytes)
      return CURL_WRITEFUNC_ERROR;
    received.append(data, size);
    return size;
  }

  absl::Status failure() const {
    if (result == CURLE_WRITE_ERROR)
      return absl::UnavailableError("the answer is larger than " + format_bytes(max_reply_bytes));
    return absl::UnavailableError(detail.front() != '\0' ? detail.data() : curl_easy_strerror(*result));
  }

  CURLM* multi;
  CURL* curl = curl_easy_init();
  std::array<char, CURL_ERROR_SIZE> detail{};
  std::string received;
  std::optional<CURLcode> result;
};

etcd_connection::etcd_connection(std::string certificates, std::chrono::milliseconds timeout)
    : certificates_{std::move(certificates)},
      timeout_{timeout},
      multi_{nullptr, [](void* multi) { curl_multi_cleanup(multi); }} {
  static const auto initialised = curl_global_init(CURL_GLOBAL_DEFAULT);
  multi_.reset(curl_multi_init());
  DYNAMO_ASSERT(initialised == CURLE_OK && multi_ != nullptr);
}

etcd_connection::~etcd_connection() = default;

std::unique_ptr<etcd_connection::transfer> etcd_connection::start(const std::string& url, const std::string& body) {
  auto result = std::make_unique<transfer>(multi_.get());
  auto* curl = result->curl;
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_COPYPOSTFIELDS, body.c_str());
  curl_easy_setopt(curl, CURLOPT_PROXY, "");
  // HTTP/2 would put the calls on the watch's connection, and keep using one that has gone silent.
  curl_easy_setopt(curl, CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  // Else giving up on a transfer waits for its name lookup.
  curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L);
  curl_easy_setopt(curl, CURLOPT_TCP_KEEPALIVE, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT_MS, static_cast<long>(timeout_.count()));
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, result->detail.data());
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, &transfer::on_body);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, result.get());
  curl_easy_setopt(curl, CURLOPT_PRIVATE, result.get());
  if (url.starts_with("https:"))
    use_certificates(curl, certificates_);
  curl_multi_add_handle(multi_.get(), curl);
  return result;
}

void etcd_connection::advance() {
  int count = 0;
  curl_multi_perform(multi_.get(), &count);
  while (const auto* message = curl_multi_info_read(multi_.get(), &count)) {
    void* owner = nullptr;
    curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &owner);
    static_cast<transfer*>(owner)->result = message->data.result;
  }
}

absl::StatusOr<std::string> etcd_connection::post(const std::string& url, const std::string& body) {
  const auto deadline = steady_clock::now() + timeout_;
  const auto call = start(url, body);
  for (advance(); !call->result; advance()) {
    if (interrupted_)
      return absl::CancelledError("interrupted");
    if (steady_clock::now() >= deadline)
      return make_error(absl::StatusCode::kUnavailable, "no answer within {:g} s", to_milliseconds(timeout_) / 1000);
    poll_until(multi_.get(), deadline);
  }
  if (call->result != CURLE_OK)
    return call->failure();
  return std::move(call->received);
}

void etcd_connection::open_stream(const std::string& url, const std::string& body) {
  stream_ = start(url, body);
}

void etcd_connection::close_stream() {
  stream_.reset();
}

absl::StatusOr<std::vector<std::string>> etcd_connection::take_lines() {
  auto& received = stream_->received;
  const auto end = received.rfind('\n');
  if (end == std::string::npos && stream_->result)
    return stream_->result == CURLE_OK ? absl::UnavailableError("the watch ended") : stream_->failure();
  if (end == std::string::npos)
    return std::vector<std::string>{};
  std::vector<std::string> lines = absl::StrSplit(received.substr(0, end), '\n', absl::SkipWhitespace{});
  received.erase(0, end + 1);
  return lines;
}

void etcd_connection::wait(time_point deadline) {
  const auto has_news = [this] {
    return stream_ && (stream_->result || stream_->received.find('\n') != std::string::npos);
  };
  // The flag keeps a wake-up that came during `post`, whose polling takes libcurl's.
  for (advance(); !has_news() && !interrupted_ && !woken_.exchange(false) && steady_clock::now() < deadline; advance())
    poll_until(multi_.get(), deadline);
}

void etcd_connection::wake() {
  if (!woken_.exchange(true))
    curl_multi_wakeup(multi_.get());
}

void etcd_connection::interrupt() {
  interrupted_ = true;
  curl_multi_wakeup(multi_.get());
}

}  // namespace dynamo
