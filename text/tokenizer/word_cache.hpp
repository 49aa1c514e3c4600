#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>
#include <vector>

#include "base/types.hpp"

namespace dynamo::tokenizing {

/// The tokens of the short words that one thread has seen lately, for any model. A new word takes the place of an old.
class word_cache {
public:
  static constexpr std::size_t most_bytes = 15;
  static constexpr std::size_t most_tokens = 4;

  /// A word's bytes, padded with zeros, and last its length.
  using key = std::array<std::uint64_t, 2>;

  struct alignas(32) entry {
    /// Writes `most_tokens` ids, of which `count` matter.
    void copy_tokens(token_id* to) const {
      for (std::size_t i = 0; i < most_tokens; ++i) {
        std::memcpy(to + i, &ids[3 * i], sizeof(token_id));
        to[i] &= 0xFFFFFF;
      }
    }

    void assign(const key& spelling, std::uint32_t owner, std::span<const token_id> tokens) {
      word = spelling;
      model = owner;
      for (std::size_t i = 0; i < tokens.size(); ++i)
        std::memcpy(&ids[3 * i], &tokens[i], 3);
      ids.back() = static_cast<std::uint8_t>(tokens.size());
    }

    std::size_t count() const { return ids.back(); }

    key word;
    std::array<std::uint8_t, 3 * most_tokens + 1> ids;
    std::uint32_t model : 24;
  };
  static_assert(sizeof(entry) == 32);

  /// Of the first `length` bytes of `text`, which are at most `most_bytes`.
  static key key_of(std::string_view text, std::size_t length) {
    static constexpr auto masks = [] {
      std::array<std::uint8_t, 2 * sizeof(key)> bytes{};
      std::fill_n(bytes.begin(), sizeof(key), 0xFF);
      return bytes;
    }();
    key word{};
    key mask;
    if (text.size() >= sizeof word)
      std::memcpy(&word, text.data(), sizeof word);
    else
      std::memcpy(&word, text.data(), length);
    std::memcpy(&mask, &masks[sizeof(key) - length], sizeof mask);
    return {word[0] & mask[0], (word[1] & mask[1]) | (length << 56U)};
  }

  entry& place_of(const key& word) {
    return entries_[((word[0] ^ std::rotl(word[1], 29)) * 0x9E3779B97F4A7C15U) >> (64 - index_bits)];
  }

private:
  static_assert(std::endian::native == std::endian::little);
  static constexpr unsigned index_bits = 15;

  std::vector<entry> entries_{std::size_t{1} << index_bits};
};

}  // namespace dynamo::tokenizing
