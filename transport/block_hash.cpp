#include "transport/block_hash.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <string>
#include <vector>

namespace dynamo {
namespace {

constexpr XXH64_hash_t root_seed = 1;  // Keeps roots apart from children.
constexpr std::size_t parent_words = sizeof(block_hash) / sizeof(token_id);
constexpr std::size_t usual_tokens = 16;
constexpr std::size_t most_stack_tokens = 256;

/// The parent has a fixed size and XXH3 mixes in the length, so the two fields need no separator.
[[gnu::always_inline]] inline block_hash hash_joined(const block_hash& parent, std::span<const token_id> tokens,
                                                     token_id* buffer) {
  std::memcpy(buffer, &parent, sizeof parent);
  std::ranges::copy(tokens, buffer + parent_words);
  const auto hash = XXH3_128bits(buffer, sizeof parent + tokens.size_bytes());
  return {hash.low64, hash.high64};
}

[[gnu::noinline]] block_hash hash_any_size(const block_hash& parent, std::span<const token_id> tokens) {
  if (tokens.size() > most_stack_tokens)
    return hash_joined(parent, tokens, std::vector<token_id>(parent_words + tokens.size()).data());
  std::array<token_id, parent_words + most_stack_tokens> buffer;
  return hash_joined(parent, tokens, buffer.data());
}

}  // namespace

block_hash root_hash(std::string_view model_revision, std::string_view cache_salt) {
  const auto text = std::to_string(model_revision.size()).append(":").append(model_revision).append(cache_salt);
  const auto hash = XXH3_128bits_withSeed(text.data(), text.size(), root_seed);
  return {hash.low64, hash.high64};
}

block_hash text_hash(const block_hash& parent, std::string_view text) {
  const auto own = XXH3_128bits(text.data(), text.size());
  const std::array both{parent.low, parent.high, own.low64, own.high64};
  const auto hash = XXH3_128bits(both.data(), sizeof both);
  return {hash.low64, hash.high64};
}

// With the size known, XXH3 flattens into a few multiplications and the buffer is never written.
[[gnu::flatten]] block_hash child_hash(const block_hash& parent, std::span<const token_id> tokens) {
  if (tokens.size() != usual_tokens)
    return hash_any_size(parent, tokens);
  std::array<token_id, parent_words + usual_tokens> buffer;
  return hash_joined(parent, tokens.first(usual_tokens), buffer.data());
}

}  // namespace dynamo
