#include "actors/router/policy.hpp"

#include <cmath>

#include "support/environment.hpp"

namespace dynamo::test {
namespace {

/// A prompt of ten blocks, and workers that are described by hand.
struct contest {
  explicit contest(const std::string& name, double weight = 1, double temperature = 0) {
    pb::RouterSettings settings;
    settings.set_policy(name);
    settings.set_overlap_weight(weight);
    settings.set_temperature(temperature);
    policy = must(make_routing_policy(settings, 1));
    pb::Topology members;
    for (replica_id id = 1; id <= 3; ++id) {
      members.add_replicas()->set_id(id);
      members.mutable_replicas()->rbegin()->set_role(pb::DECODE);
    }
    table.on_topology(topology{members});
  }

  void add(std::uint32_t overlap, int sequences, int blocks, int prompt_tokens = 0, int context = 0) {
    const replica_id id = options.size() + 1;
    pb::WorkerStatus status;
    auto& load = *status.mutable_backlog();
    load.set_sequences(sequences);
    load.set_streams(sequences);
    load.set_stream_context(context);
    load.set_blocks(blocks);
    load.set_prompt_tokens(prompt_tokens);
    load.set_free_blocks(1000);
    table.on_status(id, status, {});
    options.push_back({&table.views()[table.slot_of(id)], &wanted, overlap});
  }

  std::vector<double> costs(worker_task part = pb::Candidate::AGGREGATED) {
    policy->score(part, options, table);
    std::vector<double> result;
    result.reserve(options.size());
    for (const auto& option : options)
      result.push_back(option.cost);
    return result;
  }

  replica_id winner() {
    costs();
    return policy->pick(options).worker->id;
  }

  std::unique_ptr<routing_policy> policy;
  worker_table table;
  demand wanted{.tokens = 160,
                .block_size = 16,
                .expected_output = 100,
                .usual_output = 100,
                .explained = true,
                .chain = std::make_shared<block_chain>(block_chain{{1, 1}, {2, 2}, {3, 3}})};
  std::vector<candidate> options;
};

void add_dynamos_example(contest& example) {
  example.add(2, 1, 10);
  example.add(5, 1, 5);
  example.add(8, 1, 9);
}

}  // namespace

TEST_CASE("the dynamo policy gives the costs of NVIDIA Dynamo's worked example") {
  // There they are 18, 10 and 11, before the prompt's own 10 blocks are added to each.
  contest plain{"dynamo"};
  add_dynamos_example(plain);
  CHECK(plain.costs() == std::vector<double>{28, 20, 21});
  CHECK(plain.costs(pb::Candidate::PREFILL) == std::vector<double>{8, 5, 2});
  CHECK(plain.costs(pb::Candidate::DECODE) == std::vector<double>{20, 15, 19});
  CHECK(plain.winner() == 2);

  contest weighted{"dynamo", 2};
  add_dynamos_example(weighted);
  CHECK(weighted.costs() == std::vector<double>{36, 25, 23});

  // Blocks that a running sequence holds already do not count again.
  plain.table.book(3, 77, {.chain = plain.wanted.chain});
  CHECK(plain.costs().back() == 18);
}

TEST_CASE("the dynamo policy's temperature draws by the softmax of the normalised costs") {
  contest example{"dynamo", 1, 0.5};
  add_dynamos_example(example);
  constexpr int draws = 20000;
  std::map<replica_id, double> shares;
  for (int i = 0; i < draws; ++i)
    shares[example.winner()] += 1.0 / draws;
  const std::vector odds{std::exp(-8 / 4.0), 1.0, std::exp(-1 / 4.0)};
  for (replica_id id = 1; id <= 3; ++id)
    CHECK(std::abs(shares[id] - odds[id - 1] / (odds[0] + odds[1] + odds[2])) < 0.015);
}

TEST_CASE("the product policy multiplies prompt tokens by batch size") {
  contest example{"product"};
  example.add(0, 0, 0);
  example.add(9, 7, 0);
  example.add(9, 1, 0, 100);
  CHECK(example.costs() == std::vector<double>{160, 128, 232});
}

TEST_CASE("least-loaded counts sequences, then tokens, and ignores the cache") {
  contest example{"least-loaded"};
  example.add(9, 2, 0);
  example.add(9, 1, 0, 50);
  example.add(0, 1, 0, 20);
  CHECK(example.winner() == 3);
}

TEST_CASE("the random policy reaches every worker about as often") {
  contest example{"random"};
  add_dynamos_example(example);
  std::map<replica_id, int> wins;
  for (int i = 0; i < 3000; ++i)
    ++wins[example.winner()];
  for (replica_id id = 1; id <= 3; ++id)
    CHECK(std::abs(wins[id] - 1000) < 100);
}

TEST_CASE("the cost is queueing, prefill and the delay to others, in seconds") {
  worker_view worker{.free_blocks = 1000, .costs = {{.step = 0.01, .stream = 0.001, .prompt_token = 0.002}}};
  const demand wanted{.tokens = 160, .block_size = 16, .expected_output = 100};
  const candidate option{&worker, &wanted, 5};
  const auto cost = [&](worker_task part = pb::Candidate::AGGREGATED) {
    return doctest::Approx{predict_seconds(part, option)};
  };
  CHECK(cost() == 0.01 + 0.16);
  worker.load.work.prompt_tokens = 50;
  CHECK(cost() == 0.01 + 0.16 + 0.1);
  worker.load.work = {.streams = 2};
  CHECK(cost() == 0.012 + 0.16 * 3 + 100 * 0.004);
  worker.costs.transfer_token = 0.0001;
  CHECK(cost(pb::Candidate::DECODE) == 0.012 + 0.008 + 100 * 0.004);
  worker.load.work = {};
  worker.free_blocks = 1;
  CHECK(cost() == 0.01 + 0.16 + worker.eviction_risk * 64 * 0.002);
}

TEST_CASE("the cost counts a worker's sequences by their work, so a long prompt shuns a few long streams") {
  contest alike{"cost"};
  alike.add(0, 2, 0, 0, 2000);
  alike.add(0, 6, 0, 0, 6000);
  const auto costs = alike.costs();
  for (const int place : {0, 1})
    CHECK(costs[place] == doctest::Approx{predict_seconds(pb::Candidate::AGGREGATED, alike.options[place])});

  contest unlike{"cost"};
  unlike.wanted.tokens = 15000;
  unlike.add(0, 2, 0, 0, 100000);
  unlike.add(0, 20, 0, 0, 20000);
  CHECK(unlike.winner() == 2);
}

}  // namespace dynamo::test
