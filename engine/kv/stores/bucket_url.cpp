#include "engine/kv/stores/bucket_url.hpp"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <curl/curl.h>

#include <algorithm>
#include <memory>
#include <vector>

namespace dynamo {
namespace {

constexpr std::size_t max_path_bytes = 512;  // S3 allows keys of 1024 bytes, and ours add to the prefix.

bool is_origin(const std::string& text) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> url{curl_url(), curl_url_cleanup};
  return std::ranges::all_of(text, absl::ascii_isgraph) &&
         curl_url_set(url.get(), CURLUPART_URL, text.c_str(), 0) == CURLUE_OK;
}

bool is_plain_part(const std::string& part) {
  const auto is_plain = [](unsigned char c) { return absl::ascii_isalnum(c) || c == '.' || c == '-' || c == '_'; };
  return !part.empty() && part != "." && part != ".." && std::ranges::all_of(part, is_plain);
}

}  // namespace

absl::StatusOr<bucket_url> parse_bucket_url(std::string_view text) {
  if (text.find_first_of("@?#") != std::string_view::npos)
    return invalid(
        "object_cache_url takes no user, password or query; credentials come from AWS_ACCESS_KEY_ID and "
        "AWS_SECRET_ACCESS_KEY");
  if (!text.starts_with("http://") && !text.starts_with("https://"))
    return invalid("object_cache_url must have the form http(s)://HOST[:PORT]/BUCKET[/PREFIX]");
  const auto slash = std::min(text.find('/', text.find("//") + 2), text.size());
  const std::string origin{text.substr(0, slash)};
  if (!is_origin(origin))
    return invalid("object_cache_url has no valid host and port");
  auto path = text.substr(std::min(slash + 1, text.size()));
  if (path.ends_with('/'))
    path.remove_suffix(1);
  if (path.empty())
    return invalid("object_cache_url needs a bucket after the host, as in http://localhost:8333/BUCKET");
  const std::vector<std::string> parts = absl::StrSplit(std::string{path}, '/');
  if (path.size() > max_path_bytes || !std::ranges::all_of(parts, is_plain_part))
    return invalid(
        "the bucket and prefix in object_cache_url must be names of ASCII letters, digits, '.', '-' and '_', joined "
        "by '/', in at most {} bytes",
        max_path_bytes);
  bucket_url result{.bucket = origin + "/" + parts.front()};
  if (parts.size() > 1)
    result.prefix = std::string{path.substr(parts.front().size() + 1)} + "/";
  return result;
}

}  // namespace dynamo
