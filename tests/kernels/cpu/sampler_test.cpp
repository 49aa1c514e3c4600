#include <limits>
#include <set>

#include "kernels/sampling_rules.hpp"
#include "rig.hpp"

namespace dynamo::test {
namespace {

/// Samples one row of logits in many ways.
class sampler_rig {
public:
  sampler_rig(backend& device, floats logits) : device_{device}, logits_{std::move(logits)} {
    REQUIRE(device.reserve({.samples = 1 << 16, .vocab_size = vocab_size(), .attention = {1, 1, 2}}).ok());
  }

  std::vector<sample_result> sample(const std::vector<sample_request>& requests) {
    floats rows;
    for (std::size_t i = 0; i < requests.size(); ++i)
      rows.insert(rows.end(), logits_.begin(), logits_.end());
    const auto buffer = put(device_, rows, vocab_size());
    std::vector<sample_result> results(requests.size());
    const step_inputs step{.samples = requests, .edits = edits, .masks = masks};
    device_.begin_step(step);
    device_.sample(*buffer, results);
    finish(device_);
    return results;
  }

  /// How often each token is drawn at `draws` positions.
  std::vector<int> counts(sample_request request, int draws) {
    std::vector<sample_request> requests;
    for (request.position = 0; request.position < draws; ++request.position)
      requests.push_back(request);
    std::vector<int> drawn(vocab_size());
    for (const auto& result : sample(requests))
      ++drawn.at(result.chosen.token);
    return drawn;
  }

  /// The tokens that can be drawn, as digits.
  std::string support(sample_request request) {
    request.edit_count = static_cast<int>(edits.size());
    request.first_mask_word = masks.empty() ? -1 : 0;
    const auto drawn = counts(request, 200);
    std::string digits;
    for (int token = 0; token < vocab_size(); ++token)
      if (drawn[token] > 0)
        digits += std::to_string(token);
    return digits;
  }

  int vocab_size() const { return static_cast<int>(logits_.size()); }

