#include "served_model.hpp"

#include <algorithm>
#include <cmath>
#include <deque>
#include <latch>

#include "engine/model/native_executor.hpp"
#include "engine/model/weight_loader.hpp"
#include "engine/ranks/follower.hpp"
#include "engine/step_future.hpp"
#include "support/sequences.hpp"

namespace dynamo::test {

served_model::served_model(const tiny_model& model, const model_shard& shard, const executor_options& options,
                           bool speculates)
    : model_{model} {
  model.save(folder_);
  const auto options_of = [options](int rank) {
    auto own = options;
    own.cpu.may_spin = false;
    if (own.gpu)
      own.gpu->index = rank;
    return own;
  };
  const auto roster = std::make_shared<pb::Roster>();
  const auto all_here = std::make_shared<std::latch>(shard.ranks());
  std::vector<packed_model> weights;
  for (auto own = shard; own.rank < shard.ranks(); ++own.rank) {
    weights.push_back(must(pack_in_memory(folder_.path(), *must(make_packer(options)), {.shard = own})));
    roster->add_cards();
    groups_.push_back(std::make_shared<rank_group>(own, "", [roster, all_here](const pb::RankCard& card) {
      *roster->mutable_cards(static_cast<int>(card.rank())) = card;
      all_here->arrive_and_wait();
      return *roster;
    }));
  }
  for (int rank = 1; rank < shard.ranks(); ++rank) {
    followers_.emplace_back([own = weights[rank], options = options_of(rank), group = groups_[rank]] {
      auto device = must(make_rank_executor(own, options, *group));
      follow_leader(*group, std::move(device), nullptr).IgnoreError();
    });
  }
  if (shard.ranks() == 1)
    ranks_.device = must(make_native_executor(weights[0], options_of(0), {}));
  else
    ranks_ =
        must(lead_ranks(groups_[0], must(make_rank_executor(weights[0], options_of(0), *groups_[0])), options, {}));
  const auto& info = device().info();
  engine_ = std::make_unique<scheduler>(
      scheduler_limits{.block_size = info.kv.block_size,
                       .total_blocks = info.kv.blocks,
                       .context_length = info.context_length,
                       .vocab_size = info.vocab_size,
                       .max_batch = options.max_step_sequences,
                       .prefill_chunk = options.max_step_tokens - options.max_step_sequences,
                       .groups = info.kv.spread.data,
                       .speculates = speculates});
}

served_model::~served_model() {
  for (const auto& group : groups_)
    group->abort();
  followers_.clear();
}

served_model::answers served_model::serve(const std::vector<pb::Sequence>& sequences, bool plans_ahead,
                                          const std::function<void()>& meanwhile) {
  for (const auto& sequence : sequences)
    REQUIRE(engine_->add(sequence, duty::generate, 1 << 20, {}) == absl::OkStatus());
  std::deque<step_future> in_flight;
  const auto launch = [&](const batch_plan* plan) {
    if (plan != nullptr)
      in_flight.push_back(launch_step(device(), *plan));
    return plan != nullptr;
  };
  answers all;
  while (!in_flight.empty() || launch(engine_->plan_step({}))) {
    steps_planned_ahead += plans_ahead && launch(engine_->plan_ahead({})) ? 1 : 0;
    meanwhile();
    const auto results = must(in_flight.front().get());
    in_flight.pop_front();
    for (const auto& update : engine_->complete(results, {}))
      std::ranges::copy(update.tokens(), std::back_inserter(all[update.id()]));
  }
  return all;
}

float served_model::largest_error() {
  std::vector<pb::Sequence> sequences;
  for (const int position : model_.positions) {
    const std::vector prompt(model_.prompt.begin(), model_.prompt.begin() + position + 1);
    sequences.emplace_back(make_sequence(sequences.size() + 1, prompt, 1)).mutable_sampling()->set_top_logprobs(20);
  }
  const auto all = serve(sequences);
  double largest = 0;
  for (std::size_t index = 0; index < sequences.size(); ++index) {
    const auto& logits = model_.logits[index];
    double total = 0;
    for (const double logit : logits)
      total += std::exp(logit);
    const auto& alternatives = all.at(index + 1).front().alternatives();
    REQUIRE(alternatives.size() == 20);
    for (const auto& each : alternatives)
      largest = std::max(largest, std::abs(each.logprob() - (logits[each.token()] - std::log(total))));
  }
  return static_cast<float>(largest);
}

std::map<sequence_id, std::vector<token_id>> tokens_of(const served_model::answers& answers) {
  std::map<sequence_id, std::vector<token_id>> ids;
  for (const auto& [id, tokens] : answers)
    for (const auto& token : tokens)
      ids[id].push_back(token.id());
  return ids;
}

}  // namespace dynamo::test
