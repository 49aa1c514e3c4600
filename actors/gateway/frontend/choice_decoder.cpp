#include "actors/gateway/frontend/choice_decoder.hpp"

#include <algorithm>
#include <utility>

#include "text/utf8.hpp"

namespace dynamo {
namespace {

std::size_t count_characters(std::string_view text) {
  return text.size() - static_cast<std::size_t>(std::ranges::count_if(text, is_utf8_continuation));
}

/// A call comes whole, with its arguments.
auto first_call(const std::vector<reply_piece>& pieces) {
  return std::ranges::find(pieces, reply_piece::kind::call_start, &reply_piece::what);
}

}  // namespace

choice_decoder::choice_decoder(std::shared_ptr<const tokenizer> vocabulary, const text_request& what,
                               stop_matcher stops, std::optional<reply_parser> parser, std::string lead_in)
    : vocabulary_{std::move(vocabulary)},
      detokenizer_{
          vocabulary_,
          {.skip_special = what.skip_special_tokens, .starts_text = std::holds_alternative<chat_prompt>(what.input)}},
      stops_{std::move(stops)},
      parser_{std::move(parser)},
      lead_in_{std::move(lead_in)},
      wants_logprobs_{what.top_logprobs.has_value()},
      allows_parallel_{what.rules.allows_parallel},
      min_tokens_{static_cast<std::uint64_t>(what.min_tokens)},
      characters_{count_characters(lead_in_)} {}

text_event choice_decoder::decode(const pb::SequenceUpdate& update) {
  text_event event;
  event.text = std::exchange(lead_in_, {});
  const int text_tokens = update.tokens_size() - (update.finish() == pb::STOP_TOKEN ? 1 : 0);
  for (int i = 0; i < update.tokens_size() && !is_over(event); ++i) {
    event.tokens.push_back(describe(update.tokens(i)));
    ++tokens_;
    if (const auto& token = update.tokens(i); token.id() == nameless_token)
      append(token.text(), event);
    else if (i < text_tokens)
      append(text_of(token.id()), event);
  }

  if (!is_over(event) && update.finish() != pb::UNFINISHED && update.finish() != pb::FAILED) {
    append(detokenizer_.finish(), event);
    release(stops_.finish(), event);
    event.finish = update.finish() == pb::LENGTH ? finish_cause::length : finish_cause::stop;
  }
  if (const auto found = stops_.match()) {
    event.finish = finish_cause::stop;
    event.stop_string = *found;
  }
  if (parser_ && event.finish)
    parser_->finish(event.pieces);
  if (const auto call = first_call(event.pieces); !allows_parallel_ && call != event.pieces.cend()) {
    const auto is_other = [](const reply_piece& piece) { return piece.what != reply_piece::kind::arguments; };
    event.pieces.erase(std::find_if(std::next(call), event.pieces.cend(), is_other), event.pieces.cend());
    event.finish = finish_cause::stop;
  }
  sort_pieces(event);
  return event;
}

bool choice_decoder::is_over(const text_event& event) const {
  return stops_.match() || (!allows_parallel_ && first_call(event.pieces) != event.pieces.end());
}

generated_token choice_decoder::describe(const pb::Token& token) const {
  if (!wants_logprobs_)
    return {{token.id()}, characters_};
  const auto bytes_of = [this](token_id id, const std::string& text) {
    return id == nameless_token ? text : std::string{vocabulary_->token_bytes(id)};
  };
  generated_token described{{token.id(), token.logprob(), bytes_of(token.id(), token.text())}, characters_};
  for (const auto& other : token.alternatives())
    described.alternatives.push_back({other.token(), other.logprob(), bytes_of(other.token(), other.text())});
  return described;
}

/// Some formats mark their parts with special tokens, which would be skipped.
std::string choice_decoder::text_of(token_id id) {
  if (parser_ && vocabulary_->is_special(id) && parser_->needs_token(vocabulary_->token_bytes(id)))
    return detokenizer_.finish().append(vocabulary_->token_bytes(id));
  return detokenizer_.push(id);
}

void choice_decoder::append(std::string_view piece, text_event& event) {
  characters_ += count_characters(piece);
  if (tokens_ <= min_tokens_)
    release(piece, event);
  else
    release(stops_.push(piece), event);
}

void choice_decoder::release(std::string_view text, text_event& event) {
  if (!parser_) {
    event.text += text;
    return;
  }
  const auto extent = [&] {
    return std::pair{event.pieces.size(), event.pieces.empty() ? 0 : event.pieces.back().text.size()};
  };
  const auto before = extent();
  parser_->push(text, event.pieces);
  if (extent() != before && event.pieces.back().what == reply_piece::kind::reasoning)
    reasoning_tokens_ = tokens_;
}

void choice_decoder::sort_pieces(text_event& event) {
  for (const auto& piece : event.pieces) {
    if (piece.what == reply_piece::kind::content)
      event.text += piece.text;
    has_called_ = has_called_ || piece.what == reply_piece::kind::call_start;
  }
  if (has_called_ && event.finish == finish_cause::stop)
    event.finish = finish_cause::tool_calls;
}

}  // namespace dynamo
