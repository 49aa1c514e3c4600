#pragma once

#include <string>

#include "actors/gateway/frontend/text_request.hpp"
#include "text/chat_template.hpp"

namespace dynamo {

/// Renders conversations in OpenAI's shape with a template that was written for the shape of transformers.
class conversation_renderer {
public:
  explicit conversation_renderer(chat_template source);

  /// Errors name the message and the part of it that is wrong.
  absl::StatusOr<std::string> render(const chat_prompt& chat) const;

private:
  chat_template template_;
  bool arguments_as_text_;
};

}  // namespace dynamo
