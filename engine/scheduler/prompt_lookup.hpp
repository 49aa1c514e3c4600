#pragma once

#include <array>
#include <span>
#include <vector>

#include "base/types.hpp"

namespace dynamo {

/// Guesses a sequence's next tokens: those that followed its last few when they came before. It scores every guess
/// against what is then drawn, whether or not a step has checked it, and so knows how far its guesses are worth a row.
class prompt_lookup {
public:
  static constexpr int most_guesses = 8;

  /// Up to `most` tokens to follow `tokens`, each right with at least that chance. Valid until the next call.
  std::span<const token_id> guess(std::span<const token_id> tokens, int most, double least_chance);

  /// For each token that is drawn.
  void observe(token_id drawn);

private:
  /// How often a match of some length has gone on, lately.
  struct record {
    double hits = 0;
    double tries = 0;
  };

  record& record_for(int matched);

  std::array<record, 3> records_{{{0.5, 2}, {1, 2}, {1.5, 2}}};
  std::vector<token_id> guesses_;
  int matched_ = 0;  // Before the first of them.
  std::size_t observed_ = 0;
};

}  // namespace dynamo
