#include "text/tokenizer/added_tokens.hpp"

#include <algorithm>

#include "text/tokenizer/pattern.hpp"
#include "text/utf8.hpp"

namespace dynamo::tokenizing {
namespace {

absl::StatusOr<added_token> read_token(const section& settings, const normalizer& normalization) {
  added_token token;
  DYNAMO_ASSIGN_OR_RETURN(token.content, settings["content"].text());
  DYNAMO_ASSIGN_OR_RETURN(token.special, settings["special"].flag(false));
  DYNAMO_ASSIGN_OR_RETURN(token.normalized, settings["normalized"].flag(!token.special));
  DYNAMO_ASSIGN_OR_RETURN(token.single_word, settings["single_word"].flag(false));
  DYNAMO_ASSIGN_OR_RETURN(token.lstrip, settings["lstrip"].flag(false));
  DYNAMO_ASSIGN_OR_RETURN(token.rstrip, settings["rstrip"].flag(false));
  token.spelling = token.content;
  if (token.normalized) {
    std::string storage;
    DYNAMO_ASSIGN_OR_RETURN(const auto normal, normalization.apply({token.content}, storage));
    token.spelling = normal.text;
  }
  return token;
}

std::uint64_t edge_key(std::uint32_t node, char byte) {
  return (std::uint64_t{node} << 8U) | static_cast<unsigned char>(byte);
}

bool touches_word(std::string_view text, std::size_t begin, std::size_t end) {
  return (begin > 0 && is_word_character(last_character(text.substr(0, begin)))) ||
         (end < text.size() && is_word_character(first_character(text.substr(end))));
}

}  // namespace

absl::StatusOr<std::vector<added_token>> read_added_tokens(const section& settings, const vocabulary& tokens,
                                                           const normalizer& normalization) {
  std::vector<added_token> added;
  if (!settings.present())
    return added;
  DYNAMO_ASSIGN_OR_RETURN(const auto entries, settings.items());
  // The ids in the file are only a record: `tokenizers` numbers new tokens in order, from the end of the vocabulary.
  auto next_id = static_cast<token_id>(tokens.size());
  absl::flat_hash_map<std::string, std::size_t> positions;
  for (const auto& entry : entries) {
    DYNAMO_ASSIGN_OR_RETURN(auto token, read_token(entry, normalization));
    if (token.content.empty())
      continue;
    const auto [position, is_new] = positions.try_emplace(token.content, added.size());
    if (is_new)
      added.emplace_back().id = tokens.find(token.content).value_or(next_id);
    token.id = added[position->second].id;
    next_id = std::max(next_id, token.id + 1);
    added[position->second] = std::move(token);
  }
  return added;
}

void added_token_finder::add(const added_token& token) {
  if (token.spelling.empty())
    return;
  std::uint32_t node = 0;
  for (const char byte : token.spelling) {
    const auto [edge, is_new] = edges_.try_emplace(edge_key(node, byte), token_at_node_.size());
    if (is_new)
      token_at_node_.push_back(none);
    node = edge->second;
  }
  token_at_node_[node] = static_cast<std::uint32_t>(tokens_.size());
  tokens_.push_back(token);
  first_bytes_.set(static_cast<unsigned char>(token.spelling.front()));
  only_first_byte_ = first_bytes_.count() == 1 ? std::optional{token.spelling.front()} : std::nullopt;
  has_single_words_ = has_single_words_ || token.single_word;
}

const added_token* added_token_finder::longest_at_start(std::string_view text) const {
  const added_token* longest = nullptr;
  std::uint32_t node = 0;
  for (const char byte : text) {
    const auto edge = edges_.find(edge_key(node, byte));
    if (edge == edges_.end())
      break;
    node = edge->second;
    if (token_at_node_[node] != none)
      longest = &tokens_[token_at_node_[node]];
  }
  return longest;
}

const added_token* added_token_finder::find_next(std::string_view text, std::size_t& search) const {
  for (; search < text.size() && !tokens_.empty(); ++search) {
    if (only_first_byte_)
      search = text.find(*only_first_byte_, search);
    if (search == std::string_view::npos)
      break;
    if (first_bytes_[static_cast<unsigned char>(text[search])])
      if (const auto* token = longest_at_start(text.substr(search)))
        return token;
  }
  return nullptr;
}

std::vector<std::size_t> added_token_finder::find_cuts(std::string_view text, std::size_t min_bytes) const {
  std::vector<std::size_t> cuts;
  std::size_t search = 0;
  while (const auto* token = has_single_words_ ? nullptr : find_next(text, search)) {
    // White space may belong to a token on either side.
    if (search - (cuts.empty() ? 0 : cuts.back()) >= min_bytes && !token->lstrip &&
        leading_whitespace_bytes(token->spelling) == 0)
      cuts.push_back(search);
    search += token->spelling.size();
  }
  return cuts;
}

absl::Status added_token_finder::split(fragment input, token_sink tokens, fragment_sink between) const {
  const auto text = input.text;
  std::size_t consumed = 0;  // Is ahead of the search after a token that swallowed whitespace.
  std::size_t search = 0;
  while (const auto* token = find_next(text, search)) {
    auto begin = search;
    search += token->spelling.size();
    if (token->single_word && touches_word(text, begin, search))
      continue;
    auto end = search;
    if (token->lstrip) {
      begin = std::max(begin, consumed);
      begin -= trailing_whitespace_bytes(text.substr(consumed, begin - consumed));
    }
    if (token->rstrip) {
      end = std::max(end, consumed);
      end += leading_whitespace_bytes(text.substr(end));
    }
    if (consumed < begin)
      DYNAMO_RETURN_IF_ERROR(between(input.slice(consumed, begin)));
    if (begin < end)
      DYNAMO_RETURN_IF_ERROR(tokens(token->id));
    consumed = end;
  }
  return consumed < text.size() ? between(input.slice(consumed, text.size())) : absl::OkStatus();
}

}  // namespace dynamo::tokenizing
