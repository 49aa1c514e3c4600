#include <random>

#include "engine/scheduler/prompt_lookup.hpp"
#include "served_model.hpp"
#include "support/sequences.hpp"

namespace dynamo::test {

TEST_CASE("guesses change no token and no logprob, whatever the sampling, the stops and the room") {
  const auto model = tiny_model::named("smollm2");
  for (unsigned seed = 0; seed < 6; ++seed) {
    CAPTURE(seed);
    std::mt19937 random{seed};
    std::vector<pb::Sequence> sequences;
    for (sequence_id id = 1; id <= 1 + seed; ++id) {
      auto& sequence = sequences.emplace_back(
          make_sequence(id, counting(1 + static_cast<int>(random() % 30)), 40 + static_cast<int>(random() % 90)));
      auto& sampling = *sequence.mutable_sampling();
      sampling.set_temperature(static_cast<float>(id % 2 == 0));
      sampling.set_seed(id);
      sampling.set_top_logprobs(2);
      sampling.set_presence_penalty(id == 5 ? 1 : 0);
      for (const int favourite : {7, 8})  // Then it repeats itself, but not for ever.
        (*sampling.mutable_logit_bias())[favourite] = 8;
      sequence.mutable_stop()->set_min_tokens(30 + random() % 60);
      sequence.mutable_stop()->add_stop_tokens(id % 3 == 0 ? 8 : 9);
    }
    executor_options options{
        .kv_cache_bytes = 1 << 20, .block_size = 4, .max_step_tokens = 48, .max_step_sequences = 16};
    served_model plain{model, {}, options};
    options.kv_cache_bytes = plain.device().info().kv.layers.front().block_stride * 60;
    served_model guessing{model, {}, options, /*speculates=*/true};
    const auto spelled = [&](served_model& server) {
      std::string all;
      for (const auto& [id, tokens] : server.serve(sequences))
        for (const auto& token : tokens)
          all += token.SerializeAsString();
      return all;
    };
    CHECK((spelled(guessing) == spelled(plain)));
    CHECK(guessing.engine().good_guesses() > 0);
    CHECK(guessing.engine().pool().used() == 0);
  }
}

TEST_CASE("guessing stops where it does not pay, and starts again where it would") {
  std::mt19937 random{3};
  prompt_lookup lookup;
  std::vector<token_id> tokens{0};
  const auto rows_guessed = [&](const auto& next) {
    std::size_t rows = 0;
    for (int step = 0; step < 300; ++step) {
      rows += lookup.guess(tokens, prompt_lookup::most_guesses, 0.6).size();
      lookup.observe(tokens.emplace_back(next()));
    }
    return rows;
  };
  CHECK(rows_guessed([&] { return static_cast<token_id>(random() % 5); }) < 20);
  CHECK(rows_guessed([&] { return tokens[tokens.size() - 100]; }) > 2000);
}

}  // namespace dynamo::test
