// Included once for each instruction set.
#if defined(DYNAMO_SAMPLER_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef DYNAMO_SAMPLER_INL
#undef DYNAMO_SAMPLER_INL
#else
#define DYNAMO_SAMPLER_INL
#endif

#include <bit>
#include <cmath>
#include <limits>

#include "kernels/cpu/vectors-inl.hpp"
#include "kernels/sampling_rules.hpp"

HWY_BEFORE_NAMESPACE();
namespace dynamo::cpu::HWY_NAMESPACE {

/// Draws one token by the rules of kernels/sampling_rules.hpp, without ever sorting the vocabulary.
class row_sampler {
public:
  row_sampler(std::span<const float> raw, const sampler_scratch& scratch)
      : raw_{raw},
        vocab_size_{static_cast<int>(raw.size())},
        padded_size_{round_up(vocab_size_, lanes)},
        logits_{scratch.logits},
        weights_{scratch.weights},
        candidates_{scratch.candidates} {}

  sample_result sample(const sample_request& request, const step_inputs& step) {
    sample_result result;
    load_logits();
    const float model_highest = highest_logit();
    double log_total = 0;
    if (request.top_logprobs >= 0) {
      weigh(model_highest, 1);
      log_total = std::log(total_weight());
      list_alternatives(std::min({request.top_logprobs, max_top_logprobs, vocab_size_}), result);
      for (auto& alternative : std::span{result.alternatives}.first(result.alternative_count))
        alternative.logprob = sampling::logprob(logits_[alternative.token], model_highest, log_total);
    }
    result.chosen.token = choose(request, restrict_logits(request, step) ? highest_logit() : model_highest);
    if (request.top_logprobs >= 0)
      result.chosen.logprob = sampling::logprob(sampling::clean(raw_[result.chosen.token]), model_highest, log_total);
    return result;
  }

private:
  /// Weights are added as floats within a chunk and as doubles across chunks.
  static constexpr int chunk_tokens = 16 * lanes;

  void load_logits() {
    const vec banned = hn::Set(floats, sampling::banned);
    const vec largest = hn::Set(floats, std::numeric_limits<float>::max());
    for (int i = 0; i < padded_size_; i += lanes) {
      const vec logit = hn::LoadU(floats, raw_.data() + i);
      hn::StoreU(hn::IfThenElse(hn::Gt(logit, banned), hn::Min(logit, largest), banned), floats, logits_ + i);
    }
    std::fill(logits_ + vocab_size_, logits_ + padded_size_, sampling::banned);
  }

  /// False if there was nothing to apply.
  bool restrict_logits(const sample_request& request, const step_inputs& step) {
    for (int i = 0; i < request.edit_count; ++i) {
      const auto& edit = step.edits[request.first_edit + i];
      logits_[edit.token] = sampling::edited(logits_[edit.token], edit);
    }
    if (request.first_mask_word < 0)
      return request.edit_count > 0;
    const hn::RebindToUnsigned<float_tag> words;
    const auto lane_bits = hn::Shl(hn::Set(words, 1), hn::Iota(words, 0));
    for (int i = 0; i < padded_size_; i += lanes) {
      const auto allowed =
          hn::TestBit(hn::Set(words, step.masks[request.first_mask_word + i / 32] >> i % 32), lane_bits);
      const vec logit = hn::LoadU(floats, logits_ + i);
      hn::StoreU(hn::IfThenElse(hn::RebindMask(floats, allowed), logit, hn::Set(floats, sampling::banned)), floats,
                 logits_ + i);
    }
    return true;
  }

  token_id choose(const sample_request& request, float highest) {
    if (highest == sampling::banned) {
      load_logits();
      return find_logit(highest_logit());
    }
    if (!(request.temperature > 0))
      return find_logit(highest);
    weigh(highest, request.temperature);
    const int top_k = request.top_k > 0 ? std::min(request.top_k, vocab_size_) : vocab_size_;
    if (top_k < vocab_size_ || request.top_p < 1)
      keep_top(top_k, request.top_p);
    if (request.min_p > 0)
      drop_below(std::min(request.min_p, 1.0F));
    return token_at(sampling::uniform_draw(request.seed, request.position) * total_weight());
  }

  float highest_logit() const {
    vec highest = hn::Set(floats, sampling::banned);
    for (int i = 0; i < padded_size_; i += lanes)
      highest = hn::Max(highest, hn::LoadU(floats, logits_ + i));
    return max_of(highest);
  }

  /// The lowest id that has this logit, which one must.
  token_id find_logit(float logit) const {
    for (int i = 0;; i += lanes)
      if (const auto lane = hn::FindFirstTrue(floats, hn::Eq(hn::LoadU(floats, logits_ + i), hn::Set(floats, logit)));
          lane >= 0)
        return i + static_cast<int>(lane);
  }

  /// An insertion sort that skips each vector with nothing above the last of the list.
  void list_alternatives(int wanted, sample_result& result) const {
    auto& list = result.alternatives;
    int& count = result.alternative_count;
    for (int i = 0; i < padded_size_ && wanted > 0; i += lanes) {
      if (count == wanted &&
          hn::AllFalse(floats, hn::Gt(hn::LoadU(floats, logits_ + i), hn::Set(floats, logits_[list[count - 1].token]))))
        continue;
      for (token_id token = i; token < std::min(i + lanes, vocab_size_); ++token) {
        int place = count;
        for (; place > 0 && logits_[token] > logits_[list[place - 1].token]; --place)
          if (place < wanted)
            list[place] = list[place - 1];
        if (place < wanted)
          list[place].token = token;
        count = std::min(count + 1, wanted);
      }
    }
  }

