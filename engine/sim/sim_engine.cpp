#include "engine/sim/sim_engine.hpp"

#include <absl/strings/str_cat.h>

#include <algorithm>
#include <deque>
#include <limits>
#include <utility>

#include "base/scramble.hpp"
#include "engine/model/config.hpp"

namespace dynamo {
namespace {

constexpr int default_output = 256;

struct token_range {
  token_id first = 0;
  token_id count = 0;
};

constexpr token_range letters{'a', 26};

/// Vocabularies keep their special tokens and single bytes at the ends.
token_range ordinary_tokens(int vocab_size) {
  return {vocab_size / 8, std::max(vocab_size / 8, 1)};
}

time_point::duration from_seconds(double seconds) {
  return std::chrono::duration_cast<time_point::duration>(std::chrono::duration<double>{seconds});
}

class sim_executor final : public executor {
public:
  sim_executor(executor_info info, token_range tokens, const pb::SimSettings& timing, sim_timer timer)
      : info_{std::move(info)},
        tokens_{tokens},
        costs_{.step = static_cast<double>(timing.step_ms()) / 1000,
               .stream = 1.0 / timing.decode_rate(),
               .prompt_token = 1.0 / timing.prefill_rate()},
        timer_{std::move(timer)} {}

  const executor_info& info() const override { return info_; }
  std::span<std::byte> kv_memory() override { return {}; }

  void launch(const batch_plan& plan, completion done) override {
    std::vector<sample_result> results;
    for (const auto& sample : plan.samples) {
      auto& result = results.emplace_back();
      result.chosen.token = draw(plan.tokens[sample.row], sample);
      result.alternatives[0] = result.chosen;
      result.alternative_count = std::clamp(sample.top_logprobs, 0, 1);
    }
    timer_(from_seconds(costs_.of(plan.work())),
           [done = std::move(done), results = std::move(results)]() mutable { done(std::move(results)); });
  }

private:
  token_id draw(token_id previous, const sample_request& sample) const {
    const std::uint64_t place = std::uint64_t{static_cast<std::uint32_t>(previous)} << 32U | sample.position;
    const auto bits = scramble(scramble(place) + (sample.temperature > 0 ? sample.seed : 0));
    return tokens_.first + static_cast<token_id>(bits % tokens_.count);
  }

  executor_info info_;
  token_range tokens_;
  step_costs costs_;
  sim_timer timer_;
};

class sim_transport final : public bulk_transport {
public:
  sim_transport(double bytes_a_second, sim_timer timer) : rate_{bytes_a_second}, timer_{std::move(timer)} {}

  absl::StatusOr<pb::MemoryHandle> add_reader(replica_id /*reader*/) override { return pb::MemoryHandle{}; }
  void remove_reader(replica_id /*reader*/) override {}
  void add_peer(replica_id /*peer*/, const pb::MemoryHandle& /*memory*/) override {}
  void remove_peer(replica_id peer) override { abort_reads(peer); }

  void read(replica_id peer, std::vector<bulk_copy> copies, completion done) override {
    auto& added = reads_.emplace_back(pending{.peer = peer, .done = std::move(done)});
    for (const auto& copy : copies)
      added.seconds += static_cast<double>(copy.bytes) / rate_;
    if (reads_.size() == 1)
      start_next();
  }

  void abort_reads(replica_id peer) override {
    for (auto& each : reads_) {
      if (each.peer == peer && each.done) {
        each.seconds = 0;
        std::exchange(each.done, {})(absl::AbortedError("the read was given up"));
      }
    }
  }

private:
  struct pending {
    replica_id peer = 0;
    double seconds = 0;
    completion done;  // Empty once aborted.
  };

  void start_next() {
    timer_(from_seconds(reads_.front().seconds), [this] {
      const auto done = std::move(reads_.front().done);
      reads_.pop_front();
      if (!reads_.empty())
        start_next();
      if (done)
        done(absl::OkStatus());
    });
  }

