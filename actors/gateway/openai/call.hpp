#pragma once

#include <cstdint>
#include <string_view>

#include "actors/gateway/frontend/text_request.hpp"

namespace dynamo::openai {

enum class endpoint : std::uint8_t { chat, completions };

/// What a client wants of the reply's form.
struct reply_options {
  endpoint route = endpoint::chat;
  bool stream = false;
  bool include_usage = false;
  bool logprobs = false;
  bool worker_id = false;
  bool timing = false;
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
};

/// Checks types, and refuses by name what cannot be honoured; ranges are the frontend's business.
absl::StatusOr<call> parse_call(endpoint route, std::string_view body, int max_depth);

}  // namespace dynamo::openai
