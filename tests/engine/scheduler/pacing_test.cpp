#include "engine/scheduler/pacing.hpp"

#include <algorithm>
#include <random>

#include "engine/scheduler/echo_engine.hpp"

namespace dynamo::test {
namespace {

constexpr step_costs gpu{.step = 0.005, .stream = 0.001, .prompt_token = 5e-5, .prompt_context = 1e-8};
constexpr step_costs cpu{.step = 0.01, .stream = 0.002, .prompt_token = 1e-3};

struct paced_engine : echo_engine {
  explicit paced_engine(const step_costs& costs, int chunk = 0, double slowdown = 1)
      : echo_engine{20000, chunk, 64, 40000} {
    measure(costs, slowdown);
  }

  /// Its prompt shares nothing with that of another id.
  void ask(sequence_id id, int prompt, int output, std::uint64_t ttft_ms = 0, std::uint64_t itl_ms = 0,
           double waited_ms = 0) {
    auto sequence = make_sequence(id, counting(prompt, static_cast<int>(id)), output);
    sequence.mutable_slo()->set_ttft_ms(ttft_ms);
    sequence.mutable_slo()->set_itl_ms(itl_ms);
    sequence.set_waited_ms(waited_ms);
    add(sequence);
  }

  double first_token(sequence_id id) { return token_times.at(id).front(); }

