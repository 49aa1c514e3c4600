#include "engine/sim/sim_engine.hpp"

#include <absl/strings/str_cat.h>

#include <algorithm>
#include <deque>
#include <limits>
#include <utility>

#include "base/scramble.hpp"

namespace dynamo {
namespace {

constexpr int default_output = 256;
constexpr int byte_vocabulary = 256;

struct token_range {
  token_id first = 0;
  token_id count = 0;
};

constexpr token_range letters{'a', 26};

/// Vocabularies keep their special tokens and single bytes at the ends.
token_range ordinary_tokens(int vocab_size) {
  return {vocab_size / 8, std::max(vocab_size / 8, 1)};
}

/// The steps that a real engine times before it serves.
std::vector<timed_step> calibration_of(const worker_timing& timing, const executor_options& options) {
  const double chunk = options.max_step_tokens - options.max_step_sequences;
  const double batch = std::max(options.max_step_sequences / 4, 2);
  const double far = std::min(timing.context_length / 2, 4096);
  std::vector<timed_step> steps;
  for (const auto& work :
       {step_work{1, 1}, step_work{batch, batch}, step_work{batch, batch * far},
        step_work{0, 0, chunk, chunk * chunk / 2}, step_work{0, 0, chunk, chunk * (far + chunk / 2)}})
    steps.push_back({work, timing.step_seconds(work)});
  return steps;
}

class sim_executor final : public executor {
public:
  sim_executor(executor_info info, token_range tokens, step_timer step_seconds, sim_timer timer)
      : info_{std::move(info)}, tokens_{tokens}, step_seconds_{std::move(step_seconds)}, timer_{std::move(timer)} {}

  const executor_info& info() const override { return info_; }
  std::span<std::byte> kv_memory() override { return {}; }

  void launch(const batch_plan& plan, completion done) override {
    done_ = std::move(done);
    results_.reserve(plan.samples.size());
    auto sequence = plan.sequences.begin();
    for (const auto& sample : plan.samples) {
      while (sample.row >= sequence->first_token + sequence->token_count)
        ++sequence;
      auto& result = results_.emplace_back();
      result.chosen.token = draw(plan.tokens[sample.row], sequence->images, sample);
      result.alternatives[0] = result.chosen;
      result.alternative_count = std::clamp(sample.top_logprobs, 0, 1);
    }
    timer_(from_seconds(step_seconds_(plan.work())), [this] { std::exchange(done_, {})(std::exchange(results_, {})); });
  }

private:
  token_id draw(token_id previous, std::uint64_t images, const sample_request& sample) const {
    const std::uint64_t place = std::uint64_t{static_cast<std::uint32_t>(previous)} << 32U | sample.position;
    const auto bits = scramble(scramble(place) + images + (sample.temperature > 0 ? sample.seed : 0));
    return tokens_.first + static_cast<token_id>(bits % tokens_.count);
  }

  executor_info info_;
  token_range tokens_;
  step_timer step_seconds_;
  sim_timer timer_;
  completion done_;  // These two are of the step in flight.
  std::vector<sample_result> results_;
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

class sim_medium : public block_medium {
public:
  sim_medium(std::size_t block_bytes, double bytes_a_second, const sim_timer& timer)
      : block_bytes_{block_bytes}, reads_{bytes_a_second, timer}, writes_{bytes_a_second, timer} {}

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

/// An object store, which has to be asked what it holds.
class sim_object_store final : public sim_medium {
public:
  sim_object_store(std::size_t block_bytes, double bytes_a_second, const sim_timer& timer,
                   std::shared_ptr<sim_bucket> bucket, std::size_t capacity)
      : sim_medium{block_bytes, bytes_a_second, timer}, bucket_{std::move(bucket)}, capacity_{capacity} {}

  void find(const std::vector<block_hash>& chain, const completion& done) override {
    const auto absent = std::ranges::find_if(chain, [this](const auto& hash) { return !bucket_->held.contains(hash); });
    done(leading(absent - chain.begin(), chain.size()));
  }

