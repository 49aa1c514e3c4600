#include "trace.hpp"

#include <cstdlib>
#include <random>
#include <ranges>

#include "graph/sim/trace_file.hpp"
#include "transport/proto/sequence.pb.h"

namespace dynamo::bench {

std::vector<token_id> prompt_of(const sim::trace& trace, std::size_t index) {
  pb::Sequence sequence;
  sim::make_prompt(trace, index, 0, sequence);
  return {sequence.prompt().begin(), sequence.prompt().end()};
}

std::vector<block_hash> chain_of(block_hash parent, std::span<const token_id> tokens) {
  std::vector<block_hash> chain(tokens.size() / block_tokens);
  for (std::size_t i = 0; i < chain.size(); ++i)
    chain[i] = parent = child_hash(parent, tokens.subspan(i * block_tokens, block_tokens));
  return chain;
}

lru_cache::change lru_cache::use(std::span<const block_hash> chain) {
  change result;
  for (const auto& block : chain | std::views::reverse) {
    const auto [place, is_new] = places_.try_emplace(block);
    if (is_new) {
      place->second = order_.insert(order_.end(), block);
    } else {
      order_.splice(order_.end(), order_, place->second);
      ++result.hits;
    }
  }
  for (; order_.size() > capacity_; order_.pop_front()) {
    result.evicted.push_back(order_.front());
    places_.erase(order_.front());
  }
  return result;
}

std::vector<served_request> serve(const sim::trace& trace, std::uint32_t workers, std::size_t cache_blocks) {
  std::mt19937 random{1};
  absl::flat_hash_map<std::uint64_t, std::uint32_t> last_workers;  // By second piece, as the first is common to all.
  std::vector<served_request> served;
  for (const auto& request : trace.requests) {
    auto worker = static_cast<std::uint32_t>(random() % workers);
    if (request.pieces.size() > 1) {
      auto& last = last_workers.try_emplace(request.pieces[1], worker).first->second;
      worker = last = random() % 4 == 0 ? worker : last;
    }
    auto tokens = prompt_of(trace, served.size());
    const auto reply = -1 - static_cast<token_id>(served.size());
    tokens.resize(std::min(tokens.size() + request.output_tokens, cache_blocks * block_tokens), reply);
    served.push_back({worker, chain_of(root_hash("trace", ""), tokens),
                      std::min(request.input_tokens / block_tokens, cache_blocks)});
  }
  // One cache at a time takes far less memory.
  for (std::uint32_t worker = 0; worker < workers; ++worker) {
    lru_cache cache{cache_blocks};
    for (auto& request : served) {
      if (request.worker == worker)
        request.cache = cache.use(request.blocks);
    }
  }
  return served;
}

int run_on_trace(int argc, char** argv, absl::Status (*run)(const sim::trace&)) {
  const auto trace = argc == 2 ? sim::read_trace(argv[1]) : invalid("expected the path of a trace");
  const auto status = trace.ok() ? run(*trace) : trace.status();
  if (!status.ok())
    fmt::print(stderr, "{}: {}\n", std::filesystem::path{argv[0]}.filename().string(), message_of(status));
  return status.ok() ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace dynamo::bench
