#include "engine/scheduler/pacing.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <queue>
#include <utility>

#include "engine/timing/slo.hpp"

namespace dynamo {
namespace {

constexpr double pace_of_itl_limit = 0.98;

/// Streams that are ahead may lose some of their lead in one step, which then takes up to this many times their pace.
constexpr double longest_gap = 2;

/// A stream that has fallen further behind than this many tokens, as when its reader has paused, is not waited for.
constexpr double most_arrears = 4;

/// A new prompt waits for the step under way, and a finished one for the end of its own. So a step takes at most this
/// share of a prompt's limit, and the prompt is due that much early.
constexpr double step_of_ttft_limit = 0.1;

constexpr double last_call_in_limits = 5;

/// What prompts get in any case, for each second of streams: if those have been promised a pace, if they have not, and
/// if a prompt is past its last call or the pace is beyond the device.
constexpr double least_beside_promise = 0.1;
constexpr double least_beside_default = 0.5;
constexpr double least_in_need = 1;

/// Stands in for no limit on ITL.
constexpr double slowest_pace = 3600;

/// An engine holds activations for its largest step, and a CPU gains nothing from a larger one.
constexpr int largest_cpu_chunk = 512;
constexpr int largest_gpu_chunk = 8192;

}  // namespace

int largest_chunk(const pb::WorkerSettings& settings) {
  if (settings.prefill_chunk() > 0)
    return static_cast<int>(settings.prefill_chunk());
  return settings.engine() == pb::SIM || settings.has_external() || settings.device().kind() == pb::Device::CUDA
             ? largest_gpu_chunk
             : largest_cpu_chunk;
}

timetable::timetable(const pb::Sequence& request, time_point now)
    : slo_{slo_or_default(request.slo())},
      pace_{std::min(pace_of_itl_limit * itl_limit(slo_), slowest_pace)},
      promises_pace_{request.slo().itl_ms() > 0},
      has_begun_{!request.output().empty()},
      asked_{now - from_seconds(request.waited_ms() / 1000)},
      next_token_{now} {
  if (std::isinf(ttft_limit(slo_, 1)))
    slo_ = slo_or_default({});
}

void timetable::note_token(time_point now) {
  const auto from =
      std::exchange(has_begun_, true) ? std::max(next_token_, now - from_seconds(most_arrears * pace_)) : now;
  next_token_ = std::min(from + from_seconds(pace_), now + from_seconds(longest_gap * slowest_pace));
}

double timetable::first_token_limit(double unloaded_seconds) const {
  return ttft_limit(slo_, unloaded_seconds);
}

std::vector<std::size_t> order_by_deadline(std::span<const due_prompt> prompts, double share) {
  using entry = std::pair<double, std::size_t>;
  std::vector<double> deadlines;
  std::priority_queue<entry, std::vector<entry>, std::greater<>> soonest;
  for (const auto& prompt : prompts) {
    soonest.emplace(prompt.due, deadlines.size());
    deadlines.push_back(prompt.due);
  }
  std::priority_queue<entry> longest;  // Of those passed, the ones that can still be put off.
  double work = 0;
  while (!soonest.empty()) {
    const auto [deadline, next] = soonest.top();
    soonest.pop();
    work += prompts[next].work;
    if (deadline < prompts[next].last_call)
      longest.emplace(prompts[next].work, next);
    for (; work > deadline * share && !longest.empty(); longest.pop()) {
      const auto late = longest.top().second;
      work -= prompts[late].work;
      soonest.emplace(deadlines[late] = prompts[late].last_call, late);
    }
  }
  std::vector<std::size_t> order(prompts.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t index) { return entry{deadlines[index], index}; });
  return order;
}

int allowance::take(int first, int wanted) {
  double fitting = 0;
  if (seconds > 0) {
    // The root of `of_prompts` = `seconds`, in the form that holds when context costs nothing.
    const double token = costs.prompt_token + costs.prompt_context * first;
    fitting = 2 * seconds / (token + std::sqrt(token * token + 2 * costs.prompt_context * seconds));
  }
  const int count = static_cast<int>(std::min<double>(std::max<double>(fitting, least), std::min(wanted, most)));
  step_work work;
  work.add_prompt(first, first + count);
  seconds = count < wanted ? 0 : seconds - costs.of_prompts(work);
  least = std::max(least - count, 0);
  most -= count;
  return count;
}

void step_pacer::add_stream(const timetable& times, int length) {
  streams_.add_stream(length);
  pace_ = std::min(pace_, times.pace());
  slack_ = std::min(slack_, times.has_begun() ? times.slack(now_) : times.pace());
  promises_pace_ |= times.promises_pace();
}

void step_pacer::add_prompt(const timetable& times, int computed, int length) {
  step_work whole;
  whole.add_prompt(0, length);
  step_work left;
  left.add_prompt(computed, length);
  const double limit = times.first_token_limit(costs_.of(whole));
  const double waited = times.waited(now_);
  longest_step_ = std::min(longest_step_, step_of_ttft_limit * limit);
  if (times.has_begun()) {
    // It has lost its KV, and its reader is waiting in the middle of an answer.
    prompts_.push_back({costs_.of_prompts(left), times.slack(now_), times.slack(now_)});
    return;
  }
  prompts_.push_back(
      {costs_.of_prompts(left), (1 - step_of_ttft_limit) * limit - waited, last_call_in_limits * limit - waited});
  has_overdue_ |= prompts_.back().last_call < 0;
}

int step_pacer::least_tokens() const {
  if (streams_.streams == 0)
    return chunk_alone;
  return promises_pace_ ? 2 : chunk_beside_streams;  // A step's work takes a single token for a stream's.
}

double step_pacer::prompt_seconds(double step_seconds) const {
  const bool is_beyond_device =
      streams_.streams > 0 && costs_.step + costs_.of_streams(streams_) / streams_.streams > pace_;
  const double usual = promises_pace_ ? least_beside_promise : least_beside_default;
  const double least = has_overdue_ || is_beyond_device ? least_in_need : usual;
  return std::max(std::min(step_seconds, longest_step_) - streaming_seconds(), least * streaming_seconds());
}

allowance step_pacer::allow(int most_tokens) const {
  return {.least = least_tokens(),
          .most = most_tokens,
          .seconds = prompt_seconds(std::min(slack_, longest_gap * pace_)),
          .costs = costs_};
}

std::vector<std::size_t> step_pacer::order() const {
  const double seconds = std::max(prompt_seconds(pace_), least_tokens() * costs_.prompt_token);
  return order_by_deadline(prompts_, seconds > 0 ? seconds / (seconds + streaming_seconds()) : 1);
}

}  // namespace dynamo
