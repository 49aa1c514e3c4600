#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "actors/gateway/frontend/text_request.hpp"
#include "actors/gateway/http/message.hpp"
#include "actors/gateway/openai/nvext_reply.hpp"

namespace dynamo::openai {

class field_reader;

/// What a client wants of the reply's form.
struct reply_options {
  endpoint route = endpoint::chat;
  bool stream = false;
  bool include_usage = false;
  bool logprobs = false;
  std::size_t choices_per_prompt = 1;
  extra_fields extras;
  std::string echoed;  ///< Members of the request that the reply repeats, each with a comma before it.
};

/// The client's names for the fields that the frontend knows by others.
struct field_names {
  std::vector<std::pair<std::string_view, std::string_view>> usual_and_spelled;

  /// `error`, speaking of the fields as the client did.
  absl::Status respell(const absl::Status& error) const;
};

/// A request to one of the generating routes.
struct call {
  std::string model;  ///< Empty if the client names none.
  text_request request;
  reply_options reply;
  field_names names;
  absl::Status complaint;  ///< Names the first field that has the wrong type, or cannot be honoured.
};

/// Reads what is particular to a dialect. `body` reads `document`, and reports to `parsed.complaint`.
using call_reader = void (*)(const field_reader& body, const std::shared_ptr<const json>& document, call& parsed);

void read_chat(const field_reader& body, const std::shared_ptr<const json>& document, call& parsed);
void read_completion(const field_reader& body, const std::shared_ptr<const json>& document, call& parsed);

/// Fails only if the body is no JSON object. Ranges are the frontend's business.
absl::StatusOr<call> parse_call(endpoint route, call_reader read, const http::request& message, int max_depth);

}  // namespace dynamo::openai
