#include "graph/profile/stopwatch.hpp"

#include <algorithm>
#include <chrono>
#include <future>
#include <iterator>
#include <optional>
#include <utility>

#include "transport/error.hpp"

namespace dynamo::profiling {
namespace {

using std::chrono::steady_clock;

constexpr int fewest_steps = 8;
constexpr std::chrono::milliseconds shortest_window{200};

/// Streams begin one after another, and the first must outlast the wait for the last.
constexpr int longest_output = 4096;

}  // namespace

/// What the gateway's actor notes of one batch. Others read it only once `over` is set.
struct stopwatch::lap {
  struct mark {
    time_point time;
    int tokens = 0;      // Of the first sequence.
    double context = 0;  // Of all.
  };

  void note(std::size_t index, const pb::SequenceUpdate& update) {
    if (is_over)
      return;
    if (update.finish() == pb::FAILED) {
      end(from_proto(update.error()));
      return;
    }
    if (update.failovers() > 0) {
      end(absl::UnavailableError("the worker has died"));
      return;
    }
    // The step with the last first token also computed a prompt, so the window opens only after it.
    const bool all_run = waiting == 0;
    if (tokens[index] == 0 && update.tokens_size() > 0)
      --waiting;
    tokens[index] += update.tokens_size();
    context += update.tokens_size();
    if (index == 0 && (all_run || !times_steps)) {
      last = {steady_clock::now(), tokens[0], context};
      first = first.value_or(last);
    }
    const int steps = first ? last.tokens - first->tokens : 0;
    if (update.finish() != pb::UNFINISHED || steps >= most_steps ||
        (steps >= fewest_steps && last.time - first->time >= shortest_window))
      end(absl::OkStatus());
  }

  void end(absl::Status status) {
    is_over = true;
    over.set_value(std::move(status));
  }

  bool times_steps = false;
  std::vector<int> tokens;
  std::size_t waiting = 0;
  double context = 0;
  time_point submitted;
  std::optional<mark> first;
  mark last;
  bool is_over = false;
  std::promise<absl::Status> over;
};

stopwatch::stopwatch(std::shared_ptr<dispatcher> graph, std::string model, int context_tokens)
    : graph_{std::move(graph)}, model_{std::move(model)}, context_tokens_{context_tokens} {}

absl::StatusOr<double> stopwatch::time_first_token(const prompt& tokens) {
  DYNAMO_ASSIGN_OR_RETURN(const auto seen, run({&tokens, 1}, /*times_steps=*/false));
  return to_seconds(seen->last.time - seen->submitted);
}

absl::StatusOr<timed_step> stopwatch::time_steps(std::span<const prompt> prompts) {
  DYNAMO_ASSIGN_OR_RETURN(const auto seen, run(prompts, /*times_steps=*/true));
  const auto& first = seen->first;
  if (!first || seen->last.tokens == first->tokens)
    return absl::OutOfRangeError("the streams have not run side by side");
  return timed_step{
      {.streams = static_cast<double>(prompts.size()), .stream_context = (first->context + seen->last.context) / 2},
      to_seconds(seen->last.time - first->time) / (seen->last.tokens - first->tokens)};
}

absl::StatusOr<std::shared_ptr<const stopwatch::lap>> stopwatch::run(std::span<const prompt> prompts,
                                                                     bool times_steps) {
  auto seen = std::make_shared<lap>();
  seen->times_steps = times_steps;
  seen->tokens.resize(prompts.size());
  seen->waiting = prompts.size();
  const auto first_id = last_id_ + 1;
  std::vector<dispatcher::submission> choices;
  for (const auto& tokens : prompts) {
    pb::Sequence sequence;
    sequence.set_id(++last_id_);
    sequence.set_model(model_);
    sequence.mutable_prompt()->Assign(tokens.begin(), tokens.end());
    // The API's defaults, since drawing a token costs more than taking the best.
    sequence.mutable_sampling()->set_temperature(1);
    sequence.mutable_sampling()->set_top_p(1);
    sequence.mutable_sampling()->set_repetition_penalty(1);
    sequence.mutable_sampling()->set_seed(last_id_);
    const int room = context_tokens_ - sequence.prompt_size() - 1;
    sequence.mutable_stop()->set_max_tokens(times_steps ? std::clamp(room, 1, longest_output) : 1);
    seen->context += sequence.prompt_size();
    choices.push_back({std::move(sequence), std::bind_front(&lap::note, seen, choices.size())});
  }
  auto over = seen->over.get_future();
  seen->submitted = steady_clock::now();
  DYNAMO_RETURN_IF_ERROR(graph_->submit(std::move(choices)));
  const auto status = over.get();
  for (auto id = first_id; id <= last_id_; ++id)
    graph_->cancel(id);
  DYNAMO_RETURN_IF_ERROR(status);
  return seen;
}

}  // namespace dynamo::profiling
