#pragma once

#include <string>

#include "actors/gateway/frontend/text_request.hpp"
#include "text/chat_template.hpp"

namespace dynamo {

/// The form in which a template wants what OpenAI's shape leaves open. Templates do not say, so it is found by trial.
struct template_habits {
  bool needs_parts = false;        ///< It cannot show content that is a string.
  bool reads_parts = false;        ///< It can show a user's content that is a list.
  bool arguments_as_text = false;  ///< It pastes a call's arguments in as they are.
};

/// Renders conversations in OpenAI's shape with a template that was written for the shape of transformers.
class conversation_renderer {
public:
  explicit conversation_renderer(chat_template source);

  /// Errors name the message and the part of it that is wrong.
  absl::StatusOr<std::string> render(const chat_prompt& chat) const;

private:
  chat_template template_;
  template_habits habits_;
};

}  // namespace dynamo