  double mean_gap(sequence_id id) {
    const auto& times = token_times.at(id);
    return (times.back() - times.front()) / static_cast<double>(times.size() - 1);
  }
};

int count_late(std::span<const due_prompt> prompts, std::span<const std::size_t> order) {
  int late = 0;
  double work = 0;
  for (const auto index : order)
    late += (work += prompts[index].work) > prompts[index].due ? 1 : 0;
  return late;
}

}  // namespace

TEST_CASE("no other order of prompts has fewer of them late") {
  for (unsigned seed = 0; seed < 200; ++seed) {
    CAPTURE(seed);
    std::mt19937 random{seed};
    std::vector<due_prompt> prompts(1 + random() % 6);
    for (auto& prompt : prompts)
      prompt = {static_cast<double>(1 + random() % 10), static_cast<double>(random() % 25), 1000};
    auto order = order_by_deadline(prompts, 1);
    const int late = count_late(prompts, order);
    int fewest = late;
    std::ranges::sort(order);
    REQUIRE(order.back() == prompts.size() - 1);
    for (bool more = true; more; more = std::ranges::next_permutation(order).found)
      fewest = std::min(fewest, count_late(prompts, order));
    CHECK(late == fewest);
  }
}

TEST_CASE("a prompt is put off only if the prompts' share of the time is short, and no further than its last call") {
  using order = std::vector<std::size_t>;
  CHECK(order_by_deadline(std::vector<due_prompt>{{3, 4, 20}, {1, 5, 25}}, 1) == order{0, 1});
  CHECK(order_by_deadline(std::vector<due_prompt>{{3, 4, 20}, {1, 5, 25}}, 0.75) == order{1, 0});
  CHECK(order_by_deadline(std::vector<due_prompt>{{3, -13, 3}, {1, 2, 10}}, 1) == order{0, 1});
}

TEST_CASE("an allowance buys fewer tokens late in a prompt, within its least and its most") {
  const allowance whole{.least = 10, .most = 900, .seconds = 0.04, .costs = gpu};
  CHECK(allowance{whole}.take(0, 5000) == 744);
  CHECK(allowance{whole}.take(20000, 5000) == 159);
  CHECK(allowance{whole}.take(1000000, 5000) == 10);
  CHECK(allowance{.most = 900, .seconds = 1, .costs = gpu}.take(0, 5000) == 900);

  auto shared = whole;
  CHECK(shared.take(0, 400) == 400);
  CHECK(shared.take(0, 5000) == 370);
  CHECK(shared.take(0, 5000) == 0);
}

TEST_CASE("a stream beside a long prompt keeps its ITL and gives the rest away, even if the costs are a little off") {
  for (const double slowdown : {0.8, 1.0, 1.2}) {
    for (const std::uint64_t itl_ms : {20, 60}) {
      CAPTURE(slowdown);
      CAPTURE(itl_ms);
      paced_engine engine{gpu, 0, slowdown};
      engine.ask(1, 40, 40, 0, itl_ms);
      engine.step();
      engine.ask(2, 30000, 1, 60000, itl_ms);
      engine.run();
      CHECK(engine.mean_gap(1) * 1000 <= itl_ms);
      CHECK(engine.mean_gap(1) * 1000 > 0.95 * itl_ms);
    }
  }
}

TEST_CASE("without an SLO a slow device keeps chunks of 512 and 128 tokens, and a fast one takes more") {
  const auto chunks = [](const step_costs& costs) {
    paced_engine engine{costs};
    engine.ask(1, 5000, 100);
    const int alone = engine.step();
    while (!engine.outcomes.contains(1))
      engine.step();
    engine.ask(2, 2000, 1);
    return std::pair{alone, engine.step() - 1};
  };
  CHECK(chunks(cpu).first < 2500);
  CHECK(chunks(cpu).first >= 512);
  CHECK(chunks(cpu).second == 128);
  CHECK(chunks(gpu).first > 2500);
  CHECK(chunks(gpu).second > 700);
}

TEST_CASE("short prompts pass one that would make them late, unless the chunk is fixed") {
  for (const int chunk : {0, 1024}) {
    paced_engine engine{gpu, chunk};
    engine.ask(1, 20000, 1, 2000);
    engine.step();
    engine.ask(2, 500, 1, 2000);
    engine.ask(3, 500, 1, 2000);
    engine.run();
    CHECK((engine.first_token(3) < 1) == (chunk == 0));
    CHECK((engine.first_token(1) <= engine.first_token(2)) == (chunk != 0));
  }
}

TEST_CASE("the time that a prompt has waited elsewhere counts, and a resumed stream goes before both") {
  paced_engine engine{gpu};
  engine.ask(1, 4000, 1, 2000);
  engine.ask(2, 4000, 1, 2000, 0, 500);
  auto resumed = make_sequence(3, counting(4000, 3), 2);
  resumed.add_output(3);
  engine.add(resumed);
  engine.run();
  CHECK(engine.first_token(3) < engine.first_token(2));
  CHECK(engine.first_token(2) < engine.first_token(1));
}

TEST_CASE("neither a flood of short prompts nor streams that leave no room starve a long prompt") {
  for (const bool floods : {true, false}) {
    CAPTURE(floods);
    paced_engine engine{gpu};
    for (sequence_id id = 2; id < 16 && !floods; ++id)
      engine.ask(id, 1000, 1000, 1000, 20);
    while (!floods && !engine.outcomes.contains(15))
      engine.step();
    const double asked = to_seconds(engine.now.time_since_epoch());
    engine.ask(1, 12000, 1, 1000, 20);
    for (sequence_id id = 20; id < 2000 && !engine.outcomes.contains(1); ++id) {
      if (floods)
        engine.ask(id, 1600, 1, 1000, 20);
      engine.step();
    }
    CHECK(engine.first_token(1) - asked > 2);
    CHECK(engine.first_token(1) - asked < 8);
  }
}

TEST_CASE("a prompt that is overtaken in the middle of a block takes the common prefix from the cache") {
  for (const int prefix : {9001, 9002, 9003, 9004}) {
    paced_engine engine{gpu};
    engine.ask(1, 20000, 3, static_cast<std::uint64_t>(prefix) - 7000);
    int tokens = engine.step();
    auto urgent = make_sequence(2, counting(prefix, 1), 1);
    urgent.mutable_hints()->set_priority(1);
    engine.add(urgent);
    tokens += engine.run();
    CHECK(tokens <= 20000 + 2 + 8);
    CHECK(engine.outcomes[1].tokens == counting(3, 1));
  }
}

}  // namespace dynamo::test