  void weigh(float highest, float temperature) {
    for (int i = 0; i < padded_size_; i += lanes) {
      const vec gap = hn::Sub(hn::LoadU(floats, logits_ + i), hn::Set(floats, highest));
      hn::StoreU(exp_or_zero(hn::Div(gap, hn::Set(floats, temperature))), floats, weights_ + i);
    }
  }

  HWY_INLINE vec weights_from(int index, float floor) const {
    const vec weight = hn::LoadU(floats, weights_ + index);
    return hn::IfThenElseZero(hn::Ge(weight, hn::Set(floats, floor)), weight);
  }

  HWY_INLINE float chunk_weight(int first, float floor) const {
    vec sum = hn::Zero(floats);
    for (int i = first; i < std::min(first + chunk_tokens, padded_size_); i += lanes)
      sum = hn::Add(sum, weights_from(i, floor));
    return sum_of(sum);
  }

  /// Of the weights that reach `floor`.
  double total_weight(float floor = 0) const {
    double total = 0;
    for (int first = 0; first < padded_size_; first += chunk_tokens)
      total += chunk_weight(first, floor);
    return total;
  }

  int count_reaching(float floor) const {
    std::size_t count = 0;
    for (int i = 0; i < padded_size_; i += lanes)
      count += hn::CountTrue(floats, hn::Ge(hn::LoadU(floats, weights_ + i), hn::Set(floats, floor)));
    return static_cast<int>(count);
  }

  void drop_below(float floor) {
    for (int i = 0; i < padded_size_; i += lanes)
      hn::StoreU(weights_from(i, floor), floats, weights_ + i);
  }

  /// Lists the tokens whose weights reach `floor`, and drops the others.
  int collect_candidates(float floor) {
    int count = 0;
    for (int i = 0; i < padded_size_; i += lanes) {
      const vec weight = weights_from(i, floor);
      hn::StoreU(weight, floats, weights_ + i);
      if (hn::AllTrue(floats, hn::Eq(weight, hn::Zero(floats))))
        continue;
      for (token_id token = i; token < i + lanes; ++token)
        if (weights_[token] > 0)
          candidates_[count++] = token;
    }
    return count;
  }

  /// Moves the best-ranked of the candidates from `first` to `end` before `middle`.
  void partition_candidates(int first, int middle, int end) {
    std::nth_element(candidates_ + first, candidates_ + middle, candidates_ + end, [this](token_id a, token_id b) {
      return logits_[a] > logits_[b] || (logits_[a] == logits_[b] && a < b);
    });
  }

  double candidate_weight(int first, int end) const {
    double total = 0;
    for (int i = first; i < end; ++i)
      total += weights_[candidates_[i]];
    return total;
  }

  void keep_top(int top_k, float top_p) {
    // A few vector passes find a floor that leaves enough tokens, and usually few more, for the scalar selection.
    const bool limits_count = top_k < vocab_size_;
    double wanted = limits_count ? 0 : top_p * total_weight();
    float floor = 0x1p-3F;
    while (floor > 0 && (limits_count ? count_reaching(floor) < top_k : total_weight(floor) < wanted))
      floor = floor > 0x1p-30F ? floor / 8 : 0;
    const int count = collect_candidates(floor);

    int kept = std::min(count, top_k);
    partition_candidates(0, kept, count);
    if (limits_count)
      wanted = top_p * candidate_weight(0, kept);
    // Bisection: the first `too_few` weigh less than is wanted, and the first `kept` do not.
    for (int too_few = 0; top_p < 1 && kept - too_few > 1;) {
      const int middle = too_few + (kept - too_few) / 2;
      partition_candidates(too_few, middle, kept);
      if (const double weight = candidate_weight(too_few, middle); weight < wanted) {
        wanted -= weight;
        too_few = middle;
      } else {
        kept = middle;
      }
    }
    for (int i = kept; i < count; ++i)
      weights_[candidates_[i]] = 0;
  }

  /// The token that covers `point` when the weights are laid end to end. Rounding never yields one without weight.
  token_id token_at(double point) const {
    int chunk = 0;
    double rest = point;
    for (int first = 0; first < padded_size_ && point >= 0; first += chunk_tokens) {
      if (const float weight = chunk_weight(first, 0); weight > 0) {
        chunk = first;
        rest = point;
        point -= weight;
      }
    }
    token_id chosen = chunk;
    for (token_id token = chunk; token < std::min(chunk + chunk_tokens, vocab_size_) && rest >= 0; ++token) {
      if (weights_[token] > 0)
        chosen = token;
      rest -= weights_[token];
    }
    return chosen;
  }

  std::span<const float> raw_;
  int vocab_size_;
  int padded_size_;
  float* logits_;
  float* weights_;
  token_id* candidates_;
};

inline sample_result sample(std::span<const float> logits, const sample_request& request, const step_inputs& step,
                            const sampler_scratch& scratch) {
  return row_sampler{logits, scratch}.sample(request, step);
}

}  // namespace dynamo::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
