#include "media/fetching/download.hpp"

#include <absl/strings/ascii.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <cstdlib>
#include <cstring>

#include "base/units.hpp"

namespace dynamo::media {
namespace {

constexpr std::size_t max_header_bytes = 128 << 10;

std::string url_part(CURLU* url, CURLUPart part) {
  char* text = nullptr;
  if (curl_url_get(url, part, &text, 0) != CURLUE_OK)
    return {};
  const std::unique_ptr<char, void (*)(void*)> owner{text, curl_free};
  return text;
}

bool is_redirect(long status) {
  return status == 301 || status == 302 || status == 303 || status == 307 || status == 308;
}

/// 203 is the whole file too, by way of a cache that may have changed it.
bool is_whole_file(long status) {
  return status == 200 || status == 203;
}

}  // namespace

absl::StatusOr<std::unique_ptr<download>> download::make(const std::string& url, const fetch_options& options) {
  auto rule = address_rule::make(options.allowed_hosts);
  if (!rule.ok())
    return invalid("cannot be fetched: among the allowed hosts, {}", message_of(rule.status()));
  auto result = std::make_unique<download>(*std::move(rule), options.max_bytes);
  DYNAMO_RETURN_IF_ERROR(result->aim(std::string{absl::StripAsciiWhitespace(url)}));
  return result;
}

download::download(address_rule rule, std::uint64_t max_bytes) : rule_{std::move(rule)}, max_bytes_{max_bytes} {
  DYNAMO_ASSERT(curl_ != nullptr && url_ != nullptr);
  CURL* curl = handle();
  // Servers that choose a format by this header would otherwise be free to send AVIF.
  headers_.reset(curl_slist_append(nullptr, "Accept: image/jpeg, image/png, image/webp, */*;q=0.1"));
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers_.get());
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "dynamo-run");
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  // The rule sees only sockets that are opened for this request, to the host itself.
  curl_easy_setopt(curl, CURLOPT_PROXY, "");
  curl_easy_setopt(curl, CURLOPT_FRESH_CONNECT, 1L);
  curl_easy_setopt(curl, CURLOPT_FORBID_REUSE, 1L);
  // Without this, giving up on a request waits for its name to be resolved, and so would all the others.
  curl_easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L);
  if (const char* file = std::getenv("SSL_CERT_FILE"); file != nullptr && *file != '\0')
    curl_easy_setopt(curl, CURLOPT_CAINFO, file);
  if (const char* folder = std::getenv("SSL_CERT_DIR"); folder != nullptr && *folder != '\0')
    curl_easy_setopt(curl, CURLOPT_CAPATH, folder);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 128L << 10);
  curl_easy_setopt(curl, CURLOPT_OPENSOCKETFUNCTION, on_open);
  curl_easy_setopt(curl, CURLOPT_OPENSOCKETDATA, this);
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, this);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, this);
}

/// After the first, a URL may be relative to the one before.
absl::Status download::aim(const std::string& url) {
  constexpr unsigned lenient = CURLU_ALLOW_SPACE | CURLU_URLENCODE | CURLU_NON_SUPPORT_SCHEME;
  const bool parsed =
      url.find('\0') == std::string::npos && curl_url_set(url_.get(), CURLUPART_URL, url.c_str(), lenient) == CURLUE_OK;
  const auto scheme = parsed ? url_part(url_.get(), CURLUPART_SCHEME) : "";
  if (scheme != "http" && scheme != "https") {
    if (redirects_ > 0)
      return invalid("cannot be fetched: {} redirects to what is not an http or https URL", hop_.host);
    return invalid("cannot be fetched: its URL is not a valid http, https or data URL");
  }
  auto host = url_part(url_.get(), CURLUPART_HOST);
  constexpr std::size_t max_host_bytes = 255;
  if (host.size() > max_host_bytes)
    return invalid("cannot be fetched: its host name is longer than {} bytes", max_host_bytes);
  hop_ = {.host = std::move(host)};
  curl_easy_setopt(handle(), CURLOPT_CURLU, url_.get());
  return absl::OkStatus();
}

