#include "engine/kv/stores/s3_client.hpp"

#include <absl/strings/ascii.h>
#include <curl/curl.h>

#include <algorithm>
#include <cstdlib>
#include <list>
#include <mutex>
#include <pugixml.hpp>
#include <thread>

namespace dynamo {
namespace {

using namespace std::chrono_literals;
using absl::StatusCode;
using std::chrono::steady_clock;
using verb = s3_request::verb;

constexpr auto silence_limit = 3s;   // Connecting counts too.
constexpr auto request_limit = 30s;  // Against a server that trickles.
constexpr int busy_poll_ms = 200;
constexpr int idle_poll_ms = 3'600'000;
constexpr std::size_t max_text_bytes = std::size_t{8} << 20;
constexpr long buffer_bytes = 256L << 10;
constexpr std::size_t lane_count = 4;

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

/// Such as "NoSuchBucket". The rest of an error's body may repeat the request, and with it the session token.
std::string error_code_in(const std::string& body) {
  pugi::xml_document document;
  document.load_buffer(body.data(), body.size());
  std::string code = document.child("Error").child_value("Code");
  return code.size() <= 64 && std::ranges::all_of(code, absl::ascii_isalnum) ? code : "";
}

/// One request, and what libcurl's callbacks need.
class exchange {
public:
  exchange(s3_request request, const s3_settings& settings, curl_slist* headers)
      : request_{std::move(request)}, is_signed_{!settings.access_key.empty()} {
    CURL* curl = handle();
    DYNAMO_ASSERT(curl != nullptr);
    curl_easy_setopt(curl, CURLOPT_URL, request_.url.c_str());
    // HTTP/2 would put the lanes on one connection.
    curl_easy_setopt(curl, CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
    curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L);  // Giving up does not wait for a name server.
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, long{request_limit.count()});
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, this);
    if (!settings.ca_file.empty())
      curl_easy_setopt(curl, CURLOPT_CAINFO, settings.ca_file.c_str());
    if (is_signed_) {
      curl_easy_setopt(curl, CURLOPT_AWS_SIGV4, fmt::format("aws:amz:{}:s3", settings.region).c_str());
      curl_easy_setopt(curl, CURLOPT_USERNAME, settings.access_key.c_str());
      curl_easy_setopt(curl, CURLOPT_PASSWORD, settings.secret_key.c_str());
    }
    set_method();
  }
  exchange(const exchange&) = delete;
  exchange& operator=(const exchange&) = delete;
  ~exchange() = default;

  CURL* handle() const { return curl_.get(); }
  const s3_reply& reply() const { return reply_; }
  bool is_silent(steady_clock::time_point now) const { return now - last_heard_ > silence_limit; }

  absl::Status failure(StatusCode code, std::string_view cause) const {
    constexpr std::array actions{"find", "read", "write", "delete"};
    const auto query = request_.url.find('?');
    const auto* action = query != std::string::npos ? "list" : actions.at(static_cast<std::size_t>(request_.method));
    return make_error(code, "cannot {} {}: {}", action, request_.url.substr(0, query), cause);
  }

