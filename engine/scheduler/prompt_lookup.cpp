#include "engine/scheduler/prompt_lookup.hpp"

#include <algorithm>

namespace dynamo {
namespace {

constexpr int shortest_match = 2;
constexpr int long_match = 8;

/// What is left of a record's past after one more guess.
constexpr double record_memory = 0.9;

struct earlier_run {
  std::size_t end = 0;
  int length = 0;
};

/// The longest repeat of the end of `tokens`, and the latest of those. Beside attention, the scan costs nothing.
earlier_run find_repeat(std::span<const token_id> tokens) {
  earlier_run best;
  const auto last = tokens.rbegin();
  for (auto at = last + 1; best.length < long_match && (at = std::find(at, tokens.rend(), *last)) != tokens.rend();
       ++at) {
    const auto limit = at + std::min<std::ptrdiff_t>(long_match, tokens.rend() - at);
    if (const auto length = static_cast<int>(std::mismatch(at, limit, last).first - at); length > best.length)
      best = {static_cast<std::size_t>(tokens.rend() - at), length};
  }
  return best;
}

}  // namespace

prompt_lookup::record& prompt_lookup::record_for(int matched) {
  return records_.at(matched >= long_match ? 2 : static_cast<std::size_t>(matched >= long_match / 2));
}

std::span<const token_id> prompt_lookup::guess(std::span<const token_id> tokens, int most, double least_chance) {
  guesses_.clear();
  observed_ = 0;
  const auto repeat = find_repeat(tokens);
  matched_ = repeat.length;
  if (matched_ < shortest_match)
    return {};
  // A repeat may run on into its own guesses.
  for (auto from = repeat.end; guesses_.size() <= most_guesses; ++from)
    guesses_.push_back(from < tokens.size() ? tokens[from] : token_id{guesses_[from - tokens.size()]});
  int count = 0;
  for (double chance = 1; count < std::min(most, most_guesses); ++count) {
    const auto& past = record_for(matched_ + count);
    chance *= past.hits / past.tries;
    if (chance < least_chance)
      break;
  }
  return std::span{guesses_}.first(count);
}

void prompt_lookup::observe(token_id drawn) {
  if (observed_ >= guesses_.size())
    return;
  const bool is_hit = guesses_[observed_] == drawn;
  auto& past = record_for(matched_ + static_cast<int>(observed_));
  past = {past.hits * record_memory + (is_hit ? 1 : 0), past.tries * record_memory + 1};
  observed_ = is_hit ? observed_ + 1 : guesses_.size();
}

}  // namespace dynamo
