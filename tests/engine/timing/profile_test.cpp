#include "engine/timing/profile.hpp"

#include <random>
#include <vector>

#include "support/environment.hpp"

namespace dynamo::test {
namespace {

constexpr step_costs true_costs{4e-3, 4e-5, 3e-8, 1.4e-5, 1e-9};

std::vector<double> numbers_of(const timing_profile& profile) {
  const auto& costs = profile.costs;
  return {costs.step,         costs.stream,         costs.stream_context,
          costs.prompt_token, costs.prompt_context, profile.request_seconds};
}

}  // namespace

TEST_CASE("a profile reads back as it was written") {
  const timing_profile written{"a \"quoted\" CPU", true_costs, 0.1 / 3, 1.5, 2e9};
  const auto read = must(parse_profile(format_profile(written)));
  CHECK(read.description == written.description);
  CHECK(numbers_of(read) == numbers_of(written));
  CHECK(read.start_seconds == 1.5);
  CHECK(read.transfer_rate == 2e9);
  CHECK(must(parse_profile(format_profile({"two\nlines\x1B", true_costs}))).description == "two lines ");
}

TEST_CASE("a bad profile is refused with the field at fault") {
  const auto with = [](const std::string& fields) {
    return R"({"version": 1, "step": 1, "stream": 0, )" + fields + "}";
  };
  for (const auto& [text, error] : {
           std::pair<std::string, const char*>{"{", "is not JSON"},
           {"[]", "must be a JSON object"},
           {R"({"step": 1})", "has no version"},
           {R"({"later": [], "version": 2})", "version 2 is newer"},
           {R"({"version": "1"})", "version must be 1"},
           {with(R"("start": 1)"), "lacks prompt_token"},
           {with(R"("prompt_token": -1)"), "prompt_token must be a number from 0 to 86400"},
           {with(R"("prompt_token": "1ms")"), "prompt_token must be a number"},
           {with(R"("prompt_token": 1e300)"), "prompt_token must be a number"},
           {with(R"("prompt_token": 0, "transfer_rate": 0.5)"), "transfer_rate must be a number from 1024"},
           {with(R"("prompt_tokens": 1)"), "unknown field 'prompt_tokens'"},
           {with(R"("description": 1)"), "description must be text"},
           {R"({"version": 1, "step": 0, "stream": 0, "prompt_token": 1})", "both a stream and a prompt"},
       })
    CHECK(fails_with(parse_profile(text).status(), error));
}

TEST_CASE("a fit finds the costs behind noisy timings") {
  std::mt19937 random{3};
  const auto noisy = [&](double seconds) { return seconds * (0.98 + static_cast<double>(random() % 41) / 1000); };
  std::vector<timed_step> steps;
  std::vector<timed_prompt> prompts;
  for (int index = 0; index < 500; ++index) {
    const double streams = 1 << random() % 9;
    const step_work work{streams, streams * (16 << random() % 10)};
    steps.push_back({work, noisy(true_costs.of(work))});
    const double tokens = 32 << random() % 11;
    const double chunks = std::max(tokens / 2048, 1.0);
    const double computing = chunks * true_costs.step + true_costs.of_prompts({0, 0, tokens, tokens * tokens / 2});
    prompts.push_back({tokens, noisy(0.012 + computing), chunks});
  }
  const auto found = numbers_of(must(fit_profile(steps, prompts)));
  const auto wanted = numbers_of({.costs = true_costs, .request_seconds = 0.012});
  for (std::size_t term = 0; term < wanted.size(); ++term)
    CHECK(found[term] == doctest::Approx(wanted[term]).scale(0).epsilon(0.03));
}

TEST_CASE("a fit to few or odd timings has no negative cost, or is refused") {
  // More streams took less time, and no step says what context costs.
  const std::vector<timed_step> odd{{{1, 10}, 0.011}, {{8, 80}, 0.009}, {{0, 0, 100, 5000}, 0.1}};
  const auto profile = must(fit_profile(odd));
  for (const double number : numbers_of(profile))
    CHECK(number >= 0);
  CHECK(profile.request_seconds == 0);
  for (const auto& step : odd)
    CHECK(profile.costs.of(step.work) == doctest::Approx(step.seconds).scale(0).epsilon(0.15));

  CHECK(fails_with(fit_profile({}).status(), "both streams and prompts"));
  CHECK(fails_with(fit_profile(std::span{odd}.first(2)).status(), "both streams and prompts"));
  CHECK(fails_with(fit_profile(odd, std::vector<timed_prompt>{{100, 0}}).status(), "not positive"));
}

}  // namespace dynamo::test
