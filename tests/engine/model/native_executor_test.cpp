#include "engine/model/native_executor.hpp"

#include <algorithm>
#include <cstring>
#include <future>
#include <numeric>
#include <random>
#include <thread>

#include "tiny_model.hpp"

namespace dynamo::test {
namespace {

/// A sequence that keeps a record of every sample, tokens and logprobs alike.
struct sequence {
  std::vector<token_id> tokens;
  std::vector<block_id> blocks;
  int computed = 0;
  std::vector<float> record;
};

constexpr int final_length = 290;

sequence start(const tiny_model& model, int prompt_tokens) {
  return {.tokens = {model.prompt.end() - prompt_tokens, model.prompt.end()}};
}

/// Stands in for the scheduler, on a pool that starts full of NaN and hands out blocks in a random order.
class driver {
public:
  driver(const scratch_folder& folder, int threads, int block_size)
      : engine_{must(make_native_executor(
            folder.path(), {.kv_cache_bytes = 1 << 20, .block_size = block_size, .cpu = {threads, {}, false}}))},
        free_blocks_(engine_->info().kv.blocks) {
    std::memset(engine_->kv_memory().data(), 0xFF, engine_->kv_memory().size());
    std::iota(free_blocks_.begin(), free_blocks_.end(), 0);
    std::ranges::shuffle(free_blocks_, std::mt19937(threads));
  }

  /// Gives each unfinished sequence up to `chunk` tokens. False if there was none.
  bool step(const std::vector<sequence*>& batch, int chunk) {
    batch_plan plan;
    std::vector<sequence*> sampled;
    for (auto* each : batch)
      if (std::ssize(each->tokens) < final_length && add(*each, chunk, plan))
        sampled.push_back(each);
    std::promise<std::vector<sample_result>> done;
    engine_->launch(plan, [&](auto results) { done.set_value(*std::move(results)); });
    const auto results = done.get_future().get();
    REQUIRE(results.size() == sampled.size());
    for (std::size_t i = 0; i < results.size(); ++i) {
      sampled[i]->tokens.push_back(results[i].chosen.token);
      for (const auto& item : {results[i].chosen, results[i].alternatives[0], results[i].alternatives[19]})
        sampled[i]->record.insert(sampled[i]->record.end(), {static_cast<float>(item.token), item.logprob});
    }
    return !plan.tokens.empty();
  }

  void finish(const std::vector<sequence*>& batch, int chunk) {
    while (step(batch, chunk)) {
    }
  }

  /// Copies a sequence's blocks from another pool, as a transfer does.
  void adopt(sequence& moved, driver& from) {
    const std::size_t bytes = engine_->info().kv.layers.front().block_stride;
    for (auto& block : moved.blocks) {
      const std::byte* source = &from.engine_->kv_memory()[block * bytes];
      block = take_block();
      std::memcpy(&engine_->kv_memory()[block * bytes], source, bytes);
    }
  }

private:
  block_id take_block() {
    REQUIRE(!free_blocks_.empty());
    const block_id block = free_blocks_.back();
    free_blocks_.pop_back();
    return block;
  }

  /// Returns whether the sequence is sampled.
  bool add(sequence& next, int chunk, batch_plan& plan) {
    const int count = std::min(chunk, static_cast<int>(next.tokens.size()) - next.computed);
    while (std::ssize(next.blocks) * engine_->info().kv.block_size < next.computed + count)
      next.blocks.push_back(take_block());
    plan.sequences.push_back(
        {static_cast<int>(plan.tokens.size()), count, next.computed, static_cast<int>(plan.block_tables.size())});
    plan.block_tables.insert(plan.block_tables.end(), next.blocks.begin(), next.blocks.end());
    for (int i = 0; i < count; ++i, ++next.computed) {
      plan.tokens.push_back(next.tokens[next.computed]);
      plan.positions.push_back(next.computed);
    }
    if (next.computed < std::ssize(next.tokens))
      return false;
    plan.samples.push_back({.row = static_cast<int>(plan.tokens.size()) - 1,
                            .temperature = 0.8F,
                            .top_p = 0.9F,
                            .seed = 5,
                            .position = next.computed,
                            .top_logprobs = 20});
    return true;
  }

  std::unique_ptr<executor> engine_;
  std::vector<block_id> free_blocks_;
};

}  // namespace

TEST_CASE("tokens and logprobs have the same bits however a sequence is served") {
  const auto model = tiny_model::named("qwen2");
  const scratch_folder folder;
  model.save(folder);
  driver first{folder, 1, 16};
  auto alone = start(model, 250);
  first.finish({&alone}, 512);
  REQUIRE(alone.record.size() == 40 * 6);

  SUBCASE("batched, in chunks, on more threads and with other block sizes") {
    for (const int block_size : {4, 8, 64, 256, 512}) {
      auto again = start(model, 250);
      auto before = start(model, 200);
      auto after = start(model, 281);
      driver{folder, 2, block_size}.finish({&before, &again, &after}, 29 + block_size / 4);
      CHECK((again.record == alone.record));
    }
  }
  SUBCASE("on top of cached blocks") {
    auto again = start(model, 250);
    again.blocks.assign(alone.blocks.begin(), alone.blocks.begin() + 13);
    again.computed = 13 * 16;
    first.finish({&again}, 512);
    CHECK((again.record == alone.record));
  }
  SUBCASE("with its KV computed in another pool") {
    auto again = start(model, 250);
    first.step({&again}, 512);
    driver second{folder, 3, 16};
    second.adopt(again, first);
    second.finish({&again}, 1);
    CHECK((again.record == alone.record));
  }
}

TEST_CASE("a step completes on another thread, may launch the next, and is awaited by the destructor") {
  const scratch_folder folder;
  tiny_model::named("smollm2").save(folder);
  auto engine = must(make_native_executor(folder.path(), {.kv_cache_bytes = 1 << 20}));
  CHECK(engine->info().vocab_size == 101);
  CHECK(engine->info().context_length == 512);
  CHECK(engine->info().kv.dtype == "f16");

  const batch_plan plan{.tokens = {5}, .positions = {0}, .sequences = {{.token_count = 1}}, .block_tables = {3}};
  std::thread::id completed_on;
  engine->launch(plan, [&, raw = engine.get()](const auto&) {
    raw->launch(plan, [&](const auto&) { completed_on = std::this_thread::get_id(); });
  });
  engine.reset();
  CHECK((completed_on != std::thread::id{} && completed_on != std::this_thread::get_id()));
}

TEST_CASE("options that cannot work are refused") {
  const scratch_folder folder;
  tiny_model::named("smollm2").save(folder);
  const auto open = [&](const executor_options& options) {
    return make_native_executor(folder.path(), options).status();
  };
  CHECK(fails_with(open({.kv_cache_bytes = 100}), "too small for one block"));
  CHECK(fails_with(open({.kv_cache_bytes = 1 << 20, .kv_dtype = "fp8"}), "f16 or f32, not fp8"));
  CHECK(fails_with(open({.kv_cache_bytes = 1 << 20, .block_size = 12}), "power of two"));
  CHECK(fails_with(open({.kv_cache_bytes = 1 << 20, .max_step_tokens = 0}), "at least one token"));
  CHECK(fails_with(open({.kv_cache_bytes = 1 << 20, .cpu = {.threads = 0}}), "threads must be"));
}

}  // namespace dynamo::test