  void read(batch blocks, completion done) override {
    const auto absent =
        std::ranges::find_if(blocks, [this](auto& block) { return !bucket_->held.contains(block.hash); });
    auto result = leading(absent - blocks.begin(), blocks.size());
    blocks.resize(result.blocks);
    sim_medium::read(std::move(blocks),
                     [result = std::move(result), done = std::move(done)](const auto& /*moved*/) { done(result); });
  }

  void write(batch blocks, completion done) override {
    sim_medium::write(blocks, [this, blocks, done = std::move(done)](transfer_result result) {
      auto& [held, by_age] = *bucket_;
      for (const auto& block : blocks)
        if (held.insert(block.hash).second)
          by_age.push_back(block.hash);
      for (; by_age.size() > capacity_; by_age.pop_front())
        held.erase(by_age.front());
      done(std::move(result));
    });
  }

private:
  static transfer_result leading(std::ptrdiff_t blocks, std::size_t wanted) {
    return {static_cast<int>(blocks),
            std::cmp_equal(blocks, wanted) ? absl::OkStatus() : absl::NotFoundError("the bucket has no more")};
  }

  std::shared_ptr<sim_bucket> bucket_;
  std::size_t capacity_;
};

}  // namespace

std::string sim_fingerprint(const worker_timing& timing) {
  return absl::StrCat("sim of ", timing.vocab_size > 0 ? timing.vocab_size : byte_vocabulary, " tokens");
}

absl::StatusOr<std::unique_ptr<executor>> make_sim_executor(const worker_timing& timing, executor_options options,
                                                            sim_timer timer) {
  const auto block_bytes = timing.kv_token_bytes * options.block_size;
  options.kv_cache_bytes = timing.kv_bytes;
  DYNAMO_ASSIGN_OR_RETURN(const int blocks, count_blocks(options, block_bytes));
  const int vocab_size = timing.vocab_size > 0 ? timing.vocab_size : byte_vocabulary;
  executor_info info{
      .weights_fingerprint = sim_fingerprint(timing),
      .context_length = timing.context_length,
      .vocab_size = vocab_size,
      .default_output = default_output,
      .device = timing.description,
      .embedding_width = timing.embedding_width,
      .kv = {.dtype = options.kv_dtype, .arrangement = "sim", .block_size = options.block_size, .blocks = blocks}};
  info.kv.layers.push_back({.heads = 1,
                            .head_size = static_cast<int>(timing.kv_token_bytes),
                            .block_stride = block_bytes,
                            .block_bytes = block_bytes});
  if (timing.is_of_a_device)
    info.calibration = calibration_of(timing, options);
  return std::make_unique<sim_executor>(std::move(info), timing.vocab_size > 0 ? ordinary_tokens(vocab_size) : letters,
                                        timing.step_seconds, std::move(timer));
}

std::unique_ptr<bulk_transport> make_sim_transport(const worker_timing& timing, sim_timer timer) {
  return std::make_unique<sim_transport>(timing.peer_rate, std::move(timer));
}

absl::StatusOr<tier_set> make_sim_tiers(const pb::WorkerSettings& settings, const worker_timing& timing,
                                        const kv_layout& kv, const sim_timer& timer,
                                        std::shared_ptr<sim_bucket> bucket) {
  tier_set tiers;
  DYNAMO_ASSIGN_OR_RETURN(tiers.sizes, size_host_tier(settings.tiers(), kv));
  const auto block_bytes = tiers.sizes.block_bytes;
  tiers.host = std::make_unique<sim_medium>(block_bytes, timing.host_rate, timer);
  if (const auto blocks = settings.tiers().disk_bytes() / block_bytes; blocks > 0)
    tiers.disk = {std::make_unique<sim_medium>(block_bytes, timing.disk_rate, timer),
                  static_cast<int>(std::min<std::uint64_t>(blocks, std::numeric_limits<block_id>::max()))};
  if (const auto blocks = settings.tiers().object_bytes() / block_bytes; blocks > 0)
    tiers.object.medium =
        std::make_unique<sim_object_store>(block_bytes, timing.object_rate, timer, std::move(bucket), blocks);
  return tiers;
}

}  // namespace dynamo
