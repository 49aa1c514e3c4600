#pragma once

#include <functional>
#include <string>
#include <vector>

#include "base/status.hpp"
#include "text/tokenizer/fragment.hpp"
#include "text/tokenizer/tokenizer_file.hpp"
#include "text/tokenizer/word_scanner.hpp"

namespace dynamo::tokenizing {

/// The "pre_tokenizer" of tokenizer.json: splits text into the words that no token crosses.
class pre_tokenizer {
public:
  /// Turns a fragment that is not empty into any number of fragments.
  using step = std::function<absl::Status(fragment, fragment_sink)>;

  static absl::StatusOr<pre_tokenizer> read(const section& settings);

  /// Neither `input` nor any word is empty. A word lives only as long as the call that receives it.
  absl::Status split(fragment input, fragment_sink words) const { return run_from(0, input, words); }

  /// Whether each counted character is sure to leave one in some word.
  bool keeps_characters() const { return keeps_characters_; }

  /// Whether words come out in the alphabet of byte-level BPE.
  bool spells_bytes() const { return spells_bytes_; }

  /// Finds the same words, but leaves them as bytes. Null if there is none for these steps.
  word_scanner scanner() const { return scanner_; }

private:
  absl::Status run_from(std::size_t index, fragment input, fragment_sink words) const;

  std::vector<step> steps_;
  word_scanner scanner_ = nullptr;
  bool keeps_characters_ = true;
  bool spells_bytes_ = false;
};

/// The settings that the Metaspace pre-tokenizer and decoder have in common.
struct metaspace {
  enum class prepend_scheme : std::uint8_t { always, first, never };

  static absl::StatusOr<metaspace> read(const section& settings);

  std::string replacement;  // The character that stands for a space.
  prepend_scheme prepend;
};

}  // namespace dynamo::tokenizing