  std::vector<logit_edit> edits;
  std::vector<std::uint32_t> masks;

private:
  backend& device_;
  floats logits_;
};

template <class Check>
void on_every_backend(const floats& logits, const Check& check) {
  for (const auto& device : every_backend(1)) {
    INFO(device->description());
    sampler_rig rig{*device, logits};
    check(rig);
  }
}

const floats tenths{std::log(0.1F), std::log(0.4F), std::log(0.2F), std::log(0.3F)};

}  // namespace

TEST_CASE("tokens are drawn as often as their probability at the temperature") {
  on_every_backend(tenths, [](sampler_rig& rig) {
    const auto plain = rig.counts({.temperature = 1, .seed = 7}, 6000);
    const auto cool = rig.counts({.temperature = 0.5F, .seed = 7}, 6000);
    for (int token = 0; token < 4; ++token) {
      const double chance = std::exp(tenths[token]);
      CHECK(std::abs(plain[token] - 6000 * chance) < 150);  // About four standard deviations.
      CHECK(std::abs(cool[token] - 6000 * chance * chance / 0.3) < 150);
    }
  });
}

TEST_CASE("a draw depends on both its seed and its position") {
  std::set<double> draws;
  for (std::uint64_t seed = 0; seed < 50; ++seed)
    for (int position = 0; position < 50; ++position)
      draws.insert(sampling::uniform_draw(seed, position));
  CHECK(draws.size() == 2500);
  CHECK(*draws.begin() >= 0);
  CHECK(*draws.rbegin() < 1);
}

TEST_CASE("top-k, top-p and min-p keep the right tokens, in that order") {
  on_every_backend(tenths, [](sampler_rig& rig) {
    CHECK(rig.support({}) == "1");
    CHECK(rig.support({.temperature = 1, .top_k = 99}) == "0123");
    CHECK(rig.support({.temperature = 1, .top_k = 2}) == "13");
    CHECK(rig.support({.temperature = 1, .top_p = 0.75F}) == "123");
    CHECK(rig.support({.temperature = 1, .top_p = 0}) == "1");
    CHECK(rig.support({.temperature = 1, .top_k = 3, .top_p = 0.75F}) == "13");
    CHECK(rig.support({.temperature = 1, .min_p = 0.3F}) == "123");
    CHECK(rig.support({.temperature = 1, .top_p = 0.5F, .min_p = 0.6F}) == "13");
    CHECK(rig.support({.temperature = 1, .min_p = 1}) == "1");
  });
  on_every_backend({0, 1, 1, 1}, [](sampler_rig& rig) {
    CHECK(rig.support({}) == "1");
    CHECK(rig.support({.temperature = 1, .top_k = 2}) == "12");
  });
}

TEST_CASE("edits and masks change the choice and not the logprobs") {
  on_every_backend({2, 1.5F, -1, -1.5F}, [](sampler_rig& rig) {
    rig.edits = {{.token = 0, .penalty = 2}};
    CHECK(rig.support({}) == "1");
    rig.edits = {{.token = 2, .penalty = 2}};
    rig.masks = {0b1100};
    CHECK(rig.support({}) == "3");
    rig.edits = {{.token = 3, .bias = sampling::banned}};
    CHECK(rig.support({.temperature = 2}) == "2");
    rig.masks = {0b1000};
    CHECK(rig.support({.temperature = 2}) == "0");  // Nothing is left, so the model's own choice stands.
  });
  on_every_backend(tenths, [](sampler_rig& rig) {
    rig.edits = {{.token = 0, .bias = 100}};
    const auto result = rig.sample({{.temperature = 0.3F, .top_logprobs = 20, .edit_count = 1}}).front();
    CHECK(result.chosen.token == 0);
    CHECK(result.chosen.logprob == doctest::Approx(tenths[0]));
    CHECK(result.alternative_count == 4);
    CHECK(result.alternatives[1].token == 3);
    CHECK(result.alternatives[1].logprob == doctest::Approx(tenths[3]));
  });
}

TEST_CASE("broken logits and extreme temperatures still give a token and finite logprobs") {
  constexpr float tiniest = std::numeric_limits<float>::denorm_min();
  const std::pair<floats, std::string> cases[] = {{{NAN, 1, -INFINITY, NAN}, "1"},
                                                  {{3, INFINITY, NAN, INFINITY}, "13"},
                                                  {{NAN, NAN, NAN}, "0"},
                                                  {{-INFINITY, -INFINITY}, "0"},
                                                  {{-3e38F, 3e38F}, "1"}};
  for (const auto& each : cases) {
    on_every_backend(each.first, [&](sampler_rig& rig) {
      CHECK(rig.support({.temperature = 1}) == each.second);
      CHECK(rig.support({.temperature = tiniest, .top_k = 2, .top_p = 0.99F, .min_p = 0.1F}) == each.second);
      const auto result = rig.sample({{.temperature = INFINITY, .top_p = 0.5F, .top_logprobs = 20}}).front();
      CHECK(result.chosen.token < rig.vocab_size());
      CHECK(std::isfinite(result.chosen.logprob));
      CHECK(std::ranges::all_of(result.alternatives, [](token_logprob item) { return std::isfinite(item.logprob); }));
    });
  }
}

TEST_CASE("the sampler matches its twin on random requests") {
  check_against_reference(40, 2e-6F, [](backend& device, dice& random) {
    auto logits = random.values(random.one_of({1, 17, 255, 256, 1031}), random.one_of({0.01F, 3.0F, 40.0F}));
    if (random.one_of({true, false}))
      std::ranges::transform(logits, logits.begin(), [](float logit) { return std::round(logit); });  // Makes ties.
    sampler_rig rig{device, logits};
    for (token_id token = 0; token < rig.vocab_size(); token += random.between(1, 9))
      rig.edits.push_back({token, random.one_of({1.0F, 1.3F}), random.one_of({0.0F, 2.0F, sampling::banned})});
    for (int word = 0; word < 2 + rig.vocab_size() / 32; ++word)
      rig.masks.push_back(random.engine()());

    std::vector<sample_request> requests(24);
    for (auto& request : requests)
      request = {.temperature = random.one_of({0.0F, 0.1F, 0.7F, 1.0F, 2.0F}),
                 .top_k = random.one_of({0, 0, 1, 5, 200}),
                 .top_p = random.one_of({1.0F, 1.0F, 0.9517F, 0.3071F}),
                 .min_p = random.one_of({0.0F, 0.0F, 0.05F}),
                 .seed = random.engine()(),
                 .position = random.between(0, 9999),
                 .top_logprobs = random.one_of({-1, 0, 3, 20}),
                 .first_edit = 1,
                 .edit_count = random.one_of({0, static_cast<int>(rig.edits.size()) - 1}),
                 .first_mask_word = random.one_of({-1, -1, 1})};
    floats all;
    for (const auto& result : rig.sample(requests)) {
      all.insert(all.end(), {static_cast<float>(result.chosen.token), result.chosen.logprob});
      for (const auto& item : std::span{result.alternatives}.first(result.alternative_count))
        all.insert(all.end(), {static_cast<float>(item.token), item.logprob});
    }
    return all;
  });
}

}  // namespace dynamo::test
