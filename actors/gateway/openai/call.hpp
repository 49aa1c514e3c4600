#pragma once

#include <string>
#include <string_view>

#include "actors/gateway/frontend/text_request.hpp"
#include "actors/gateway/http/message.hpp"
#include "actors/gateway/openai/nvext_reply.hpp"

namespace dynamo::openai {

/// What a client wants of the reply's form.
struct reply_options {
  endpoint route = endpoint::chat;
  bool stream = false;
  bool include_usage = false;
  bool logprobs = false;
  std::size_t choices_per_prompt = 1;
  extra_fields extras;
};

/// The client's names for the fields that have two.
struct field_names {
  std::string_view max_tokens = "max_tokens";
  std::string_view top_logprobs = "top_logprobs";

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

/// Fails only if the body is no JSON object. Ranges are the frontend's business.
absl::StatusOr<call> parse_call(endpoint route, const http::request& message, int max_depth);

}  // namespace dynamo::openai