std::optional<absl::StatusOr<std::string>> download::finish(CURLcode code) {
  if (hop_.too_large)
    return invalid("is larger than the limit of {}", format_bytes(max_bytes_));
  if (hop_.header_bytes > max_header_bytes)
    return invalid("cannot be fetched: {} sent more than {} of headers", hop_.host, format_bytes(max_header_bytes));
  const long status = http_status();
  if (status < 200 || (is_whole_file(status) && code != CURLE_OK))
    return transfer_error(code);
  if (is_whole_file(status))
    return std::move(hop_.body);
  curl_header* location = nullptr;
  if (!is_redirect(status) || curl_easy_header(handle(), "Location", 0, CURLH_HEADER, -1, &location) != CURLHE_OK)
    return invalid("cannot be fetched: {} answered with HTTP status {}", hop_.host, status);
  if (++redirects_ > max_redirects)
    return invalid("cannot be fetched: it is redirected more than {} times", max_redirects);
  if (auto aimed = aim(location->value); !aimed.ok())
    return aimed;
  return std::nullopt;
}

absl::Status download::transfer_error(CURLcode code) const {
  const auto host = redirects_ == 0 ? hop_.host : fmt::format("it is redirected to {}, which", hop_.host);
  if (!hop_.dialled && !hop_.refused_kind.empty())
    return invalid("cannot be fetched: {} has an address that is {}, not public, and is not among the allowed hosts",
                   host, hop_.refused_kind);
  switch (code) {
    case CURLE_COULDNT_RESOLVE_HOST:
      return invalid("cannot be fetched: {} cannot be resolved", host);
    case CURLE_COULDNT_CONNECT:
      return invalid("cannot be fetched: {} cannot be connected to", host);
    case CURLE_PEER_FAILED_VERIFICATION:
      return invalid("cannot be fetched: {} has a certificate that cannot be verified", host);
    case CURLE_PARTIAL_FILE:
      return invalid("cannot be fetched: {} closed the connection before the end of the file", host);
    case CURLE_UNSUPPORTED_PROTOCOL:
      return invalid("cannot be fetched: {} does not answer in HTTP", host);
    default:
      return invalid("cannot be fetched: {} gave no usable answer ({})", host, curl_easy_strerror(code));
  }
}

long download::http_status() const {
  long status = 0;
  curl_easy_getinfo(handle(), CURLINFO_RESPONSE_CODE, &status);
  return status;
}

curl_socket_t download::on_open(void* context, curlsocktype /*purpose*/, curl_sockaddr* peer) {
  auto& self = *static_cast<download*>(context);
  // The address runs on past the end of its member.
  const auto* raw = reinterpret_cast<const char*>(peer) + offsetof(curl_sockaddr, addr);
  ip_address address{};
  std::uint16_t port = 0;
  if (peer->family == AF_INET) {
    sockaddr_in v4{};
    std::memcpy(&v4, raw, sizeof v4);
    address = map_ipv4(&v4.sin_addr);
    port = ntohs(v4.sin_port);
  } else if (peer->family == AF_INET6) {
    sockaddr_in6 v6{};
    std::memcpy(&v6, raw, sizeof v6);
    std::memcpy(address.data(), &v6.sin6_addr, address.size());
    port = ntohs(v6.sin6_port);
  } else {
    return CURL_SOCKET_BAD;
  }
  if (!self.rule_.admits(self.hop_.host, address, port)) {
    self.hop_.refused_kind = non_public_kind(address);
    return CURL_SOCKET_BAD;
  }
  self.hop_.dialled = true;
  return ::socket(peer->family, peer->socktype | SOCK_CLOEXEC, peer->protocol);
}

/// Returning 0 from this or the next ends the request.
std::size_t download::on_header(char* bytes, std::size_t /*size*/, std::size_t count, void* context) {
  auto& self = *static_cast<download*>(context);
  self.hop_.header_bytes += count;
  if (self.hop_.header_bytes > max_header_bytes)
    return 0;
  const std::string_view line{bytes, count};
  const long status = self.http_status();
  if ((line != "\r\n" && line != "\n") || status < 200)
    return count;
  // The headers have ended, and only a file that may fit is worth waiting for.
  if (!is_whole_file(status))
    return 0;
  curl_off_t declared = -1;
  curl_easy_getinfo(self.handle(), CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, &declared);
  self.hop_.too_large = declared > 0 && static_cast<std::uint64_t>(declared) > self.max_bytes_;
  return self.hop_.too_large ? 0 : count;
}

std::size_t download::on_body(char* bytes, std::size_t /*size*/, std::size_t count, void* context) {
  auto& self = *static_cast<download*>(context);
  self.hop_.too_large = self.hop_.body.size() + count > self.max_bytes_;
  if (self.hop_.too_large)
    return 0;
  try {
    self.hop_.body.append(bytes, count);
  } catch (const std::bad_alloc&) {  // It must not pass through curl.
    return 0;
  }
  return count;
}

}  // namespace dynamo::media
