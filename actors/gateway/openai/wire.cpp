#include "actors/gateway/openai/wire.hpp"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <iterator>

#include "actors/gateway/access/tenant.hpp"
#include "text/utf8.hpp"
#include "transport/error.hpp"

namespace dynamo::openai {
namespace {

/// Clients that split a stream with Python's `splitlines` would end a line at these.
bool breaks_line(char32_t code) {
  return code == 0x85 || code == 0x2028 || code == 0x2029;
}

void append_escaped(std::string& out, std::string_view text) {
  while (!text.empty()) {
    const auto character = first_character(text);
    text.remove_prefix(character.size());
    const auto code = first_code_point(character);
    if (code == '"' || code == '\\')
      (out += '\\') += character;
    else if (code == '\n')
      out += "\\n";
    else if (code < ' ' || breaks_line(code))
      fmt::format_to(std::back_inserter(out), "\\u{:04x}", static_cast<unsigned>(code));
    else
      out += character;
  }
}

struct error_class {
  std::string_view type;
  std::string_view code;
};

error_class classify(int status) {
  switch (status) {
    case 401:
      return {"authentication_error", "invalid_api_key"};
    case 403:
      return {"permission_error", "refused"};
    case 404:
      return {"invalid_request_error", "unknown_url"};
    case 405:
      return {"invalid_request_error", "method_not_allowed"};
    case 409:
      return {"invalid_request_error", "conflict"};
    case 413:
      return {"invalid_request_error", "request_too_large"};
    case 429:
      return {"rate_limit_error", "overloaded"};
    case 500:
      return {"server_error", "internal_error"};
    case 503:
      return {"server_error", "unavailable"};
    default:
      return {"invalid_request_error", "invalid_request"};
  }
}

}  // namespace

void append_quoted(std::string& out, std::string_view text) {
  out += '"';
  if (is_utf8(text))
    append_escaped(out, text);
  else
    append_escaped(out, repair_utf8(text));
  out += '"';
}

std::string quote(std::string_view text) {
  std::string out;
  append_quoted(out, text);
  return out;
}

std::string on_one_line(std::string_view json_text) {
  return absl::StrReplaceAll({json_text.data(), json_text.size()},
                             {{"\xc2\x85", "\\u0085"}, {"\xe2\x80\xa8", "\\u2028"}, {"\xe2\x80\xa9", "\\u2029"}});
}

void append_logprob(std::string& out, float logprob) {
  fmt::format_to(std::back_inserter(out), "{}", std::isfinite(logprob) ? logprob : -9999.0F);
}

http::response json_response(std::string body, int status) {
  return {status, {{"Content-Type", "application/json"}}, std::move(body)};
}

http::response error_response(int status, std::string_view message, std::string_view param, std::string_view code) {
  const auto usual = classify(status);
  auto reply =
      json_response(fmt::format(R"({{"error":{{"message":{},"type":"{}","param":{},"code":"{}"}}}})", quote(message),
                                usual.type, param.empty() ? "null" : quote(param), code.empty() ? usual.code : code),
                    status);
  if (status == 429 || status == 503)
    reply.headers.emplace_back("Retry-After", "1");
  if (status == 401)
    reply.headers.emplace_back("WWW-Authenticate", "Bearer");
  return reply;
}

http::response error_response(const absl::Status& error) {
  const auto with = [&](int status, std::string_view code = {}) {
    auto reply = error_response(status, message_of(error), field_of(error), code);
    for (auto& [name, value] : reply.headers)
      if (name == "Retry-After")
        value = std::to_string(std::max(retry_after_seconds(error), 1U));
    return reply;
  };
  switch (error.code()) {
    case absl::StatusCode::kInvalidArgument:
      return with(400);
    case absl::StatusCode::kOutOfRange:
      return with(400, "context_length_exceeded");
    case absl::StatusCode::kPermissionDenied:
      return with(403);
    case absl::StatusCode::kNotFound:
      return with(404, "model_not_found");
    case absl::StatusCode::kResourceExhausted:
      return with(429, field_of(error) == allowance_field ? "rate_limit_exceeded" : "");
    case absl::StatusCode::kUnavailable:
      return with(503);
    default:
      return with(500);
  }
}

http::response reply_stamp::apply(http::response reply) const {
  reply.headers.emplace_back("X-Request-Id", request_id);
  if (reply.status == 429 && reply.body.ends_with(R"("code":"overloaded"}})"))
    reply.status = overload_status;
  if (reshape_error != nullptr) {
    reply.headers.emplace_back("Request-Id", request_id);
    if (reply.status >= 400)
      reply.body = reshape_error(reply);
  }
  if (!allowed_origin.empty())
    reply.headers.insert(
        reply.headers.end(),
        {{"Access-Control-Allow-Origin", allowed_origin}, {"Access-Control-Expose-Headers", "*"}, {"Vary", "Origin"}});
  return reply;
}

std::optional<std::string> request_id_of(const http::request& message) {
  constexpr std::size_t max_bytes = 128;
  for (const auto* name : {"x-request-id", "x-dynamo-request-id"}) {
    const auto id = message.header(name);
    if (!id.empty() && id.size() <= max_bytes && std::ranges::all_of(id, absl::ascii_isprint))
      return std::string{id};
  }
  return std::nullopt;
}

std::string fresh_id(std::string_view prefix, char separator) {
  return fmt::format("{}{}{:014x}{:014x}", prefix, separator, random_id(), random_id());
}

}  // namespace dynamo::openai
