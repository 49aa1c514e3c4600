#include "engine/kv/cache_loads.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <map>
#include <memory>
#include <random>

#include "engine/kv/block_table.hpp"
#include "transport/proto/sequence.pb.h"

namespace dynamo::test {
namespace {

using blocks = std::vector<token_id>;

time_point at(double seconds) {
  return time_point{std::chrono::duration_cast<time_point::duration>(std::chrono::duration<double>{seconds})};
}

/// Draws the same numbers with every standard library.
class load_maker {
public:
  explicit load_maker(std::uint32_t seed) : random_{seed} {}

  double uniform() { return (static_cast<double>(random_()) + 0.5) / 0x1p32; }
  double exponential(double mean) { return -mean * std::log(uniform()); }
  double log_uniform(double least, double most) { return least * std::pow(most / least, uniform()); }

  /// `start` and then some blocks that no other has.
  blocks extended(blocks start, double least, double most) {
    start.resize(start.size() + static_cast<std::size_t>(log_uniform(least, most)), ++last_content_);
    return start;
  }

  void add(cache_request request) { load_.push_back(std::move(request)); }
  int size() const { return static_cast<int>(load_.size()); }

  cache_load finish() {
    std::ranges::stable_sort(load_, {}, &cache_request::arrival);
    return std::move(load_);
  }

private:
  std::mt19937 random_;
  token_id last_content_ = 0;
  cache_load load_;
};

}  // namespace

double prompt_blocks(const cache_load& load) {
  double sum = 0;
  for (const auto& request : load)
    sum += static_cast<double>(request.prompt.size()) + request.partial_block;
  return sum;
}

double hit_rate(const cache_load& load, eviction_policy& policy, int total_blocks) {
  block_pool pool{total_blocks, policy};
  std::multimap<double, std::pair<const cache_request*, std::unique_ptr<block_table>>> running;
  double hits = 0;
  for (const auto& request : load) {
    for (; !running.empty() && running.begin()->first <= request.arrival; running.erase(running.begin())) {
      const auto& [done, table] = running.begin()->second;
      const int prompt = static_cast<int>(done->prompt.size());
      table->set_use(policy.on_departure(table->use(), table->hashes(), prompt, at(running.begin()->first)));
    }
    pool.take_changes();
    if (std::ssize(request.prompt) + std::ssize(request.output) + 1 > pool.available())
      continue;
    auto table = std::make_unique<block_table>(pool, replay_block_size, block_hash{});
    const auto append = [&table](const blocks& contents) {
      for (const auto content : contents)
        for (int token = 0; token < replay_block_size; ++token)
          table->append(content);
    };
    append(request.prompt);
    table->set_use(policy.on_arrival(table->hashes(), pb::Hints::default_instance(), at(request.arrival)));
    append(request.output);
    table->append(0);
    hits += std::min(table->reuse_cached() / replay_block_size, static_cast<int>(request.prompt.size()));
    table->allocate_missing();
    table->advance(table->length() - table->computed());
    running.emplace(request.arrival + request.duration, std::pair{&request, std::move(table)});
  }
  return hits / prompt_blocks(load);
}

cache_load recency_load(int requests, std::uint32_t seed) {
  load_maker make{seed};
  std::vector<blocks> stack;
  for (double now = 0; make.size() < requests; now += make.exponential(0.2)) {
    const auto distance = static_cast<std::ptrdiff_t>(make.exponential(150));
    if (make.uniform() < 0.4 || distance >= std::ssize(stack))
      stack.push_back(make.extended({}, 4, 64));
    else
      std::rotate(stack.end() - distance - 1, stack.end() - distance, stack.end());
    make.add({now, stack.back()});
  }
  return make.finish();
}

cache_load zipf_load(int requests, std::uint32_t seed) {
  load_maker make{seed};
  std::vector<blocks> systems(1000);
  for (auto& system : systems)
    system = make.extended({}, 8, 64);
  for (double now = 0; make.size() < requests; now += make.exponential(0.05))
    make.add({now, make.extended(systems[static_cast<std::size_t>(make.log_uniform(1, 1001)) - 1], 1, 32)});
  return make.finish();
}

cache_load document_load(int requests, std::uint32_t seed) {
  load_maker make{seed};
  for (double start = 0; make.size() < requests; start += make.exponential(1)) {
    const auto document = make.extended({}, 16, 128);
    double now = start;
    for (bool more = true; more; more = make.uniform() < 0.7, now += make.exponential(30))
      make.add({now, make.extended(document, 1, 8)});
  }
  return make.finish();
}

cache_load agent_load(int requests, std::uint32_t seed) {
  load_maker make{seed};
  const auto tools = make.extended({}, 12, 13);
  double start = 0;
  for (; make.size() < requests; start += make.exponential(0.02)) {
    if (make.uniform() > 0.02) {
      make.add({start, make.extended({}, 8, 64)});
      continue;
    }
    auto context = make.extended(tools, 8, 64);
    double now = start;
    for (int turns = 5 + static_cast<int>(16 * make.uniform()); turns > 0; --turns, now += make.log_uniform(1, 8)) {
      make.add({now, context});
      context = make.extended(context, 2, 12);
    }
  }
  auto load = make.finish();
  std::erase_if(load, [start](const auto& request) { return request.arrival > start; });  // The flood is over by then.
  return load;
}

cache_load round_robin_load(int requests, std::uint32_t seed) {
  load_maker make{seed};
  std::vector<blocks> contexts(100);
  for (double now = 0; make.size() < requests; now += make.exponential(0.1)) {
    auto& context = contexts[make.size() % contexts.size()];
    context = context.empty() || make.uniform() < 0.1 ? make.extended({}, 16, 64) : make.extended(context, 1, 6);
    make.add({now, context});
  }
  return make.finish();
}

cache_load chat_load(int requests, bool repeats_output, std::uint32_t seed) {
  load_maker make{seed};
  const auto system = make.extended({}, 5, 6);
  for (double start = 0; make.size() < requests; start += make.exponential(1)) {
    auto context = system;
    double now = start;
    for (bool more = true; more; more = make.uniform() < 0.65) {
      context = make.extended(context, 1, 24);
      const auto reply = make.extended({}, 4, 32);
      const double duration = 0.1 * static_cast<double>(reply.size());
      make.add({.arrival = now, .prompt = context, .output = reply, .duration = duration});
      if (repeats_output)
        context.insert(context.end(), reply.begin(), reply.end());
      now += duration + make.log_uniform(5, 200);
    }
  }
  return make.finish();
}

cache_load sped_up(cache_load load, double factor) {
  for (auto& request : load) {
    request.arrival /= factor;
    request.duration /= factor;
  }
  return load;
}

cache_load followed_by(cache_load first, const cache_load& second) {
  const double start = first.back().arrival;
  for (auto request : second) {
    request.arrival += start;
    for (auto* contents : {&request.prompt, &request.output})
      for (auto& content : *contents)
        content = ~content;
    first.push_back(std::move(request));
  }
  return first;
}

}  // namespace dynamo::test