  absl::Status outcome(CURLcode code) const {
    const auto http = http_status();
    if (http >= 300)
      return refusal(http);
    if (code == CURLE_OK || reply_.size > room())
      return absl::OkStatus();
    return failure(code == CURLE_OPERATION_TIMEDOUT ? StatusCode::kDeadlineExceeded : StatusCode::kUnavailable,
                   curl_easy_strerror(code));
  }

private:
  void set_method() {
    CURL* curl = handle();
    if (request_.method == verb::head) {
      curl_easy_setopt(curl, CURLOPT_NOBODY, 1L);
    } else if (request_.method == verb::remove) {
      curl_easy_setopt(curl, CURLOPT_CUSTOMREQUEST, "DELETE");
    } else if (request_.method == verb::get) {
      curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, buffer_bytes);
    } else {
      curl_easy_setopt(curl, CURLOPT_UPLOAD, 1L);
      curl_easy_setopt(curl, CURLOPT_INFILESIZE_LARGE, static_cast<curl_off_t>(room()));
      // libcurl 7 would sign the empty header that takes "Expect" away, so it is sent and not waited for.
      curl_easy_setopt(curl, CURLOPT_EXPECT_100_TIMEOUT_MS, 0L);
      curl_easy_setopt(curl, CURLOPT_READFUNCTION, on_upload);
      curl_easy_setopt(curl, CURLOPT_READDATA, this);
      curl_easy_setopt(curl, CURLOPT_SEEKFUNCTION, on_rewind);
      curl_easy_setopt(curl, CURLOPT_SEEKDATA, this);
    }
  }

  std::size_t room() const { return request_.parts[0].size() + request_.parts[1].size(); }

  /// The rest of the part that holds `offset`.
  std::span<std::byte> part_at(std::size_t offset) const {
    const auto& [first, second] = request_.parts;
    return offset < first.size() ? first.subspan(offset) : second.subspan(offset - first.size());
  }

  long http_status() const {
    long status = 0;
    curl_easy_getinfo(handle(), CURLINFO_RESPONSE_CODE, &status);
    return status;
  }

  absl::Status refusal(long http) const {
    const auto code = error_code_in(reply_.text);
    const auto answer = fmt::format("the answer was HTTP {}{}{}", http, code.empty() ? "" : " ", code);
    if (code == "NoSuchBucket")
      return failure(StatusCode::kFailedPrecondition, "the bucket does not exist; create it first");
    if (http == 404 && request_.method == verb::remove)
      return absl::OkStatus();
    if (http == 404 && request_.method != verb::put)
      return failure(StatusCode::kNotFound, answer);
    if (http == 401 || http == 403)
      return failure(StatusCode::kPermissionDenied,
                     answer + (is_signed_ ? "; check" : "; set") + " AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
    if (http <= 400)
      return failure(StatusCode::kFailedPrecondition, answer + "; check object_cache_url and object_cache_region");
    return failure(StatusCode::kUnavailable, answer);
  }

  bool take(std::string_view bytes) {
    last_heard_ = steady_clock::now();
    if (request_.method != verb::get || room() == 0 || http_status() >= 300) {
      reply_.text.append(bytes);
      return reply_.text.size() <= max_text_bytes;
    }
    auto offset = std::exchange(reply_.size, reply_.size + bytes.size());
    while (reply_.size <= room() && !bytes.empty()) {
      const auto part = part_at(offset);
      const auto count = bytes.copy(reinterpret_cast<char*>(part.data()), part.size());
      bytes.remove_prefix(count);
      offset += count;
    }
    return bytes.empty();
  }

  static std::size_t on_body(char* data, std::size_t /*one*/, std::size_t size, void* context) {
    return static_cast<exchange*>(context)->take({data, size}) ? size : CURL_WRITEFUNC_ERROR;
  }

  static std::size_t on_upload(char* buffer, std::size_t /*one*/, std::size_t size, void* context) {
    auto& self = *static_cast<exchange*>(context);
    const auto part = self.part_at(self.sent_);
    const auto count = std::min(size, part.size());
    std::copy_n(part.data(), count, reinterpret_cast<std::byte*>(buffer));
    self.sent_ += count;
    self.last_heard_ = steady_clock::now();
    return count;
  }

  /// libcurl starts again if the server had closed the connection that it reused.
  static int on_rewind(void* context, curl_off_t offset, int /*from_start*/) {
    static_cast<exchange*>(context)->sent_ = static_cast<std::size_t>(offset);
    return CURL_SEEKFUNC_OK;
  }

  s3_request request_;
  bool is_signed_;
  s3_reply reply_;
  std::size_t sent_ = 0;
  steady_clock::time_point last_heard_ = steady_clock::now();
  std::unique_ptr<CURL, void (*)(CURL*)> curl_{curl_easy_init(), curl_easy_cleanup};
};

struct running_series {
  s3_series series;
  transfer_result result{.blocks = series.count};  // Its count falls to the first request that fails.
  int started = 0;
  int under_way = 0;

  void fail_at(int index, const absl::Status& cause) {
    if (index < result.blocks)
      result = {index, cause};
  }
};

struct flight {
  running_series* owner;
  int index;
  std::unique_ptr<exchange> request;
};

}  // namespace

class s3_client::loop {
public:
  explicit loop(s3_settings settings) : settings_{std::move(settings)} {
    DYNAMO_ASSERT(multi_ != nullptr && headers_ != nullptr);
    if (!settings_.session_token.empty())
      curl_slist_append(headers_.get(), ("x-amz-security-token: " + settings_.session_token).c_str());
    curl_multi_setopt(multi_.get(), CURLMOPT_MAXCONNECTS, long{lane_count * lane_width});
    thread_ = std::jthread{[this](const std::stop_token& stop) { run(stop); }};
  }

  /// Callbacks may still use the client, so this comes before its end.
  void stop() {
    thread_.request_stop();
    curl_multi_wakeup(multi_.get());
    thread_.join();
  }

  void post(std::function<void()> task) {
    const std::scoped_lock lock{mutex_};
    tasks_.push_back(std::move(task));
    curl_multi_wakeup(multi_.get());
  }

  void add(s3_series series) { lane_of(series).push_back({std::move(series)}); }

private:
  std::list<running_series>& lane_of(const s3_series& series) {
    return lanes_.at(static_cast<std::size_t>(series.way));
  }

