#include "engine/hub/client.hpp"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <thread>

#include "engine/hub/cache.hpp"

namespace dynamo::hub {
namespace {

using absl::StatusCode;
using std::chrono::steady_clock;

constexpr int max_redirects = 10;
constexpr long connect_timeout_s = 15;
constexpr std::size_t max_ignored_body_bytes = 1 << 20;

long http_status_of(CURL* curl) {
  long status = 0;
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  return status;
}

/// A header of the latest response, or "".
std::string header(CURL* curl, const char* name) {
  curl_header* found = nullptr;
  return curl_easy_header(curl, name, 0, CURLH_HEADER, -1, &found) == CURLHE_OK ? found->value : "";
}

/// The hub describes a large file in its redirect, whereas the storage behind it has etags of its own.
bool describes_linked_file(CURL* curl) {
  return !header(curl, "X-Linked-Etag").empty() && !header(curl, "X-Linked-Size").empty();
}

std::optional<remote_file> description(CURL* curl, const std::string& name) {
  const bool linked = describes_linked_file(curl);
  remote_file file{name, header(curl, "X-Repo-Commit"), header(curl, linked ? "X-Linked-Etag" : "ETag")};
  if (file.etag.starts_with("W/"))
    file.etag.erase(0, 2);
  std::erase(file.etag, '"');
  const bool sized = absl::SimpleAtoi(header(curl, linked ? "X-Linked-Size" : "Content-Length"), &file.size_bytes);
  return sized && is_commit(file.commit) && is_plain_name(file.etag) ? std::optional{file} : std::nullopt;
}

/// Receives one response for libcurl's callbacks.
struct receiver {
  CURL* curl;
  const client::sink* deliver;
  std::uint64_t wanted_offset;
  std::chrono::milliseconds timeout;
  std::stop_token stop;

  steady_clock::time_point last_heard = steady_clock::now();
  std::optional<std::uint64_t> offset;
  std::size_t ignored_bytes = 0;
  absl::Status status;

  absl::Status take(std::string_view bytes) {
    const auto http_status = http_status_of(curl);
    if (deliver == nullptr || (http_status != 200 && http_status != 206)) {
      ignored_bytes += bytes.size();
      if (ignored_bytes > max_ignored_body_bytes)
        return make_error(StatusCode::kUnavailable, "the answer was HTTP {}", http_status);
      return absl::OkStatus();
    }
    if (!offset) {
      offset = http_status == 206 ? wanted_offset : 0;
      if (http_status == 206 && !header(curl, "Content-Range").starts_with(fmt::format("bytes {}-", *offset)))
        return make_error(StatusCode::kUnavailable, "the server sent another range than was asked for");
    }
    DYNAMO_RETURN_IF_ERROR((*deliver)(*offset, bytes));
    *offset += bytes.size();
    last_heard = steady_clock::now();
    return absl::OkStatus();
  }

  static std::size_t on_body(char* data, std::size_t /*one*/, std::size_t size, void* context) {
    auto& self = *static_cast<receiver*>(context);
    self.status = self.take({data, size});
    return self.status.ok() ? size : CURL_WRITEFUNC_ERROR;
  }

