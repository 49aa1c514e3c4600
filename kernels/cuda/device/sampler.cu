// kernels/sampling_rules.hpp with a block for each row. Nothing is sorted: tokens have keys in the order of their
// ranks, and top-k and top-p each search for the key at which to cut.
#include "kernels/cuda/device/common.cuh"
#include "kernels/sampling_rules.hpp"

namespace dynamo::cuda {
namespace {

constexpr int most_sampler_threads = 1024;
constexpr int most_listed = 2048;
constexpr std::size_t list_offset = join_bytes + sizeof(std::uint64_t);  // After its length.
constexpr std::uint64_t above_all_keys = ~std::uint64_t{0};

/// A row's logits, after any edits and mask.
struct logit_row {
  const float* values;
  const std::uint32_t* mask;
  int size;

  __device__ float operator[](int token) const {
    return mask == nullptr || (mask[token / 32] >> token % 32 & 1U) != 0 ? sampling::clean(values[token]) : -INFINITY;
  }

  /// The first in rank of those below `bound`.
  __device__ std::uint64_t best_below(std::uint64_t bound) const {
    std::uint64_t best = 0;
#pragma unroll 4
    for (int token = thread_index(); token < size; token += thread_count())
      if (const auto key = rank_key((*this)[token], token); key < bound)
        best = greater(best, key);
    return join_block(best, maximizing{});
  }
};

class token_draw {
public:
  __device__ token_draw(const logit_row& logits, const sample_request& request, token_id best)
      : logits_{logits}, request_{request}, best_{best}, highest_{logits[best]} {}

  __device__ token_id draw() {
    if (request_.top_k > 0 && request_.top_k < logits_.size)
      cut_ = find_cut(request_.top_k, /*by_weight=*/false);
    if (request_.top_p < 1)
      cut_ = find_cut(static_cast<double>(request_.top_p) * static_cast<double>(tally_from(cut_, true).amount),
                      /*by_weight=*/true);
    return pick();
  }

private:
  struct tally {
    std::uint64_t amount;  // Weights are in fixed point, so that the order of their sum does not matter.
    int tokens;
  };

  __device__ float weight_of(float logit) const { return expf((logit - highest_) / request_.temperature); }

  /// Over all tokens, or if `listed` is not 0, over so many of the list.
  __device__ tally tally_from(std::uint64_t lowest, bool by_weight, int listed = 0) const {
    tally own{};
#pragma unroll 4
    for (int index = thread_index(); index < (listed > 0 ? listed : logits_.size); index += thread_count()) {
      const int token = listed > 0 ? list()[index] : index;
      if (const float logit = logits_[token]; rank_key(logit, token) >= lowest) {
        own.amount += by_weight ? static_cast<std::uint64_t>(weight_of(logit) * 0x1p40F) : 0;
        ++own.tokens;
      }
    }
    const int tokens = join_block(own.tokens, summing{});
    return {by_weight ? join_block(own.amount, summing{}) : tokens, tokens};
  }

  static __device__ int* list() { return reinterpret_cast<int*>(shared_memory() + list_offset); }

  __device__ void list_tokens(std::uint64_t lowest, std::uint64_t bound) const {
    auto* length = reinterpret_cast<int*>(shared_memory() + join_bytes);
    if (thread_index() == 0)
      *length = 0;
    sync_block();
#pragma unroll 4
    for (int token = thread_index(); token < logits_.size; token += thread_count())
      if (const auto key = rank_key(logits_[token], token); key >= lowest && key < bound)
        list()[add_atomically(length, 1)] = token;
    sync_block();
  }

  /// Keeps the fewest tokens that reach the amount, and at least one. It settles one bit at a time, until a single
  /// token lies between a cut that is known to be enough and one that is not. Once few do, it looks at those alone.
  __device__ std::uint64_t find_cut(double amount, bool by_weight) const {
    std::uint64_t cut = 0;
    std::uint64_t too_high = rank_key(highest_, best_) + 1;
    int enough = logits_.size;
    tally too_little{};
    tally above_list{};
    int listed = 0;
    for (auto bit = std::uint64_t{1} << (31 + index_bits); bit > 0 && enough - too_little.tokens > 1; bit /= 2) {
      if ((cut | bit) >= too_high)
        continue;
      if (listed == 0 && enough - too_little.tokens <= most_listed) {
        list_tokens(cut, too_high);
        listed = enough - too_little.tokens;
        above_list = too_little;
      }
      auto kept = tally_from(cut | bit, by_weight, listed);
      kept = {kept.amount + above_list.amount, kept.tokens + above_list.tokens};
      if (static_cast<double>(kept.amount) >= amount) {
        cut |= bit;
        enough = kept.tokens;
      } else {
        too_high = cut | bit;
        too_little = kept;
      }
    }
    return greater(cut, cut_);
  }

  __device__ float kept_weight(int token) const {
    if (token >= logits_.size || rank_key(logits_[token], token) < cut_)
      return 0;
    const float weight = weight_of(logits_[token]);
    return weight < lesser(request_.min_p, 1.0F) ? 0 : weight;
  }

