#include "graph/sim/synthetic.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <queue>
#include <random>

#include "base/scramble.hpp"
#include "graph/sim/trace_file.hpp"
#include "graph/sim/trace_images.hpp"

namespace dynamo::sim {
namespace {

constexpr std::uint32_t synthetic_piece_tokens = 16;
constexpr double turn_gap_deviation = 0.5;

absl::Status check_size(double requests, double pieces, double seconds) {
  if (requests > max_trace_requests)
    return invalid("the load would have {:.0f} requests, and the limit is {}", requests, max_trace_requests);
  if (pieces > max_trace_pieces)
    return invalid("the load's prompts would have more than {} shared blocks; use fewer requests", max_trace_pieces);
  if (seconds > max_trace_days * 86400)
    return invalid("the load would last longer than the limit of {} days", max_trace_days);
  return absl::OkStatus();
}

/// A gamma variate with a mean of 1.
double draw_gap(std::mt19937_64& random, double deviation) {
  const double variance = deviation * deviation;
  return variance < 1e-12 ? 1 : std::gamma_distribution<double>{1 / variance, variance}(random);
}

double draw_length(std::mt19937_64& random, double mean, double deviation) {
  const double variance = std::log1p(deviation * deviation);
  const double normal = std::normal_distribution<double>{}(random);
  return std::clamp<double>(std::round(mean * std::exp(normal * std::sqrt(variance) - variance / 2)), 1,
                            max_trace_tokens);
}

/// Solves x - depth * sin(x) = area, for an area from 0 to 2 pi. From pi, Newton's method never overshoots.
double phase_at(double area, double depth) {
  double phase = std::numbers::pi;
  for (int round = 0; round < 100; ++round) {
    const double step = (phase - depth * std::sin(phase) - area) / (1 - depth * std::cos(phase));
    phase -= step;
    if (std::abs(step) < 1e-12)
      break;
  }
  return phase;
}

/// One that has a turn to come.
struct conversation {
  double arrival = 0;
  std::uint64_t number = 0;
  std::uint64_t prefix = 0;
  double history_tokens = 0;
  std::uint32_t turns_left = 0;
  std::vector<trace_image> images;