  static int on_tick(void* context, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    auto& self = *static_cast<receiver*>(context);
    if (self.stop.stop_requested())
      self.status.Update(absl::CancelledError("the download was cancelled"));
    if (self.status.ok() && steady_clock::now() - self.last_heard > self.timeout)
      self.status = make_error(StatusCode::kUnavailable, "nothing arrived for {:g} s",
                               std::chrono::duration<double>{self.timeout}.count());
    return self.status.ok() ? 0 : 1;
  }
};

absl::Status transport_error(CURLcode code, const std::string& host, const char* detail) {
  const std::string cause = *detail != '\0' ? detail : curl_easy_strerror(code);
  switch (code) {
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
      return make_error(StatusCode::kFailedPrecondition,
                        "cannot trust {} ({}); SSL_CERT_FILE names the authorities to trust", host, cause);
    case CURLE_UNSUPPORTED_PROTOCOL:
    case CURLE_URL_MALFORMAT:
      return make_error(StatusCode::kFailedPrecondition, "{} led to an address that is no HTTP URL", host);
    default:
      return {StatusCode::kUnavailable, cause};
  }
}

}  // namespace

client::client(settings options, std::string repository)
    : settings_{std::move(options)}, repository_{std::move(repository)}, curl_{curl_easy_init(), curl_easy_cleanup} {
  DYNAMO_ASSERT(curl_ != nullptr);
  const auto& endpoint = settings_.endpoint;
  const auto scheme_end = endpoint.find("://");
  const auto authority = scheme_end == std::string::npos ? 0 : scheme_end + 3;
  origin_ = endpoint.substr(0, endpoint.find('/', authority));
  const auto password_end = origin_.rfind('@');
  host_ = origin_.substr(password_end == std::string::npos ? authority : std::max(authority, password_end + 1));
}

absl::StatusOr<std::optional<remote_file>> client::describe(const std::string& revision, const std::string& name) {
  const auto attempt = [&]() -> absl::StatusOr<std::optional<remote_file>> {
    DYNAMO_ASSIGN_OR_RETURN(const auto http_status, request(url_of(revision, name), 0, nullptr));
    // Mirrors give no error code.
    const auto error_code = header(curl_.get(), "X-Error-Code");
    if (http_status == 404 && (error_code.empty() || error_code == "EntryNotFound"))
      return std::nullopt;
    if (http_status >= 400)
      return refusal(http_status, revision);
    if (auto file = description(curl_.get(), name))
      return file;
    return make_error(StatusCode::kFailedPrecondition,
                      "{} gave no valid commit, etag and size for {} of {}; check HF_ENDPOINT and any proxy", host_,
                      name, repository_);
  };
  auto result = attempt();
  for (int failures = 1; pause_for_retry(result.status(), failures); ++failures)
    result = attempt();
  if (absl::IsUnavailable(result.status()))
    return make_error(StatusCode::kUnavailable, "cannot ask {} for the model {}: {}", host_, repository_,
                      message_of(result.status()));
  return result;
}

absl::Status client::read(const remote_file& file, std::uint64_t offset, const sink& deliver) {
  int failures = 0;
  const sink bounded = [&](std::uint64_t position, std::string_view bytes) {
    const auto end = position + bytes.size();
    if (end > file.size_bytes)
      return make_error(StatusCode::kDataLoss, "{} sent more of {} than the {} bytes that it announced", host_,
                        file.name, file.size_bytes);
    // Only new bytes excuse a failure, or a server that ignores ranges could keep this going for ever.
    if (end > offset) {
      offset = end;
      failures = 0;
    }
    return deliver(position, bytes);
  };
  while (offset < file.size_bytes) {
    const auto http_status = request(url_of(file.commit, file.name), offset, &bounded);
    auto status = http_status.status();
    if (status.ok() && *http_status >= 300)
      status = refusal(*http_status, file.commit);
    else if (status.ok() && offset < file.size_bytes)
      status = make_error(StatusCode::kUnavailable, "it ended after {} of {} bytes", offset, file.size_bytes);
    if (status.ok() || pause_for_retry(status, ++failures))
      continue;
    if (!absl::IsUnavailable(status))
      return status;
    return make_error(StatusCode::kUnavailable, "cannot download {} of {} from {} ({}); start again to resume",
                      file.name, repository_, host_, message_of(status));
  }
  return absl::OkStatus();
}

std::string client::url_of(const std::string& revision, const std::string& name) const {
  return fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, repository_,
                     absl::StrReplaceAll(revision, {{"/", "%2F"}}), name);
}

