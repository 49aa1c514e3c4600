#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "actors/gateway/frontend/text_request.hpp"
#include "text/detokenizer.hpp"
#include "text/stop_matcher.hpp"

namespace dynamo {

/// Turns the tokens of one choice into its text, and that into its reasoning, content and calls.
class choice_decoder {
public:
  /// `lead_in` goes before the first text, and is not searched for stop strings.
  choice_decoder(std::shared_ptr<const tokenizer> vocabulary, const text_request& what, stop_matcher stops,
                 std::optional<reply_parser> parser, std::string lead_in);

  /// Fills in the text, the pieces, the tokens and the finish. Tokens after a stop string, or after the one call that
  /// is allowed, are dropped.
  text_event decode(const pb::SequenceUpdate& update);

  /// The tokens up to the last that has given some reasoning.
  std::uint64_t reasoning_tokens() const { return reasoning_tokens_; }

private:
  generated_token describe(const pb::Token& token) const;
  std::string text_of(token_id id);
  void append(std::string_view piece, text_event& event);
  void release(std::string_view text, text_event& event);
  void sort_pieces(text_event& event);
  bool is_over(const text_event& event) const;

  std::shared_ptr<const tokenizer> vocabulary_;
  detokenizer detokenizer_;
  stop_matcher stops_;
  std::optional<reply_parser> parser_;
  std::string lead_in_;
  bool wants_logprobs_;
  bool allows_parallel_;
  bool has_called_ = false;
  std::uint64_t min_tokens_;
  std::uint64_t tokens_ = 0;
  std::uint64_t reasoning_tokens_ = 0;
  std::size_t characters_ = 0;
};

}  // namespace dynamo
