// Replays a Mooncake trace and some unlike loads through the block pool, under LRU and under the default policy.
#include <algorithm>
#include <cstdio>
#include <random>

#include "engine/kv/cache_loads.hpp"
#include "engine/kv/eviction/policies.hpp"
#include "measure.hpp"
#include "trace.hpp"

namespace dynamo::bench {
namespace {

using test::cache_load;
using trace_view = std::span<const sim::trace_request>;

constexpr std::uint32_t piece_tokens = 512;
constexpr int unlimited = 1 << 30;

double hit_rate(const cache_load& load, pb::Eviction kind, int blocks) {
  return test::hit_rate(load, *make_eviction_policy(kind, test::replay_block_size), blocks);
}

/// The prompts alone, in blocks of that many tokens.
cache_load load_of(trace_view trace, std::uint32_t block_size = piece_tokens) {
  cache_load load;
  for (const auto& request : trace) {
    auto& added = load.emplace_back();
    added.arrival = request.arrival;
    added.partial_block = static_cast<double>(request.input_tokens % block_size) / block_size;
    for (std::uint32_t block = 0; block < request.input_tokens / block_size; ++block)
      added.prompt.push_back(static_cast<token_id>(request.pieces[block * block_size / piece_tokens]));
  }
  return load;
}

/// An LRU cache outside the pool that also keeps partial blocks, as published figures for the trace do.
double plain_lru_hit_rate(trace_view trace, int blocks) {
  lru_cache cache{static_cast<std::size_t>(blocks)};
  double hits = 0;
  double asked = 0;
  for (const auto& request : trace) {
    std::vector<block_hash> chain;
    chain.reserve(request.pieces.size());
    for (const auto piece : request.pieces)
      chain.push_back({.low = piece});
    hits += static_cast<double>(std::min<std::size_t>(cache.use(chain).hits * piece_tokens, request.input_tokens));
    asked += request.input_tokens;
  }
  return hits / asked;
}

void compare_sizes(trace_view trace) {
  const auto load = load_of(trace);
  fmt::print("Share of the trace's prompt tokens served from the cache, in blocks of {} tokens\n", piece_tokens);
  fmt::print("{:>10} {:>10} {:>8} {:>8} {:>10}\n", "blocks", "plain LRU", "lru", "reuse", "reuse/lru");
  for (const int blocks : {500, 1000, 2000, 3000, 4000, 6400, 8000, 12000, 16000, 24000, 32000, 40000, 48000, 64000,
                           80000, 100000, 128000, unlimited}) {
    const auto lru = hit_rate(load, pb::LRU, blocks);
    const auto reuse = hit_rate(load, pb::REUSE, blocks);
    fmt::print("{:>10} {:>10.4f} {:>8.4f} {:>8.4f} {:>10.3f}\n",
               blocks == unlimited ? "unlimited" : std::to_string(blocks), plain_lru_hit_rate(trace, blocks), lru,
               reuse, reuse / lru);
  }
}

void compare(std::string_view name, const cache_load& load) {
  fmt::print("{:<28}", name);
  for (const int blocks : {500, 1000, 4000, 16000}) {
    const auto lru = hit_rate(load, pb::LRU, blocks);
    const auto reuse = hit_rate(load, pb::REUSE, blocks);
    fmt::print("   {:.3f} {:.3f}", lru, reuse);
  }
  fmt::print("\n");
}

void compare_variants(trace_view trace) {
  const auto load = load_of(trace);
  compare("trace, 1000 times as fast", test::sped_up(load, 1000));
  compare("trace, 100 times as slow", test::sped_up(load, 0.01));
  auto changed = load;
  for (auto& request : changed)
    request.arrival = 0;
  compare("trace, with a stopped clock", changed);

  // The first block is common to all, so the second names the conversation.
  changed = load;
  std::erase_if(changed, [](const auto& request) {
    return std::mt19937{static_cast<std::uint32_t>(request.prompt.size() > 1 ? request.prompt[1] : 0)}() % 4 != 0;
  });
  compare("trace, a quarter of it", changed);

  // The trace does not say which output a later prompt repeats, so none does.
  changed = load;
  for (std::size_t index = 0; index < trace.size(); ++index) {
    const auto& request = trace[index];
    changed[index].output.assign((request.input_tokens % piece_tokens + request.output_tokens) / piece_tokens,
                                 -1 - static_cast<token_id>(index));
    changed[index].duration = 0.02 * request.output_tokens;
  }
  compare("trace, with 20 ms a token", changed);
}

void compare_made_up_loads() {
  constexpr int requests = 10000;
  const auto recency = test::recency_load(requests, 1);
  const auto agents = test::agent_load(requests, 1);
  compare("pure recency", recency);
  compare("Zipf system prompts", test::zipf_load(requests, 1));
  compare("questions on documents", test::document_load(requests, 1));
  compare("agents in a flood", agents);
  compare("agents in a fixed order", test::round_robin_load(requests, 1));
  compare("chats", test::chat_load(requests, /*repeats_output=*/true, 1));
  compare("chats that drop the output", test::chat_load(requests, /*repeats_output=*/false, 1));
  compare("agents, then recency", test::followed_by(agents, recency));
  compare("recency, then agents", test::followed_by(recency, agents));
}

void time_small_blocks(trace_view trace) {
  constexpr int blocks = 128000;
  const auto load = load_of(trace, block_tokens);
  fmt::print("\nThe trace in {} blocks of {} tokens. CPU time covers hashing, table, pool and policy\n", blocks,
             block_tokens);
  for (const auto kind : {pb::LRU, pb::REUSE}) {
    const auto start = thread_seconds();
    const auto rate = hit_rate(load, kind, blocks);
    fmt::print("  {:<5}  hit rate {:.4f}, {:.0f} ns a block\n", kind == pb::LRU ? "lru" : "reuse", rate,
               (thread_seconds() - start) * 1e9 / test::prompt_blocks(load));
  }
}

absl::Status run(const sim::trace& file) {
  const trace_view trace = file.requests;
  const auto is_covered = [](const auto& request) {
    return request.pieces.size() * piece_tokens >= request.input_tokens;
  };
  if (file.piece_tokens != piece_tokens || !std::ranges::all_of(trace, is_covered))
    return invalid("the trace needs a hash id for each {} tokens of every prompt", piece_tokens);
  compare_sizes(trace);
  fmt::print("\nHit rates of lru and reuse at 500, 1000, 4000 and 16000 blocks\n");
  compare_variants(trace);
  compare_made_up_loads();
  time_small_blocks(trace);
  return absl::OkStatus();
}

}  // namespace
}  // namespace dynamo::bench

int main(int argc, char** argv) {
  return dynamo::bench::run_on_trace(argc, argv, dynamo::bench::run);
}