  /// The first lane that has weight and whose running sum passes `point`, or else the last that has any, or -1. The
  /// point is then measured from the start of that lane.
  static __device__ int lane_at(float weight, double& point) {
    int found = -1;
    double start = 0;
    double sum = 0;
    for (int lane = 0; lane < warp_lanes; ++lane) {
      const float theirs = from_lane(weight, lane);
      if (theirs > 0 && (found < 0 || sum <= point)) {
        found = lane;
        start = sum;
      }
      sum += theirs;
    }
    point -= start;
    return found;
  }

  /// Narrows the tokens down to the run that holds the point, with a run for each warp, until one warp can finish.
  __device__ token_id pick() const {
    const int warps = thread_count() / warp_lanes;
    auto* of_warps = reinterpret_cast<float*>(shared_memory());
    index_range range{0, logits_.size};
    double point = -1;
    do {
      const int share = round_up(divide_up(range.count, warps), warp_lanes);
      const auto own = range.within({range.first + warp_index() * share, share});
      float weight = 0;
#pragma unroll 4
      for (int token = own.first + lane_index(); token < own.end(); token += warp_lanes)
        weight += kept_weight(token);
      weight = join_lanes(weight, summing{});
      sync_block();
      if (lane_index() == 0)
        of_warps[warp_index()] = weight;
      sync_block();
      weight = lane_index() < warps ? of_warps[lane_index()] : 0;
      if (point < 0)
        point = sampling::uniform_draw(request_.seed, request_.position) * join_lanes(weight, summing{});
      range = range.within({range.first + greater(lane_at(weight, point), 0) * share, share});
    } while (range.count > warp_lanes);
    const int lane = lane_at(lane_index() < range.count ? kept_weight(range.first + lane_index()) : 0, point);
    return lane < 0 ? best_ : range.first + lane;
  }

  const logit_row& logits_;
  const sample_request& request_;
  token_id best_;
  float highest_;
  std::uint64_t cut_ = 0;
};

__device__ void add_logprobs(const logit_row& logits, int wanted, token_id chosen, sample_result& result) {
  std::uint64_t key = logits.best_below(above_all_keys);
  const float highest = logits[index_of_key(key)];
  float total = 0;
#pragma unroll 4
  for (int token = thread_index(); token < logits.size; token += thread_count())
    total += expf(logits[token] - highest);
  const float log_total = logf(join_block(total, summing{}));
  const int count = lesser(lesser(wanted, max_top_logprobs), logits.size);
  for (int place = 0; place < count; ++place) {
    key = place == 0 ? key : logits.best_below(key);
    if (thread_index() == 0)
      result.alternatives[place] = {index_of_key(key),
                                    sampling::logprob(logits[index_of_key(key)], highest, log_total)};
  }
  if (thread_index() == 0) {
    result.chosen.logprob = sampling::logprob(logits[chosen], highest, log_total);
    result.alternative_count = count;
  }
}

__global__ void __launch_bounds__(most_sampler_threads) sample_kernel(sample_work work) {
  const auto row = static_cast<int>(blockIdx.x);
  const sample_request& request = work.requests[row];
  if (request.row < 0)
    return;
  const logit_row raw{reinterpret_cast<const float*>(work.logits.at(row)), nullptr, work.logits.columns};
  logit_row allowed{raw.values, request.first_mask_word < 0 ? nullptr : work.masks + request.first_mask_word, raw.size};
  if (request.edit_count > 0) {
    float* edited = work.scratch + std::size_t(row) * raw.size;
    for (int token = thread_index(); token < raw.size; token += thread_count())
      edited[token] = raw[token];
    sync_block();
    for (int index = thread_index(); index < request.edit_count; index += thread_count()) {
      const logit_edit edit = work.edits[request.first_edit + index];
      edited[edit.token] = sampling::edited(edited[edit.token], edit);
    }
    sync_block();
    allowed.values = edited;
  }
  token_id chosen = index_of_key(allowed.best_below(above_all_keys));
  if (allowed[chosen] == -INFINITY)
    chosen = index_of_key(raw.best_below(above_all_keys));
  else if (request.temperature > 0)
    chosen = token_draw{allowed, request, chosen}.draw();
  if (thread_index() == 0) {
    work.results[row] = {{chosen}};
    work.drawn[row] = chosen;
  }
  if (request.top_logprobs >= 0)
    add_logprobs(raw, request.top_logprobs, chosen, work.results[row]);
}

}  // namespace

void sample(launch_queue& queue, int rows, const sample_work& work) {
  // With two warps or more, each round of a pick narrows the tokens down.
  const int threads = threads_for(divide_up(work.logits.columns, 32) + warp_lanes, most_sampler_threads);
  launch(queue, sample_kernel, dim3(rows), threads, list_offset + most_listed * sizeof(int), work);
}

}  // namespace dynamo::cuda
