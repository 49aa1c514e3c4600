#include "text/stop_matcher.hpp"

#include <algorithm>

#include "text/tokenizer/samples.hpp"
#include "text/utf8.hpp"

namespace dynamo::test {
namespace {

struct outcome {
  std::string released;
  std::string match;
};

/// The slow, obvious twin: what may have been released once all of `text` has been pushed.
outcome expected_outcome(const std::string& text, const std::vector<std::string>& stops) {
  for (std::size_t end = 1; end <= text.size(); ++end)
    for (std::size_t begin = 0; begin < end; ++begin)
      if (const auto part = text.substr(begin, end - begin); std::ranges::count(stops, part) > 0)
        return {text.substr(0, begin), part};
  for (std::size_t begin = 0; begin < text.size(); ++begin)
    if (std::ranges::any_of(stops, [&](const auto& stop) { return stop.starts_with(text.substr(begin)); }))
      return {text.substr(0, begin), ""};
  return {text, ""};
}

}  // namespace

TEST_CASE("no part of a stop string that spans tokens gets out") {
  stop_matcher matcher{{"END"}};
  CHECK(matcher.push("the E") == "the ");
  CHECK_FALSE(matcher.match());
  CHECK(matcher.push("ND of it").empty());
  CHECK(matcher.match() == "END");
  CHECK(matcher.push("more").empty());
  CHECK(matcher.finish().empty());
}

TEST_CASE("held text is released once it cannot become a stop string, or at the end") {
  stop_matcher matcher{{"END", ""}};
  CHECK(matcher.push("EN").empty());
  CHECK(matcher.push("E") == "EN");
  CHECK(matcher.finish() == "E");
  CHECK_FALSE(matcher.match());
  CHECK(stop_matcher{}.push("text") == "text");
}

TEST_CASE("the stop string that ends first wins, and the longest of those") {
  stop_matcher matcher{{"abcd", "c", "bc"}};
  CHECK(matcher.push("abcd") == "a");
  CHECK(matcher.match() == "bc");
}

TEST_CASE("copies of a stop matcher advance on their own") {
  stop_matcher first{{"ab"}};
  auto second = first;
  CHECK(first.push("a").empty());
  CHECK(second.push("b") == "b");
}

TEST_CASE("a long stop string that nearly matches all the time holds back only its length") {
  constexpr std::size_t length = 100'000;
  stop_matcher matcher{{std::string(length, 'a') + 'b'}};
  std::size_t released_bytes = 0;
  for (std::size_t count = 0; count < 3 * length; ++count)
    released_bytes += matcher.push("a").size();
  CHECK(released_bytes == 2 * length);
  CHECK(matcher.push("b").empty());
  CHECK(matcher.match());
}

TEST_CASE("the stop matcher agrees with a search of the whole text after every piece") {
  constexpr std::array parts{"a", "a", "b", "é", "è"};  // The last two share their first byte.
  std::mt19937 random{3};
  for (int round = 0; round < 1000; ++round) {
    CAPTURE(round);
    std::vector<std::string> stops(random() % 5);
    std::ranges::generate(stops, [&] { return random_join(random, parts, 6); });
    stop_matcher matcher{stops};
    std::string text;
    std::string released;
    for (int count = 0; count < 8; ++count) {
      const auto piece = random_join(random, parts, 3);
      text += piece;
      released += matcher.push(piece);
      const auto expected = expected_outcome(text, stops);
      REQUIRE(released == expected.released);
      REQUIRE(matcher.match().value_or("") == expected.match);
      REQUIRE(is_utf8(released));
    }
    const auto rest = matcher.finish();
    CHECK(released + rest == (matcher.match() ? released : text));
  }
}

}  // namespace dynamo::test
