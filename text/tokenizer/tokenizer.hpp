#pragma once

#include <cstddef>
#include <filesystem>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/snapshot.hpp"
#include "base/status.hpp"
#include "base/types.hpp"

namespace dynamo {

/// Turns text into token ids and back, as a model's tokenizer.json prescribes. Immutable and thread-safe.
class tokenizer {
public:
  static constexpr std::size_t no_limit = std::numeric_limits<std::size_t>::max();

  /// How far a decoding has come. Some tokenizers put a space before a text, and decoding takes it off again.
  struct decode_position {
    bool at_first_token = true;
    bool at_first_character = true;
    std::size_t stripped_characters = 0;
  };

  /// Reads `folder`/tokenizer.json. Errors name the file, and the part of it that is not supported. The compiled tables
  /// are saved in `snapshots`, and mapped from there while the file stays the same.
  static absl::StatusOr<std::shared_ptr<const tokenizer>> load(const std::filesystem::path& folder,
                                                               const snapshot_store& snapshots = {});

  /// 256 tokens, each id standing for the byte of that value.
  static std::shared_ptr<const tokenizer> bytes();

  /// Added tokens that `text` spells out are always recognised. `add_special_tokens` puts BOS and the like around it,
  /// so it must be false for a rendered chat, which has them already.
  ///
  /// Fails with kOutOfRange as soon as the result is sure to be longer than `max_tokens`, and with kInvalidArgument if
  /// `text` is not UTF-8.
  absl::StatusOr<std::vector<token_id>> encode(std::string_view text, bool add_special_tokens,
                                               std::size_t max_tokens = no_limit) const;

  /// Places at least `min_bytes` apart where `text` can be cut, so that its parts, encoded without special tokens, give
  /// the tokens of the whole. They lie before added tokens, such as those that begin a chat's turns.
  std::vector<std::size_t> find_cuts(std::string_view text, std::size_t min_bytes) const;

  /// Decodes `ids` as a whole text. Unknown ids give nothing, and bytes that do not form UTF-8 give U+FFFD.
  std::string decode(std::span<const token_id> ids, bool skip_special) const;

  /// The bytes that a token stands for in the middle of a text, which need not be whole characters. Empty for an
  /// unknown id: many models have more embeddings than tokens.
  std::string_view token_bytes(token_id id) const;

  /// Appends the bytes that a token stands for at `position`, and advances it.
  void append_bytes(token_id id, decode_position& position, std::string& out) const;

  bool is_special(token_id id) const;

  /// Looks a token up by its spelling in tokenizer.json, such as "<|im_end|>" or "▁the".
  std::optional<token_id> find(std::string_view token) const;

  /// One more than the highest id, added tokens included.
  std::size_t vocab_size() const;

  struct pipeline;
  explicit tokenizer(std::unique_ptr<const pipeline> stages);
  ~tokenizer();

private:
  std::unique_ptr<const pipeline> stages_;
};

}  // namespace dynamo
