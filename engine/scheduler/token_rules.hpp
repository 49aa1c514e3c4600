#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include "base/types.hpp"
#include "engine/batch_plan.hpp"
#include "engine/scheduler/token_constraint.hpp"
#include "transport/proto/sequence.pb.h"

namespace dynamo {

/// How one sequence draws its tokens and when it stops. All of its state follows from the prompt and the output so far,
/// so a sequence that is resumed elsewhere draws the same tokens.
class token_rules {
public:
  explicit token_rules(const pb::Sequence& sequence);

  int output_tokens() const { return output_tokens_; }
  bool looks_at_output() const { return penalised_ || has_grammar_; }

  /// No token can be drawn until `constrain` is called.
  bool awaits_constraint() const { return has_grammar_ && !constraint_; }
  void constrain(std::shared_ptr<token_constraint> constraint, int vocab_size);
  int tokens_left() const { return max_tokens_ - output_tokens_; }
  bool wants_logprobs() const { return sampling_.has_top_logprobs(); }

  /// Asks `plan` to draw the token at `position` from the logits of its last row. `unseen` tokens before it have yet to
  /// be accepted, which is possible only if it does not look at its output.
  void request_sample(int position, int unseen, batch_plan& plan) const;

  /// Counts a token of the output, and says whether that ends it. It has FAILED if the grammar allowed none.
  pb::Finish accept(token_id token);

private:
  struct history {
    bool seen = false;  // In the prompt or the output.
    int drawn = 0;
    float bias = 0;
  };

  pb::Sampling sampling_;
  int min_tokens_;
  int max_tokens_;
  bool penalised_;
  bool has_grammar_;
  std::shared_ptr<token_constraint> constraint_;
  std::size_t mask_words_ = 0;
  int output_tokens_ = 0;
  absl::flat_hash_set<token_id> stop_tokens_;
  absl::flat_hash_map<token_id, history> edited_;  // Every token whose logit may need an edit.
};

}  // namespace dynamo
