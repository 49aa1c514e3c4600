#include "engine/scheduler/token_rules.hpp"

#include <limits>

namespace dynamo {

token_rules::token_rules(const pb::Sequence& sequence)
    : sampling_{sequence.sampling()},
      min_tokens_{static_cast<int>(sequence.stop().min_tokens())},
      max_tokens_{static_cast<int>(sequence.stop().max_tokens())},
      penalised_{sampling_.repetition_penalty() != 1 || sampling_.frequency_penalty() != 0 ||
                 sampling_.presence_penalty() != 0},
      has_grammar_{!sequence.grammar().empty()},
      stop_tokens_{sequence.stop().stop_tokens().begin(), sequence.stop().stop_tokens().end()} {
  for (const auto& [token, bias] : sampling_.logit_bias())
    edited_[token].bias = bias;
  if (min_tokens_ > 0)
    for (const auto token : stop_tokens_)
      edited_.try_emplace(token);
  if (sampling_.repetition_penalty() != 1)
    for (const auto token : sequence.prompt())
      edited_[token].seen = true;
  for (const auto token : sequence.output())
    accept(token);
}

void token_rules::constrain(std::shared_ptr<token_constraint> constraint, int vocab_size) {
  constraint_ = std::move(constraint);
  mask_words_ = (vocab_size + 31) / 32;
}

void token_rules::request_sample(int position, int unseen, batch_plan& plan) const {
  plan.samples.push_back({
      .row = static_cast<int>(plan.tokens.size()) - 1,
      .temperature = sampling_.temperature(),
      .top_k = static_cast<int>(sampling_.top_k()),
      .top_p = sampling_.top_p(),
      .min_p = sampling_.min_p(),
      .seed = sampling_.seed(),
      .position = position,
      .top_logprobs = wants_logprobs() ? static_cast<int>(sampling_.top_logprobs()) : -1,
      .first_edit = static_cast<int>(plan.edits.size()),
      .edit_count = static_cast<int>(edited_.size()),
  });
  if (constraint_) {
    plan.samples.back().first_mask_word = static_cast<int>(plan.masks.size());
    plan.masks.resize(plan.masks.size() + mask_words_);
    constraint_->fill_mask(std::span{plan.masks}.last(mask_words_));
  }
  for (const auto& [token, past] : edited_) {
    float bias = past.bias;
    if (past.drawn > 0)
      bias -= sampling_.frequency_penalty() * static_cast<float>(past.drawn) + sampling_.presence_penalty();
    if (output_tokens_ + unseen < min_tokens_ && stop_tokens_.contains(token))
      bias = -std::numeric_limits<float>::infinity();
    plan.edits.push_back({.token = token, .penalty = past.seen ? sampling_.repetition_penalty() : 1, .bias = bias});
  }
}

pb::Finish token_rules::accept(token_id token) {
  ++output_tokens_;
  if (penalised_) {
    auto& past = edited_[token];
    past.seen = true;
    ++past.drawn;
  }
  if (constraint_ && !constraint_->accept(token))
    return pb::FAILED;
  if (stop_tokens_.contains(token))
    return pb::STOP_TOKEN;
  if (constraint_ && constraint_->is_over())
    return pb::EXHAUSTED;
  return output_tokens_ >= max_tokens_ ? pb::LENGTH : pb::UNFINISHED;
}

}  // namespace dynamo
