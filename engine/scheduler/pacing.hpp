/// What `prefill_chunk: auto` makes of an SLO and a device's costs: how long a step may be, and which prompt is next.
#pragma once

#include <cstddef>
#include <limits>
#include <span>
#include <vector>

#include "base/types.hpp"
#include "engine/timing/work.hpp"
#include "transport/proto/graph.pb.h"
#include "transport/proto/sequence.pb.h"

namespace dynamo {

/// The most prompt tokens in one of the worker's steps.
int largest_chunk(const pb::WorkerSettings& settings);

/// When a sequence's tokens are due. Where its SLO is silent, the default one is aimed at.
class timetable {
public:
  timetable() = default;
  timetable(const pb::Sequence& request, time_point now);

  /// It has been given a token.
  void note_token(time_point now);

  /// It has had a token, here or in an earlier attempt.
  bool has_begun() const { return has_begun_; }
  bool promises_pace() const { return promises_pace_; }

  /// Seconds for each token: a little less than the limit, since predictions err.
  double pace() const { return pace_; }

  /// Seconds until its next token would put its mean behind that pace.
  double slack(time_point now) const { return to_seconds(next_token_ - now); }

  double waited(time_point now) const { return to_seconds(now - asked_); }
  double first_token_limit(double unloaded_seconds) const;

private:
  pb::Slo slo_;
  double pace_ = 0;
  bool promises_pace_ = false;
  bool has_begun_ = false;
  time_point asked_;
  time_point next_token_;
};

/// A prompt that has yet to be finished. All is in seconds from now.
struct due_prompt {
  double work = 0;
  double due = 0;
  double last_call = 0;  ///< Even one that will be late is to be done by then.
};

/// The places in `prompts`, in the order in which to serve them if they get `share` of the time. That is by deadline,
/// except that where not all can be in time, the longest wait for their last call, which makes the fewest late (Moore
/// and Hodgson's rule).
std::vector<std::size_t> order_by_deadline(std::span<const due_prompt> prompts, double share);

/// What a step may still spend on prompts: the tokens that fit in `seconds`, but no fewer than `least` and no more than
/// `most`.
struct allowance {
  int least = 0;
  int most = 0;
  double seconds = 0;
  step_costs costs;

  /// Spends it on up to `wanted` tokens from position `first`, and returns how many.
  int take(int first, int wanted);
};

/// Sizes and orders one step. It is told of the step's streams and of the prompts that wait.
class step_pacer {
public:
  /// A prompt's chunk delays every stream in its step, and a small chunk reads the weights more often. Where no limit
  /// on ITL asks for less, a step may take so many tokens whatever they cost.
  static constexpr int chunk_alone = 512;
  static constexpr int chunk_beside_streams = 128;

  step_pacer(const step_costs& costs, time_point now) : costs_{costs}, now_{now} {}

  void add_stream(const timetable& times, int length);
  void add_prompt(const timetable& times, int computed, int length);

  allowance allow(int most_tokens) const;

  /// Counts the prompts in the order of adding.
  std::vector<std::size_t> order() const;

private:
  static constexpr double never = std::numeric_limits<double>::infinity();

  double streaming_seconds() const { return costs_.of(streams_); }
  int least_tokens() const;
  double prompt_seconds(double step_seconds) const;

  step_costs costs_;
  time_point now_;
  step_work streams_;
  std::vector<due_prompt> prompts_;
  double pace_ = never;  // These three are the least over the streams or the prompts.
  double slack_ = never;
  double longest_step_ = never;
  bool promises_pace_ = false;
  bool has_overdue_ = false;
};

}  // namespace dynamo
