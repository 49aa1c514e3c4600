#include "engine/scheduler/scheduler.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "engine/scheduler/echo_engine.hpp"
#include "engine/scheduler/token_rules.hpp"
#include "support/environment.hpp"
#include "support/sequences.hpp"

namespace dynamo::test {
namespace {

pb::Sequence with_priority(pb::Sequence sequence, double priority, std::uint32_t strict = 0) {
  sequence.mutable_hints()->set_priority(priority);
  sequence.mutable_hints()->set_strict_priority(strict);
  return sequence;
}

}  // namespace

TEST_CASE("a long prompt is chunked, and a running stream gets a token in every step") {
  echo_engine engine{100, 8};
  engine.add(make_sequence(1, counting(8)));
  CHECK(engine.step() == 8);
  engine.add(make_sequence(2, counting(20, 100)));
  for (const int tokens : {9, 9, 5, 2})
    CHECK(engine.step() == tokens);
  CHECK(engine.outcomes[1].tokens == counting(5));
  CHECK(engine.outcomes[2].tokens == counting(2, 100));
}

TEST_CASE("a prefix is computed once, even for prompts that arrive together, unless their salts differ") {
  echo_engine engine{100};
  for (const sequence_id id : {1, 2, 3})
    engine.add(make_sequence(id, counting(18), 1));
  CHECK(engine.run() == 18 + 2 + 2);
  CHECK(engine.outcomes[1].prefill.cached_tokens() == 0);
  CHECK(engine.outcomes[3].prefill.cached_tokens() == 16);

  auto salted = make_sequence(4, counting(18), 1);
  salted.set_cache_salt("tenant");
  engine.add(salted);
  CHECK(engine.run() == 18);
}

TEST_CASE("a prompt that can never run is refused, and an output ends where the pool does") {
  echo_engine engine{4};
  CHECK(fails_with(engine.core.check(make_sequence(1, counting(17))), "KV pool holds only 16"));
  CHECK(fails_with(engine.core.check(make_sequence(1, counting(1000))), "context"));
  CHECK(fails_with(engine.core.check(make_sequence(1, {})), "empty"));
  CHECK(fails_with(engine.core.check(make_sequence(1, {50000})), "vocabulary"));
  engine.add(make_sequence(1, counting(14)));
  engine.run();
  CHECK(engine.outcomes[1].tokens == counting(3));
  CHECK(engine.outcomes[1].finish == pb::LENGTH);
}

TEST_CASE("a sequence without credit pauses, yields its blocks, and goes on when granted more") {
  echo_engine engine{8};
  engine.add(make_sequence(1, counting(14)), 3);
  engine.run();
  CHECK(engine.outcomes[1].tokens == counting(3));
  engine.add(make_sequence(2, counting(16, 100)));
  engine.run();
  CHECK(engine.outcomes[2].tokens == counting(16, 100));
  engine.core.grant(1, unlimited);
  engine.run();
  CHECK(engine.outcomes[1].tokens == counting(14));
}

TEST_CASE("a sequence that is removed during its step keeps its blocks until the step ends") {
  echo_engine engine{8};
  engine.add(make_sequence(1, counting(6)));
  engine.step([&] {
    engine.core.remove(1);
    CHECK(engine.core.pool().used() == 2);
  });
  CHECK(engine.core.pool().used() == 0);
  CHECK(engine.outcomes.empty());
}

TEST_CASE("prompts are computed by strict priority, then priority, then age, and a step holds none less urgent") {
  echo_engine engine{100, 16};
  engine.add(make_sequence(1, counting(10, 100), 1));
  engine.add(with_priority(make_sequence(2, counting(10, 200), 1), -1));
  engine.add(with_priority(make_sequence(3, counting(10, 300), 1), 5));
  engine.add(with_priority(make_sequence(4, counting(10, 400), 1), -9, 1));
  for (const sequence_id id : {4, 3, 1, 2}) {
    CHECK(engine.step() == 10);
    CHECK(engine.outcomes[id].finish == pb::LENGTH);
  }
}

TEST_CASE("an urgent prompt takes the blocks or the place of a less urgent stream, which loses no token") {
  for (const bool short_of_blocks : {true, false}) {
    echo_engine engine{short_of_blocks ? 16 : 100, 0, short_of_blocks ? 8 : 1};
    engine.add(make_sequence(1, counting(30)));
    engine.step();
    engine.add(make_sequence(2, counting(34, 100), 1));
    engine.step();
    CHECK(engine.core.preemptions() == 0);
    engine.add(with_priority(make_sequence(3, counting(34, 200), 1), 1));
    engine.step();
    CHECK(engine.outcomes[3].finish == pb::LENGTH);
    engine.run();
    CHECK(engine.outcomes[1].tokens == counting(30));
    CHECK(engine.outcomes[2].finish == pb::LENGTH);
  }
}

TEST_CASE("a heavy tenant's stream sits out a few steps for a light one's prompt, and no more") {
  echo_engine engine{200, 8};
  engine.add(make_sequence(1, counting(8)));
  engine.step();
  auto light = make_sequence(2, counting(400, 100), 1);
  light.mutable_hints()->set_is_light(true);
  engine.add(light);
  CHECK(engine.step() == 8);
  CHECK(engine.outcomes[1].tokens == counting(1));
  for (int step = 0; step < 45; ++step)
    engine.step();
  CHECK(engine.outcomes[1].tokens == counting(8));
  CHECK(engine.outcomes[2].tokens.empty());
}

TEST_CASE("nobody is preempted for an urgent prompt that would not fit even then") {
  echo_engine engine{20};
  engine.add(with_priority(make_sequence(1, counting(40), 4), 1));
  engine.add(make_sequence(2, counting(41), 4));
  engine.step();
  engine.step();
  engine.add(with_priority(make_sequence(3, counting(44, 100), 1), 1));
  engine.step();
  CHECK(engine.core.preemptions() == 0);
  engine.run();
  CHECK(engine.outcomes[3].finish == pb::LENGTH);
}

TEST_CASE("no flood of urgent prompts starves another") {
  for (unsigned seed = 0; seed < 20; ++seed) {
    CAPTURE(seed);
    std::mt19937 random{seed};
    echo_engine engine{20 + static_cast<int>(random() % 40), 8, 1 + static_cast<int>(random() % 8)};
    engine.add(make_sequence(1, counting(30, 7000)));
    for (sequence_id id = 2; id < 200 && engine.outcomes[1].finish == pb::UNFINISHED; ++id) {
      engine.add(with_priority(make_sequence(id, random_prompt(random, 30), 2), seed % 2 == 0 ? 1 : id, random() % 2));
      engine.step();
    }
    CHECK(engine.outcomes[1].tokens == counting(30, 7000));
  }
}

TEST_CASE("idle work runs in small steps when nothing else can, is no load, and gives way") {
  echo_engine engine{40};
  auto idle = make_sequence(1, counting(100), 1);
  idle.mutable_hints()->set_idle(true);
  engine.add(idle);
  CHECK(engine.step() == 32);
  CHECK(engine.core.on_hand().sequences == 0);
  engine.add(make_sequence(2, counting(8, 500), 3));
  for (const int tokens : {8, 1, 1, 32})
    CHECK(engine.step() == tokens);
  engine.add(make_sequence(3, counting(100, 900), 1));
  CHECK(engine.step() == 100);
  engine.run();
  CHECK(engine.outcomes[1].finish == pb::LENGTH);
}

TEST_CASE("a stream counts as leaving by the share of its expected output that it has reached") {
  echo_engine engine{40};
  auto sequence = make_sequence(1, counting(20));
  sequence.mutable_hints()->set_expected_output(4);
  engine.add(sequence);
  for (const double share : {0.25, 0.5, 0.75, 1.0, 1.0}) {
    engine.step();
    CHECK(engine.core.on_hand().leaving == share);
  }
}

TEST_CASE("a prompt goes to the group that has its prefix, unless it has no room there") {
  for (const int streams : {0, 2}) {
    echo_engine engine{40, 0, 8, 1000, /*groups=*/2};
    engine.add(make_sequence(1, counting(48), 1));
    engine.run();
    // Each finds the start of that prompt in the first group, and holds a few blocks more there.
    for (int stream = 0; stream < streams; ++stream) {
      auto prompt = counting(12);
      prompt.resize(24, 900 + stream);
      engine.add(make_sequence(10 + stream, prompt));
      engine.step();
    }
    engine.add(make_sequence(2, counting(64), 1));
    engine.core.admit(engine.now);
    REQUIRE(engine.core.table(2) != nullptr);
    CHECK(engine.core.table(2)->group() == (streams == 0 ? 0 : 1));
  }
}

TEST_CASE("under pressure every sequence that is not cancelled gets exactly its answer") {
  std::uint64_t preemptions = 0;
  for (unsigned seed = 0; seed < 30; ++seed) {
    CAPTURE(seed);
    std::mt19937 random{seed};
    const int groups = 1 + static_cast<int>(seed % 3);
    echo_engine engine{groups * (20 + static_cast<int>(seed / 2)), static_cast<int>(random() % 12),
                       1 + static_cast<int>(seed % 8), 1000, groups};
    std::map<sequence_id, std::vector<token_id>> expected;
    const auto disturb = [&] {
      const sequence_id id = 1 + random() % 60;
      if (random() % 4 != 0) {
        engine.core.grant(id, static_cast<int>(random() % 50));
      } else if (expected.erase(id) > 0) {
        engine.core.remove(id);
      }
      engine.core.admit(engine.now);
    };
    for (sequence_id id = 1; id <= 60; ++id) {
      expected[id] = random_prompt(random, 40);
      auto sequence =
          with_priority(make_sequence(id, expected[id]), seed % 2 == 0 ? 0 : static_cast<int>(random() % 3));
      sequence.mutable_hints()->set_idle(seed % 2 == 1 && random() % 8 == 0);
      engine.add(sequence, 1 + static_cast<int>(random() % 50));
      for (auto steps = random() % 8; steps > 0; --steps)
        engine.step(disturb);
    }
    for (const auto& [id, prompt] : expected)
      engine.core.grant(id, unlimited);
    engine.run();
    for (const auto& [id, prompt] : expected)
      REQUIRE(engine.outcomes[id].tokens == prompt);
    REQUIRE(engine.core.pool().used() == 0);
    preemptions += engine.core.preemptions();
  }
  CHECK(preemptions > 100);
}

TEST_CASE("penalties, biases and min_tokens become edits that follow from the tokens alone") {
  auto sequence = make_sequence(1, {10, 11}, 5);
  auto& sampling = *sequence.mutable_sampling();
  sampling.set_repetition_penalty(2);
  sampling.set_frequency_penalty(0.5F);
  sampling.set_presence_penalty(0.25F);
  (*sampling.mutable_logit_bias())[12] = 3;
  sequence.mutable_stop()->set_min_tokens(4);
  sequence.mutable_stop()->add_stop_tokens(2);
  using edits = std::map<token_id, std::pair<float, float>>;
  const auto edits_of = [](const token_rules& rules) {
    batch_plan plan;
    rules.request_sample(0, 0, plan);
    edits result;
    for (const auto& edit : plan.edits)
      result[edit.token] = {edit.penalty, edit.bias};
    return result;
  };

  token_rules rules{sequence};
  for (const token_id token : {11, 12, 12}) {
    CHECK(rules.accept(token) == pb::UNFINISHED);
    sequence.add_output(token);
  }
  CHECK((edits_of(rules) == edits{{2, {1, -INFINITY}}, {10, {2, 0}}, {11, {2, -0.75F}}, {12, {2, 1.75F}}}));
  CHECK((edits_of(token_rules{sequence}) == edits_of(rules)));
  CHECK(rules.accept(13) == pb::UNFINISHED);
  CHECK(edits_of(rules)[2].second == 0);
  CHECK(token_rules{rules}.accept(2) == pb::STOP_TOKEN);
  CHECK(rules.accept(13) == pb::LENGTH);
}

}  // namespace dynamo::test
