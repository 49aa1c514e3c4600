#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "actors/gateway/frontend/image_source.hpp"
#include "actors/gateway/frontend/text_request.hpp"
#include "media/processor.hpp"
#include "text/chat_template.hpp"

namespace dynamo {

/// The form in which a template wants what OpenAI's shape leaves open. Templates do not say, so it is found by trial.
struct template_habits {
  bool needs_parts = false;        ///< It cannot show content that is a string.
  bool reads_parts = false;        ///< It can show a user's content that is a list.
  bool arguments_as_text = false;  ///< It pastes a call's arguments in as they are.
  bool shows_calls = false;
  bool needs_short_ids = false;  ///< The id of a call must be nine letters or digits.
  bool shows_system = false;
  reply_format format;
};

struct rendered_chat {
  std::string text;  ///< With one marker for each image, and none else. An image token that a user typed is escaped.
  std::vector<image_source> images;
};

/// Renders conversations in OpenAI's shape with a template that was written for the shape of transformers.
class conversation_renderer {
public:
  /// `images` is null for a model that takes none. With `passes_images` they are listed all the same, for an engine
  /// that renders such chats itself, and the text is that of the rest.
  conversation_renderer(chat_template source, std::shared_ptr<const media::image_processor> images,
                        bool passes_images = false, std::optional<tool_format> calls = {});

  /// Errors name the message and the part of it that is wrong.
  absl::StatusOr<rendered_chat> render(const chat_prompt& chat, std::size_t max_images) const;

  /// How the model seems to write its replies.
  const reply_format& format() const { return habits_.format; }

private:
  void teach_tools(const json* tools, json& messages) const;
  absl::StatusOr<std::string> apply_template(const json& messages, const chat_prompt& chat) const;

  chat_template template_;
  template_habits habits_;
  std::shared_ptr<const media::image_processor> images_;
  bool passes_images_;
};

/// A `pb::Sequence::conversation`, of a chat that has rendered.
std::string conversation_for_engine(const chat_prompt& chat, const reply_rules& rules);

}  // namespace dynamo
