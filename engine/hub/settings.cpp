#include "engine/hub/settings.hpp"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <initializer_list>

#include "base/files.hpp"

namespace dynamo::hub {
namespace {

/// The first of the variables `names` that is not empty.
std::string variable(std::initializer_list<const char*> names, const std::string& fallback = {}) {
  for (const auto* name : names)
    if (const char* value = std::getenv(name); value != nullptr && *value != '\0')
      return value;
  return fallback;
}

bool is_true(const std::string& value) {
  const auto lower = absl::AsciiStrToLower(value);
  return lower == "1" || lower == "true" || lower == "yes" || lower == "on";
}

void read_seconds(const char* name, std::chrono::milliseconds& timeout) {
  if (std::int64_t seconds = 0; absl::SimpleAtoi(variable({name}), &seconds) && seconds > 0)
    timeout = std::min<std::chrono::seconds>(std::chrono::seconds{seconds}, std::chrono::days{1});
}

std::filesystem::path home_folder() {
  if (const auto home = variable({"HOME"}); !home.empty())
    return home;
  const auto* user = ::getpwuid(::getuid());
  return user != nullptr ? user->pw_dir : "/";
}

}  // namespace

settings settings_from_environment() {
  const auto home = expand_home(variable({"HF_HOME"}, variable({"XDG_CACHE_HOME"}, "~/.cache") + "/huggingface"));
  settings result{
      .cache = expand_home(variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub")),
      .endpoint = variable({"HF_ENDPOINT"}, "https://huggingface.co"),
      .token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}),
      .offline = is_true(variable({"HF_HUB_OFFLINE"})),
      .ca_file = variable({"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"}),
      .ca_folder = variable({"SSL_CERT_DIR"}),
  };
  while (result.endpoint.ends_with('/'))
    result.endpoint.pop_back();
  if (result.token.empty())
    result.token = read_text_file(expand_home(variable({"HF_TOKEN_PATH"}, home / "token")), 65536).value_or("");
  absl::StripAsciiWhitespace(&result.token);
  read_seconds("HF_HUB_ETAG_TIMEOUT", result.describe_timeout);
  read_seconds("HF_HUB_DOWNLOAD_TIMEOUT", result.stall_timeout);
  return result;
}

std::filesystem::path expand_home(const std::string& path) {
  return path.starts_with("~/") ? home_folder().string() + path.substr(1) : path;
}

}  // namespace dynamo::hub