  void run(const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      for (const auto& task : take_tasks())
        task();
      int running = 0;
      curl_multi_perform(multi_.get(), &running);
      land_ended();
      for (auto& lane : lanes_)
        advance(lane);
      curl_multi_poll(multi_.get(), nullptr, 0, flights_.empty() ? idle_poll_ms : busy_poll_ms, nullptr);
    }
    for (const auto& each : flights_)
      curl_multi_remove_handle(multi_.get(), each.request->handle());
    flights_.clear();
  }

  std::vector<std::function<void()>> take_tasks() {
    const std::scoped_lock lock{mutex_};
    return std::exchange(tasks_, {});
  }

  void land_ended() {
    int left = 0;
    while (const auto* message = curl_multi_info_read(multi_.get(), &left)) {
      const auto ended =
          std::ranges::find(flights_, message->easy_handle, [](const flight& each) { return each.request->handle(); });
      land(ended, ended->request->outcome(message->data.result));
    }
    const auto now = steady_clock::now();
    for (auto next = flights_.begin(); next != flights_.end();) {
      if (const auto each = next++; each->request->is_silent(now))
        land(each, each->request->failure(StatusCode::kDeadlineExceeded,
                                          fmt::format("the server was silent for {} s", silence_limit.count())));
    }
  }

  void land(std::list<flight>::iterator ended, absl::Status status) {
    auto& owner = *ended->owner;
    curl_multi_remove_handle(multi_.get(), ended->request->handle());
    if (status.ok() && owner.series.check)
      status = owner.series.check(ended->index, ended->request->reply());
    if (!status.ok())
      owner.fail_at(ended->index, status);
    // Or those that queue behind it would each wait as long in turn.
    if (absl::IsDeadlineExceeded(status)) {
      for (auto& other : lane_of(owner.series))
        other.fail_at(other.started, status);
    }
    --owner.under_way;
    flights_.erase(ended);
  }

  void advance(std::list<running_series>& lane) {
    int free = lane_width;
    for (const auto& each : lane)
      free -= each.under_way;
    for (auto next = lane.begin(); next != lane.end();) {
      const auto each = next++;
      for (; free > 0 && each->started < each->result.blocks; --free)
        start(*each);
      if (each->under_way == 0 && each->started >= each->result.blocks) {
        each->series.done(each->result);
        lane.erase(each);
      }
    }
  }

  void start(running_series& owner) {
    auto request = std::make_unique<exchange>(owner.series.make(owner.started), settings_, headers_.get());
    curl_multi_add_handle(multi_.get(), request->handle());
    flights_.push_back({&owner, owner.started++, std::move(request)});
    ++owner.under_way;
  }

  const s3_settings settings_;
  // S3 requires this header, which libcurl 7 does not add. Blocks have a checksum of their own.
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers_{
      curl_slist_append(nullptr, "x-amz-content-sha256: UNSIGNED-PAYLOAD"), curl_slist_free_all};
  std::unique_ptr<CURLM, CURLMcode (*)(CURLM*)> multi_{curl_multi_init(), curl_multi_cleanup};
  std::array<std::list<running_series>, lane_count> lanes_;
  std::list<flight> flights_;
  std::mutex mutex_;  // For the tasks.
  std::vector<std::function<void()>> tasks_;
  std::jthread thread_;
};

s3_client::s3_client(s3_settings settings) : loop_{std::make_unique<loop>(std::move(settings))} {}

s3_client::~s3_client() {
  loop_->stop();
}

void s3_client::send(s3_series series) {
  post([this, series = std::move(series)]() mutable { loop_->add(std::move(series)); });
}

void s3_client::post(std::function<void()> task) {
  loop_->post(std::move(task));
}

absl::StatusOr<s3_settings> s3_settings_from_environment(const std::string& region) {
  s3_settings settings{.region = region.empty() ? "us-east-1" : region, .ca_file = variable("AWS_CA_BUNDLE")};
  if (settings.ca_file.empty())
    settings.ca_file = variable("SSL_CERT_FILE");
  for (const auto& [name, value] : {std::pair{"AWS_ACCESS_KEY_ID", &settings.access_key},
                                    {"AWS_SECRET_ACCESS_KEY", &settings.secret_key},
                                    {"AWS_SESSION_TOKEN", &settings.session_token}}) {
    *value = variable(name);
    if (std::ranges::any_of(*value, absl::ascii_iscntrl))
      return invalid("{} holds a line break or another control character", name);
  }
  if (settings.access_key.empty() != settings.secret_key.empty())
    return invalid("object_cache needs both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither");
  if (settings.access_key.empty())
    settings.session_token.clear();
  return settings;
}

}  // namespace dynamo
