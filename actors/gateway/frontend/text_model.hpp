#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>
#include <vector>

#include "actors/gateway/frontend/conversation.hpp"
#include "media/processor.hpp"
#include "text/tokenizer/tokenizer.hpp"

namespace dynamo {

/// What the gateway knows of a model. It never reads the weights.
struct text_model {
  /// Reads the tokenizer, the chat template and the limits. An empty `folder` stands for echo or sim workers with no
  /// model, whose tokens are bytes. `own_template`, unless it is empty, replaces the model's. An external engine's
  /// model may be of any architecture, and that engine judges images and lengths.
  static absl::StatusOr<std::shared_ptr<const text_model>> load(const std::filesystem::path& folder,
                                                                std::string_view own_template,
                                                                const snapshot_store& snapshots = {},
                                                                bool is_external = false,
                                                                std::optional<tool_format> calls = {});

  /// Of what `chat` has rendered. Errors are as `tokenizer::encode`'s.
  absl::StatusOr<std::vector<token_id>> encode_chat(std::string_view text, std::size_t max_tokens) const;

  std::shared_ptr<const tokenizer> vocabulary;
  absl::StatusOr<conversation_renderer> chat;  ///< Or why the model cannot chat.
  std::uint32_t context_tokens = 0;
  std::uint32_t vocab_size = 0;  ///< The number of embeddings, which may differ from the tokenizer's number of tokens.
  std::vector<token_id> eos_tokens;
  std::shared_ptr<const media::image_processor> images;  ///< Null if the model takes only text.
  token_id image_token_id = 0;
  bool is_external = false;
  bool has_files = false;
  bool has_own_template = false;
  std::uint32_t listed_context_tokens = 0;  ///< For clients. 0 if it is unknown.
};

}  // namespace dynamo
