// Replays a Mooncake trace against the prefix index on one core, and checks every match against the naive twin.
#include <algorithm>
#include <cstdio>
#include <numeric>
#include <random>

#include "actors/router/naive_prefix_index.hpp"
#include "actors/router/prefix_index.hpp"
#include "measure.hpp"
#include "trace.hpp"

namespace dynamo::bench {
namespace {

using holding_list = std::vector<holding>;
using length_list = std::vector<std::uint32_t>;

constexpr int rounds = 3;
constexpr std::uint32_t many_workers = 1000;

/// Blocks, summed over a replay.
struct tally {
  std::size_t asked = 0;
  std::size_t examined = 0;  // Of those asked for, the ones up to the first that no worker continues with.
  std::size_t stored = 0;
  std::size_t removed = 0;
};

absl::StatusOr<tally> check(std::span<const served_request> requests, std::uint32_t workers) {
  prefix_index index;
  test::naive_prefix_index twin;
  holding_list overlaps(workers);
  holding_list expected(workers);
  tally blocks;
  for (const auto& request : requests) {
    index.match(request.prompt(), overlaps);
    twin.match(request.prompt(), expected);
    if (overlaps != expected || index.size() != twin.size())
      return invalid("the index differs from its twin at request {}", &request - requests.data() + 1);
    request.report(index);
    request.report(twin);
    blocks.asked += request.prompt_blocks;
    blocks.examined +=
        std::min<std::size_t>(std::ranges::max(overlaps, {}, &holding::device).device + 1, request.prompt_blocks);
    blocks.stored += request.blocks.size() - request.cache.hits;
    blocks.removed += request.cache.evicted.size();
  }
  fmt::print("  blocks: {} looked up ({} up to the first miss), {} stored, {} removed\n", blocks.asked, blocks.examined,
             blocks.stored, blocks.removed);
  fmt::print("  at the end: {} blocks in {:.1f} MB; all {} matches equal the twin's\n", index.size(),
             static_cast<double>(index.memory_bytes()) / 1e6, requests.size());
  return blocks;
}

/// The median CPU time of a replay, from an empty index, with `look_up` called before each request's events.
template <class Lookup>
double replay_seconds(std::span<const served_request> requests, const Lookup& look_up) {
  std::vector<double> times;
  for (int round = 0; round < rounds; ++round) {
    prefix_index index;
    const auto start = thread_seconds();
    for (const auto& request : requests) {
      look_up(index, request);
      request.report(index);
    }
    times.push_back(thread_seconds() - start);
  }
  std::ranges::sort(times);
  return times[rounds / 2];
}

absl::Status replay(const sim::trace& trace, std::uint32_t workers, std::size_t cache_blocks) {
  fmt::print("{} workers with caches of {} blocks\n", workers, cache_blocks);
  const auto requests = serve(trace, workers, cache_blocks);
  DYNAMO_ASSIGN_OR_RETURN(const auto blocks, check(requests, workers));
  holding_list overlaps(workers);
  std::vector<block_hash> chain;
  latencies matches;
  const auto whole = replay_seconds(requests, [&](const prefix_index& index, const served_request& request) {
    // A router has the chain in its CPU's cache, having just made it.
    chain.assign(request.prompt().begin(), request.prompt().end());
    matches.time([&] { index.match(chain, overlaps); });
  });
  const auto events_alone = replay_seconds(requests, [](const prefix_index&, const served_request&) {});
  const auto events = blocks.stored + blocks.removed;
  const auto millions = [](std::size_t count, double seconds) { return static_cast<double>(count) / seconds / 1e6; };
  fmt::print(
      "  million blocks a second: {:.1f} in all, {:.1f} with lookups up to the first miss, {:.1f} for stores and "
      "removals alone\n",
      millions(blocks.asked + events, whole), millions(blocks.examined + events, whole),
      millions(events, events_alone));
  fmt::print("  match: {}\n", matches.summary());
  return absl::OkStatus();
}

/// Times the match of one chain, of which each worker holds its element of `lengths`, stored in or out of order.
absl::Status match_shared(std::string_view title, const length_list& lengths, bool shuffled) {
  const auto chain = chain_of({}, std::vector<token_id>(std::ranges::max(lengths) * block_tokens));
  std::mt19937 random{1};
  prefix_index index;
  for (std::uint32_t worker = 0; worker < lengths.size(); ++worker) {
    std::vector held(chain.begin(), chain.begin() + lengths[worker]);
    if (shuffled)
      std::ranges::shuffle(held, random);
    index.store(worker, held);
  }
  holding_list overlaps(lengths.size());
  latencies matches;
  for (int round = 0; round < 5000; ++round)
    matches.time([&] { index.match(chain, overlaps); });
  if (!std::ranges::equal(overlaps, lengths, {}, &holding::device))
    return invalid("wrong overlaps for the prefix that {}", title);
  fmt::print("  {}: {}\n", title, matches.summary());
  return absl::OkStatus();
}

absl::Status match_shared_prefixes() {
  constexpr std::uint32_t length = 2048;
  fmt::print("Match of a prefix of {} blocks over {} workers, with warm CPU caches\n", length, many_workers);
  length_list lengths(many_workers, length);
  DYNAMO_RETURN_IF_ERROR(match_shared("all hold", lengths, false));
  DYNAMO_RETURN_IF_ERROR(match_shared("all hold, stored in random order", lengths, true));
  std::iota(lengths.rbegin(), lengths.rend(), length - many_workers + 1);
  return match_shared("each holds to a different length", lengths, false);
}

void hash_prompts(const sim::trace& trace) {
  latencies prompts;
  for (std::size_t index = 0; index < trace.requests.size(); ++index) {
    const auto tokens = prompt_of(trace, index);
    prompts.time([&] { chain_of({}, tokens); });
  }
  fmt::print("Hashing a prompt: {}\n", prompts.summary());
}

absl::Status run(const sim::trace& trace) {
  DYNAMO_RETURN_IF_ERROR(replay(trace, 64, 16384));
  DYNAMO_RETURN_IF_ERROR(replay(trace, many_workers, 8192));
  DYNAMO_RETURN_IF_ERROR(match_shared_prefixes());
  hash_prompts(trace);
  return absl::OkStatus();
}

}  // namespace
}  // namespace dynamo::bench

int main(int argc, char** argv) {
  return dynamo::bench::run_on_trace(argc, argv, dynamo::bench::run);
}