  double rate_;
  sim_timer timer_;
  std::deque<pending> reads_;
};

class sim_medium final : public block_medium {
public:
  sim_medium(std::size_t block_bytes, const pb::SimSettings& timing, int slowdown, const sim_timer& timer)
      : block_bytes_{block_bytes},
        reads_{static_cast<double>(timing.transfer_rate()) / slowdown, timer},
        writes_{static_cast<double>(timing.transfer_rate()) / slowdown, timer} {}

  void read(batch blocks, completion done) override { move(reads_, blocks, std::move(done)); }
  void write(batch blocks, completion done) override { move(writes_, blocks, std::move(done)); }

private:
  void move(sim_transport& lane, const batch& blocks, completion done) const {
    lane.read(0, {{.bytes = blocks.size() * block_bytes_}},
              [count = static_cast<int>(blocks.size()), done = std::move(done)](const absl::Status& /*status*/) {
                done({.blocks = count});
              });
  }

  std::size_t block_bytes_;
  sim_transport reads_;
  sim_transport writes_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<executor>> make_sim_executor(const std::filesystem::path& folder,
                                                            const executor_options& options,
                                                            const pb::SimSettings& timing, sim_timer timer) {
  model_config model{.context_length = 1 << 20, .vocab_size = 256, .layers = 1, .kv_heads = 1, .head_size = 256};
  if (!folder.empty()) {
    DYNAMO_ASSIGN_OR_RETURN(model, load_model_config(folder));
  }
  const std::size_t element_bytes = options.kv_dtype == "f32" ? 4 : 2;
  const auto block_bytes = 2 * element_bytes * model.layers * model.kv_heads * model.head_size * options.block_size;
  DYNAMO_ASSIGN_OR_RETURN(const int blocks, count_blocks(options, block_bytes));
  executor_info info{
      .weights_fingerprint = absl::StrCat("sim of ", model.vocab_size, " tokens"),
      .context_length = model.context_length,
      .vocab_size = model.vocab_size,
      .default_output = default_output,
      .device = "sim",
      .kv = {.dtype = options.kv_dtype, .arrangement = "sim", .block_size = options.block_size, .blocks = blocks}};
  info.kv.layers.push_back({.heads = model.layers * model.kv_heads,
                            .head_size = model.head_size,
                            .block_stride = block_bytes,
                            .block_bytes = block_bytes});
  return std::make_unique<sim_executor>(std::move(info), folder.empty() ? letters : ordinary_tokens(model.vocab_size),
                                        timing, std::move(timer));
}

std::unique_ptr<bulk_transport> make_sim_transport(const pb::SimSettings& timing, sim_timer timer) {
  return std::make_unique<sim_transport>(static_cast<double>(timing.transfer_rate()), std::move(timer));
}

absl::StatusOr<tier_set> make_sim_tiers(const pb::WorkerSettings& settings, const kv_layout& kv,
                                        const sim_timer& timer) {
  tier_set tiers;
  DYNAMO_ASSIGN_OR_RETURN(tiers.sizes, size_host_tier(settings.tiers(), kv));
  const auto block_bytes = tiers.sizes.block_bytes;
  const auto store_of = [&](std::uint64_t bytes, int slowdown) -> disk_store {
    if (bytes == 0)
      return {};
    const auto blocks = std::min<std::uint64_t>(bytes / block_bytes, std::numeric_limits<block_id>::max());
    return {std::make_unique<sim_medium>(block_bytes, settings.sim(), slowdown, timer), static_cast<int>(blocks)};
  };
  tiers.host = std::make_unique<sim_medium>(block_bytes, settings.sim(), 1, timer);
  tiers.disk = store_of(settings.tiers().disk_bytes(), 8);
  tiers.object = store_of(settings.tiers().object_bytes(), 32);
  return tiers;
}

}  // namespace dynamo
