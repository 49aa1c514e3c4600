#pragma once

#include <numeric>
#include <random>
#include <vector>

#include "base/types.hpp"
#include "transport/proto/sequence.pb.h"

namespace dynamo::test {

inline std::vector<token_id> counting(int length, token_id first = 0) {
  std::vector<token_id> tokens(length);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

/// Starts like one of a few others, so that prefixes are shared.
inline std::vector<token_id> random_prompt(std::mt19937& random, int longest) {
  const auto length = 1 + static_cast<int>(random() % longest);
  auto tokens = counting(length, static_cast<token_id>(random() % 3) * 1000);
  for (auto index = random() % (length + 1); index < tokens.size(); ++index)
    tokens[index] = static_cast<token_id>(random() % 50000);
  return tokens;
}

/// Greedy, with no penalty.
inline pb::Sequence make_sequence(sequence_id id, const std::vector<token_id>& prompt, int max_tokens = 100000) {
  pb::Sequence sequence;
  sequence.set_id(id);
  sequence.mutable_prompt()->Assign(prompt.begin(), prompt.end());
  sequence.mutable_sampling()->set_top_p(1);
  sequence.mutable_sampling()->set_repetition_penalty(1);
  sequence.mutable_stop()->set_max_tokens(max_tokens);
  return sequence;
}

/// The sum of a sequence's updates.
struct outcome {
  std::vector<token_id> tokens;
  pb::Finish finish = pb::UNFINISHED;
  pb::Prefill prefill;
  pb::Error error;
  unsigned failovers = 0;
  unsigned moves = 0;

  void add(const pb::SequenceUpdate& update) {
    for (const auto& token : update.tokens())
      tokens.push_back(token.id());
    if (update.has_prefill())
      prefill = update.prefill();
    finish = update.finish();
    error = update.error();
    failovers += update.failovers();
    moves += update.moves();
  }
};

}  // namespace dynamo::test
