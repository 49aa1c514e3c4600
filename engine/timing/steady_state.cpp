#include "engine/timing/steady_state.hpp"

#include <algorithm>

namespace dynamo {
namespace {

constexpr double never = std::numeric_limits<double>::infinity();
constexpr steady_state stalled{.token_seconds = never, .first_token_seconds = never};

/// How many requests run at once, if they hold `mean_tokens` each and `most_tokens` at their end. 0 if none can.
double batch_of(const worker_timing& worker, const steady_load& load, double mean_tokens, double most_tokens) {
  const double pool = static_cast<double>(worker.kv_bytes) / static_cast<double>(worker.kv_token_bytes);
  return most_tokens <= pool ? std::min({load.concurrency, load.max_batch, pool / mean_tokens}) : 0;
}

double mean_length(const steady_load& load) {
  return load.prompt_tokens + load.output_tokens / 2;
}

double streams_of(const worker_timing& worker, const steady_load& load) {
  return batch_of(worker, load, mean_length(load), load.prompt_tokens + load.output_tokens);
}

double mean_step(const worker_timing& worker, const steady_load& load, double streams, double prompt_tokens) {
  return worker.step_seconds(
      {streams, streams * mean_length(load), prompt_tokens, prompt_tokens * load.prompt_tokens / 2});
}

/// By Little's law, for requests that take `first_seconds` to their first token once they have a place.
steady_state settle(const steady_load& load, double batch, double first_seconds, double token_seconds) {
  const double rate = batch / (first_seconds + (load.output_tokens - 1) * token_seconds);
  return {batch, token_seconds, first_seconds + (load.concurrency - batch) / rate, rate};
}

}  // namespace

steady_state aggregated_state(const worker_timing& worker, const steady_load& load) {
  // In the time of one output, each of the other places in the batch takes in one prompt.
  const double intake = load.prompt_tokens / load.output_tokens;
  const double batch = std::min(streams_of(worker, load), 1 + load.prefill_chunk / intake);
  if (batch <= 0)
    return stalled;
  const double others = std::max(batch - 1, 0.0);
  const double chunk = std::max(std::min(load.prompt_tokens, load.prefill_chunk), others * intake);
  const double mixed_share = others * intake / chunk;
  const double token_seconds =
      mixed_share * mean_step(worker, load, batch, chunk) + (1 - mixed_share) * mean_step(worker, load, batch, 0);
  const double own_steps = std::max(load.prompt_tokens / chunk, 1.0) * mean_step(worker, load, others, chunk);
  const double step_under_way = std::min(others, 1.0) * token_seconds / 2;
  return settle(load, batch, worker.request_seconds + step_under_way + own_steps, token_seconds);
}

steady_state prefill_state(const worker_timing& worker, const steady_load& load) {
  const double admitted = batch_of(worker, load, load.prompt_tokens, load.prompt_tokens);
  if (admitted <= 0)
    return stalled;
  const double chunk = std::min(admitted * load.prompt_tokens, load.prefill_chunk);
  const double rate = chunk / load.prompt_tokens / mean_step(worker, load, 0, chunk);
  return {.batch = std::min(admitted, std::max(chunk / load.prompt_tokens, 1.0)),
          .first_token_seconds = worker.request_seconds + load.concurrency / rate,
          .requests_per_second = rate};
}

steady_state decode_state(const worker_timing& worker, const steady_load& load) {
  const double batch = streams_of(worker, load);
  if (batch <= 0)
    return stalled;
  const double seconds = mean_step(worker, load, batch, 0);
  return settle(load, batch, seconds, seconds);
}

}  // namespace dynamo
