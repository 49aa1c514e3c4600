#include "actors/gateway/frontend/prompt_cache.hpp"

#include <array>
#include <span>
#include <utility>

namespace dynamo {

std::size_t prompt_cache::part::bytes() const {
  constexpr std::size_t overhead = 192;
  return overhead + (tokens.capacity() * sizeof(token_id)) + (hashes.capacity() * sizeof(block_hash));
}

absl::StatusOr<prompt_cache::prompt> prompt_cache::encode(const tokenizer& vocabulary, std::string_view text,
                                                          std::size_t max_tokens, const block_hash& root,
                                                          std::size_t block_size) {
  prompt whole;
  auto key = child_hash(root, std::array{static_cast<token_id>(block_size)});
  const auto encode_part = [&](std::string_view some) -> absl::StatusOr<std::vector<token_id>> {
    auto tokens = vocabulary.encode(some, false, max_tokens - whole.tokens.size());
    // The error is to speak of the whole text.
    return tokens.ok() || some.size() == text.size() ? std::move(tokens)
                                                     : vocabulary.encode(text, false, max_tokens).status();
  };
  std::size_t done = 0;
  for (const auto cut : vocabulary.find_cuts(text, least_part_bytes)) {
    const auto some = text.substr(done, cut - done);
    key = text_hash(key, some);
    done = cut;
    if (const auto known = find(key); known && whole.tokens.size() + known->tokens.size() <= max_tokens) {
      whole.tokens.insert(whole.tokens.end(), known->tokens.begin(), known->tokens.end());
      whole.hashes.insert(whole.hashes.end(), known->hashes.begin(), known->hashes.end());
      whole.reused_tokens += known->tokens.size();
      continue;
    }
    DYNAMO_ASSIGN_OR_RETURN(const auto tokens, encode_part(some));
    whole.tokens.insert(whole.tokens.end(), tokens.begin(), tokens.end());
    const auto hashed = std::ssize(whole.hashes);
    for (auto first = whole.hashes.size() * block_size; first + block_size <= whole.tokens.size(); first += block_size)
      whole.hashes.push_back(
          child_hash(first == 0 ? root : whole.hashes.back(), std::span{whole.tokens}.subspan(first, block_size)));
    keep(std::make_shared<const part>(part{key, tokens, {whole.hashes.begin() + hashed, whole.hashes.end()}}));
  }
  DYNAMO_ASSIGN_OR_RETURN(const auto rest, encode_part(text.substr(done)));
  whole.tokens.insert(whole.tokens.end(), rest.begin(), rest.end());
  return whole;
}

std::shared_ptr<const prompt_cache::part> prompt_cache::find(const block_hash& key) {
  const std::scoped_lock lock{mutex_};
  const auto found = places_.find(key);
  if (found == places_.end())
    return nullptr;
  by_age_.splice(by_age_.end(), by_age_, found->second);
  return by_age_.back();
}

void prompt_cache::keep(std::shared_ptr<const part> made) {
  const std::scoped_lock lock{mutex_};
  if (made->bytes() > capacity_bytes_ || places_.contains(made->key))
    return;
  bytes_ += made->bytes();
  by_age_.push_back(std::move(made));
  places_[by_age_.back()->key] = std::prev(by_age_.end());
  for (; bytes_ > capacity_bytes_; by_age_.pop_front()) {
    bytes_ -= by_age_.front()->bytes();
    places_.erase(by_age_.front()->key);
  }
}

std::size_t prompt_cache::bytes() const {
  const std::scoped_lock lock{mutex_};
  return bytes_;
}

}  // namespace dynamo
