#pragma once

#include <span>
#include <string>
#include <string_view>

#include "base/status.hpp"
#include "base/types.hpp"
#include "text/tokenizer/tokenizer.hpp"
#include "text/tokenizer/tokenizer_file.hpp"
#include "text/tokenizer/vocabulary.hpp"

namespace dynamo::tokenizing {

/// The "decoder" of tokenizer.json, worked out for every token beforehand. A decoder that must see the end of a text,
/// or across tokens, could not stream and is refused.
class decoder {
public:
  /// `spellings` is indexed by id, and empty where there is no token.
  static absl::StatusOr<decoder> read(const section& settings, std::span<const std::string_view> spellings);

  std::size_t size() const { return bytes_.size(); }
  std::string_view token_bytes(token_id id) const;
  void append_bytes(token_id id, tokenizer::decode_position& position, std::string& out) const;

  void each_member(auto& visit) { visit(bytes_, bytes_when_first_, stripped_character_, max_stripped_); }

private:
  string_table bytes_;
  string_table bytes_when_first_;  // Empty if the first token is like any other.
  char stripped_character_ = ' ';
  std::size_t max_stripped_ = 0;  // How many of it the start of a text loses.
};

}  // namespace dynamo::tokenizing
