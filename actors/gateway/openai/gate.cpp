#include "actors/gateway/openai/gate.hpp"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>

#include <algorithm>
#include <cstdlib>

#include "actors/gateway/access/tenant_directory.hpp"

namespace dynamo::openai {
namespace {

std::string bearer_key(const http::request& message) {
  const std::string scheme = "Bearer ";
  const std::string offered{message.header("authorization")};
  return absl::StartsWithIgnoreCase(offered, scheme)
             ? std::string{absl::StripLeadingAsciiWhitespace(offered.substr(scheme.size()))}
             : "";
}

std::optional<http::refusal> check_admin(const model_catalog& catalog, const http::request& message) {
  const auto& variable = catalog.settings.admin_key_env();
  const char* key = std::getenv(variable.c_str());
  if (key == nullptr || *key == '\0')
    return http::refusal{
        403, fmt::format("{} this route needs an admin key: start the server with one in the environment variable {}",
                         catalog.tenants ? "with API keys," : "beyond loopback", variable)};
  // The time that digests take to compare says nothing of the key.
  if (digest_of_key(bearer_key(message)) == digest_of_key(key))
    return std::nullopt;
  return http::refusal{
      401,
      fmt::format("this route needs the header 'Authorization: Bearer KEY', with the key that the server has in {}",
                  variable)};
}

std::string printable_header(const http::request& message, std::string_view name) {
  const auto text = message.header(name);
  return std::ranges::all_of(text, absl::ascii_isprint) ? std::string{text} : "";
}

}  // namespace

std::optional<http::refusal> check_access(audience wanted, bool is_loopback, const model_catalog& catalog,
                                          const http::request& message, std::shared_ptr<tenant>& payer) {
  if (wanted == audience::anyone || (!catalog.tenants && (is_loopback || wanted != audience::operators)))
    return std::nullopt;
  if (wanted != audience::clients)
    return check_admin(catalog, message);
  // Anthropic's clients may send both.
  payer = catalog.tenants->identify(bearer_key(message));
  if (!payer)
    payer = catalog.tenants->identify(message.header("x-api-key"));
  if (payer)
    return std::nullopt;
  const bool has_none = bearer_key(message).empty() && message.header("x-api-key").empty();
  return http::refusal{401, has_none
                                ? "this server needs an API key, as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
                                : "this API key is not known"};
}

std::string allowed_origin(const model_catalog& catalog, const http::request& message) {
  auto origin = printable_header(message, "origin");
  const auto admits = [&](const std::string& listed) {
    return listed == "*" || absl::EqualsIgnoreCase(listed, origin);
  };
  return std::ranges::any_of(catalog.settings.access().cors_origins(), admits) ? std::move(origin) : "";
}

http::response preflight_reply(const http::request& message, const std::string& methods) {
  return {.headers = {{"Access-Control-Allow-Methods", methods},
                      {"Access-Control-Allow-Headers", printable_header(message, "access-control-request-headers")},
                      {"Access-Control-Max-Age", "600"}}};
}

}  // namespace dynamo::openai