absl::StatusOr<long> client::request(std::string url, std::uint64_t offset, const sink* deliver) {
  if (!origin_.starts_with("https://") && !origin_.starts_with("http://"))
    return invalid("HF_ENDPOINT must begin with https:// or http://");
  if (!std::ranges::all_of(settings_.token, [](char c) { return absl::ascii_isgraph(c); }))
    return invalid("the Hugging Face token holds a space or another character that no token has; check HF_TOKEN");
  for (int hop = 0; hop <= max_redirects; ++hop) {
    DYNAMO_RETURN_IF_ERROR(exchange(url, offset, deliver));
    const char* next = nullptr;
    curl_easy_getinfo(curl_.get(), CURLINFO_REDIRECT_URL, &next);
    if (next == nullptr || (deliver == nullptr && describes_linked_file(curl_.get())))
      return http_status_of(curl_.get());
    url = next;
  }
  return make_error(StatusCode::kFailedPrecondition, "{} redirected more than {} times", host_, max_redirects);
}

absl::Status client::exchange(const std::string& url, std::uint64_t offset, const sink* deliver) {
  CURL* curl = curl_.get();
  const std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers{
      curl_slist_append(nullptr, "Accept-Encoding: identity"), curl_slist_free_all};
  if (!settings_.token.empty() && url.starts_with(origin_ + "/"))
    curl_slist_append(headers.get(), ("Authorization: Bearer " + settings_.token).c_str());
  if (offset > 0)
    curl_slist_append(headers.get(), fmt::format("Range: bytes={}-", offset).c_str());
  receiver response{curl, deliver, offset, deliver != nullptr ? settings_.stall_timeout : settings_.describe_timeout,
                    settings_.stop};
  std::array<char, CURL_ERROR_SIZE> detail{};

  curl_easy_reset(curl);
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_NOBODY, deliver == nullptr ? 1L : 0L);
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "dynamo-run");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, connect_timeout_s);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L * 1024);
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, detail.data());
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, receiver::on_body);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &response);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, receiver::on_tick);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &response);
  if (!settings_.ca_file.empty())
    curl_easy_setopt(curl, CURLOPT_CAINFO, settings_.ca_file.c_str());
  if (!settings_.ca_folder.empty())
    curl_easy_setopt(curl, CURLOPT_CAPATH, settings_.ca_folder.c_str());

  const auto code = curl_easy_perform(curl);
  // The handle outlives this frame, and closing its connections may use either.
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, nullptr);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 1L);
  DYNAMO_RETURN_IF_ERROR(response.status);
  return code == CURLE_OK ? absl::OkStatus() : transport_error(code, host_, detail.data());
}

absl::Status client::refusal(long http_status, const std::string& revision) const {
  const auto error_code = header(curl_.get(), "X-Error-Code");
  const bool anonymous = settings_.token.empty();
  if (error_code == "GatedRepo")
    return make_error(StatusCode::kPermissionDenied, "the model {} is gated: accept its terms on {} {}", repository_,
                      host_, anonymous ? "and set HF_TOKEN" : "with the account that your token belongs to");
  if (error_code == "RevisionNotFound")
    return make_error(StatusCode::kNotFound, "the model {} has no revision {}", repository_, revision);
  // The hub does not tell strangers whether a model is private or missing.
  if (error_code == "RepoNotFound" || (http_status == 401 && anonymous))
    return make_error(StatusCode::kNotFound, "{} is neither a folder nor a model on {}; a private model needs {}",
                      repository_, host_, anonymous ? "HF_TOKEN" : "a token that may read it");
  if (http_status == 401)
    return make_error(StatusCode::kUnauthenticated, "{} refused your token for {}; check HF_TOKEN or the token file",
                      host_, repository_);
  if (http_status == 403)
    return make_error(StatusCode::kPermissionDenied,
                      "{} denies access to the model {} (HTTP 403); check the name and what HF_TOKEN may read", host_,
                      repository_);
  if (http_status == 408 || http_status == 429 || http_status >= 500)
    return make_error(StatusCode::kUnavailable, "the answer was HTTP {}", http_status);
  return make_error(StatusCode::kUnknown, "{} answered HTTP {} for the model {}", host_, http_status, repository_);
}

bool client::pause_for_retry(const absl::Status& status, int failures) const {
  if (!absl::IsUnavailable(status) || failures >= settings_.attempts)
    return false;
  std::this_thread::sleep_for(settings_.retry_pause * (1 << (failures - 1)));
  return true;
}

}  // namespace dynamo::hub