  bool operator<(const conversation& other) const {
    return std::pair{arrival, number} > std::pair{other.arrival, other.number};
  }
};

/// All but its pieces.
trace_request take_turn(const synthetic_load& load, conversation& talk, std::mt19937_64& random) {
  const double added = load.input_tokens - load.prefix_tokens;
  talk.history_tokens += added > 0 ? draw_length(random, added, load.spread) : 0;
  // They stand before the turn's last token.
  for (std::uint32_t added_images = 0; added_images < load.images; ++added_images) {
    if (talk.history_tokens + load.image_tokens > max_trace_tokens)
      break;
    talk.history_tokens = std::max(talk.history_tokens, 1.0);
    talk.images.push_back({.id = load.image_pool > 0 ? random() % load.image_pool : random(),
                           .tokens = load.image_tokens,
                           .at = static_cast<std::uint32_t>(talk.history_tokens) - 1});
    talk.history_tokens += load.image_tokens;
  }
  trace_request request{
      .arrival = talk.arrival,
      .input_tokens = static_cast<std::uint32_t>(std::clamp<double>(talk.history_tokens, 1, max_trace_tokens)),
      .output_tokens = static_cast<std::uint32_t>(draw_length(random, load.output_tokens, load.spread)),
      .images = talk.images};
  talk.history_tokens += request.output_tokens;
  --talk.turns_left;
  return request;
}

}  // namespace

absl::StatusOr<trace> synthesize(const synthetic_load& load) {
  if (load.requests == 0 || load.prefixes == 0 || load.turns == 0 || !(load.rate > 0))
    return invalid("a load needs at least one request, prefix and turn, and a rate above 0");
  if (load.prefix_tokens > load.input_tokens)
    return invalid("a prefix of {} tokens does not fit in a prompt of {}", load.prefix_tokens, load.input_tokens);
  if (std::uint64_t{load.images} * load.turns > max_request_images)
    return invalid("a conversation's last turn would have more than {} images", max_request_images);
  const double shared = load.turns == 1 ? load.prefix_tokens : load.input_tokens;
  DYNAMO_RETURN_IF_ERROR(check_size(load.requests, load.requests * shared / synthetic_piece_tokens, 0));
  // Conversations begin before the load does, so that it has its full rate and its mix of turns from the start.
  const double lead_seconds = 2 * (load.turns - 1) * load.turn_seconds;
  if (lead_seconds * load.rate > max_trace_requests)
    return invalid("too many conversations would be open at once; lower the rate, the turns or the time between them");
  // Apart, so that a change to the lengths leaves the times as they were.
  std::mt19937_64 times{load.seed};
  std::mt19937_64 contents{scramble(load.seed + 1)};
  std::priority_queue<conversation> open;
  const auto begin = [&](double arrival, std::uint64_t number) {
    open.push({arrival, number, contents() % load.prefixes, static_cast<double>(load.prefix_tokens), load.turns});
  };
  begin(-lead_seconds, 0);
  trace result{.piece_tokens = synthetic_piece_tokens};
  result.requests.reserve(load.requests);
  double pieces = 0;
  while (result.requests.size() < load.requests) {
    auto talk = open.top();
    open.pop();
    if (talk.turns_left == load.turns)
      begin(talk.arrival + load.turns / load.rate * draw_gap(times, load.burstiness), talk.number + 1);
    auto request = take_turn(load, talk, contents);
    if (talk.turns_left > 0) {
      talk.arrival += load.turn_seconds * draw_gap(times, turn_gap_deviation);
      open.push(talk);
    }
    if (request.arrival < 0)
      continue;
    const auto count = (load.turns == 1 ? load.prefix_tokens : request.input_tokens) / synthetic_piece_tokens;
    pieces += count + static_cast<double>(request.images.size());
    DYNAMO_RETURN_IF_ERROR(check_size(0, pieces, request.arrival));
    request.pieces.resize(count);
    for (std::uint32_t at = 0; at < count; ++at) {
      const auto owner = at < load.prefix_tokens / synthetic_piece_tokens ? talk.prefix : load.prefixes + talk.number;
      request.pieces[at] = owner << 24U | at;
    }
    result.requests.push_back(std::move(request));
  }
  for (const double first = result.requests.front().arrival; auto& request : result.requests)
    request.arrival -= first;
  return result;
}

double mean_rate(const trace& load) {
  const double seconds = load.requests.empty() ? 0 : load.requests.back().arrival;
  return seconds > 0 ? static_cast<double>(load.requests.size() - 1) / seconds : 0;
}

absl::Status set_rate(trace& load, double rate) {
  const double stretch = mean_rate(load) / rate;
  if (!(stretch > 0))
    return invalid("the requests all come at once, so they have no rate to change");
  DYNAMO_RETURN_IF_ERROR(check_size(0, 0, load.requests.back().arrival * stretch));
  for (auto& request : load.requests)
    request.arrival *= stretch;
  return absl::OkStatus();
}

absl::StatusOr<trace> shape_into_day(const trace& load, double swing, double hours) {
  if (!(swing >= 1) || !std::isfinite(swing) || !(hours > 0))
    return invalid("a day needs a swing of at least 1 and a length above 0");
  const double rate = mean_rate(load);
  if (rate == 0)
    return invalid("the requests all come at once, so they have no rate to shape into a day");
  const double seconds = hours * 3600;
  const double period = static_cast<double>(load.requests.size()) / rate;
  double pieces = 0;
  for (const auto& request : load.requests)
    pieces += static_cast<double>(request.pieces.size() + request.images.size());
  DYNAMO_RETURN_IF_ERROR(check_size(rate * seconds, pieces * seconds / period, seconds));
  const double radians_a_second = 2 * std::numbers::pi / seconds;
  trace day{.piece_tokens = load.piece_tokens, .models = load.models};
  for (std::uint64_t round = 0;; ++round) {
    for (const auto& original : load.requests) {
      const double even_time = static_cast<double>(round) * period + original.arrival;
      if (even_time >= seconds)
        return day;
      const double time = phase_at(even_time * radians_a_second, (swing - 1) / (swing + 1)) / radians_a_second;
      auto request = original;
      request.arrival = day.requests.empty() ? 0 : std::max(time, day.requests.back().arrival);
      for (auto& id : request.pieces)
        id ^= scramble(round);
      for (auto& image : request.images)
        image.id ^= scramble(round);
      day.requests.push_back(std::move(request));
    }
  }
}

}  // namespace dynamo::sim
