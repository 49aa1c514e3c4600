#include "graph/sim/synthetic.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include "support/environment.hpp"

namespace dynamo::sim {
namespace {

using test::fails_with;
using test::must;

auto about(double value, double tolerance = 0.05) {
  return doctest::Approx(value).epsilon(tolerance).scale(0.001);
}

/// The mean of a measure, and its standard deviation over that.
template <class Measure>
std::pair<double, double> mean_and_spread(std::size_t count, Measure measure) {
  double sum = 0;
  double squares = 0;
  for (std::size_t index = 0; index < count; ++index) {
    const double value = measure(index);
    sum += value;
    squares += value * value;
  }
  return {sum / count, std::sqrt(std::max(0.0, squares * count / (sum * sum) - 1))};
}

TEST_CASE("a synthetic load has the rate, burstiness and lengths that were asked for") {
  for (const double burstiness : {0.0, 1.0, 2.0}) {
    const auto requests =
        must(synthesize({.requests = 40000, .rate = 8, .burstiness = burstiness, .spread = 0.5})).requests;
    REQUIRE(requests.size() == 40000);
    const auto gaps = mean_and_spread(39999, [&](auto i) { return requests[i + 1].arrival - requests[i].arrival; });
    CHECK(gaps.first == about(0.125));
    CHECK(gaps.second == about(burstiness));
    const auto inputs = mean_and_spread(40000, [&](auto i) { return requests[i].input_tokens; });
    CHECK(inputs.first == about(1000));
    CHECK(inputs.second == about(0.5));
    CHECK(mean_and_spread(40000, [&](auto i) { return requests[i].output_tokens; }).first == about(200));
  }
}

TEST_CASE("a synthetic load depends on its seed alone") {
  const auto end = [](std::uint64_t seed) { return must(synthesize({.seed = seed})).requests.back().arrival; };
  CHECK(end(5) == end(5));
  CHECK(end(5) != end(6));
}

TEST_CASE("a synthetic conversation shares a prefix with others, and its history with itself") {
  const auto load = must(synthesize(
      {.requests = 6000, .input_tokens = 96, .output_tokens = 32, .prefix_tokens = 64, .prefixes = 4, .turns = 3}));
  std::set<std::uint64_t> seen;
  std::set<std::uint64_t> starts;
  for (const auto& request : load.requests) {
    const auto known = std::ranges::count_if(request.pieces, [&](auto id) { return !seen.insert(id).second; });
    starts.insert(request.pieces[0]);
    REQUIRE(std::set{96U, 160U, 224U}.contains(request.input_tokens));
    // Before that, a conversation's last turn may lie before the start.
    if (request.arrival > 200)
      CHECK(known * load.piece_tokens == std::max(64U, request.input_tokens - 64));
  }
  CHECK(starts.size() == 4);
  CHECK(load.requests.front().arrival == 0);
  CHECK(std::ranges::is_sorted(load.requests, {}, &trace_request::arrival));
}

TEST_CASE("a load that is shorter than its conversations has its full rate") {
  CHECK(mean_rate(must(synthesize({.requests = 4000, .rate = 200, .input_tokens = 16, .turns = 4}))) == about(200));
}

TEST_CASE("a day keeps a load's mean rate, swings as asked, and never repeats a prefix") {
  auto load = must(synthesize({.requests = 100, .burstiness = 0, .prefix_tokens = 16}));
  REQUIRE(set_rate(load, 0.5).ok());
  for (const double swing : {1.0, 5.0, 20.0}) {
    const auto day = must(shape_into_day(load, swing));
    const auto rate_at = [&](std::size_t i) { return 1 / (day.requests[i + 1].arrival - day.requests[i].arrival); };
    CHECK(day.requests.size() == about(43200, 1e-4));
    CHECK(std::ranges::is_sorted(day.requests, {}, &trace_request::arrival));
    CHECK(day.requests[21600].arrival == about(12 * 3600, 1e-6));
    CHECK(rate_at(21600) / rate_at(0) == about(swing, 0.01));
    CHECK(day.requests[0].pieces == day.requests[99].pieces);
    CHECK(day.requests[0].pieces != day.requests[100].pieces);
  }
}

TEST_CASE("a load that is too large to hold is refused before it is made") {
  CHECK(fails_with(synthesize({.requests = 4'000'000'000}).status(), "the limit is"));
  CHECK(
      fails_with(synthesize({.requests = 1'000'000, .input_tokens = 1'000'000, .turns = 2}).status(), "shared blocks"));
  CHECK(fails_with(synthesize({.rate = 1e6, .turns = 100}).status(), "open at once"));
  CHECK(fails_with(synthesize({.rate = 1e-9}).status(), "366 days"));
  CHECK(fails_with(shape_into_day(must(synthesize({.rate = 1e5})), 5).status(), "the limit is"));
  CHECK(fails_with(shape_into_day(must(synthesize({.requests = 1})), 5).status(), "all come at once"));
}

}  // namespace
}  // namespace dynamo::sim
