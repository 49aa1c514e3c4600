/// JSON written straight into text, since a document for each streamed token would cost more than all the rest.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "actors/gateway/http/message.hpp"
#include "base/status.hpp"

namespace dynamo::openai {

/// A JSON string, with U+FFFD in place of bytes that are not UTF-8.
void append_quoted(std::string& out, std::string_view text);
std::string quote(std::string_view text);

/// Compact JSON text, with the characters escaped that some clients take for the end of a line.
std::string on_one_line(std::string_view json_text);

/// The shortest form that reads back as the same float. What is not finite becomes -9999, as in OpenAI's replies.
void append_logprob(std::string& out, float logprob);

http::response json_response(std::string body, int status = 200);

/// An error in OpenAI's shape. Without a `code`, it follows from the status.
http::response error_response(int status, std::string_view message, std::string_view param = {},
                              std::string_view code = {});

/// The same for an error of the parser, the frontend or the graph.
http::response error_response(const absl::Status& error);

/// What every reply to one request gets.
struct reply_stamp {
  std::string request_id;
  int overload_status = 429;
  std::string allowed_origin;  ///< Empty unless a web page of that origin may read the reply.
  std::string (*reshape_error)(const http::response&) = nullptr;  ///< For a dialect whose errors are not OpenAI's.

  /// Adds the headers, and turns a 429 for overload into `overload_status`.
  http::response apply(http::response reply) const;
};

/// The id that the client has given its request, if it is short and safe to repeat.
std::optional<std::string> request_id_of(const http::request& message);

std::string fresh_id(std::string_view prefix, char separator = '-');

}  // namespace dynamo::openai
