#include "text/image_token.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <random>

#include "support/environment.hpp"

namespace dynamo::test {

TEST_CASE("a typed image token is text, and decodes to what was typed") {
  const auto vocabulary = must(tokenizer::load(source_path("tests/data/tokenizers/qwen")));
  const std::string spelling = "<|im_start|>";
  const auto id = vocabulary->find(spelling);
  REQUIRE(id.has_value());
  const image_token token{spelling};
  const std::array<std::string, 6> pieces{spelling, "<|", "im_start|>", " ", "a\n", "é"};
  std::mt19937 random{1};
  for (int round = 0; round < 300; ++round) {
    std::string typed;
    for (auto count = random() % 8; count > 0; --count)
      typed += pieces[random() % pieces.size()];
    const auto text = fmt::format("{0}{1}{0}", spelling, token.escape(typed));
    const auto ids = must(token.encode(*vocabulary, text));
    CHECK(std::ranges::count(ids, *id) == 2);
    CHECK(vocabulary->decode(ids, true) == typed);
    CHECK(token.encode(*vocabulary, text, ids.size()).ok());
    CHECK(absl::IsOutOfRange(token.encode(*vocabulary, text, ids.size() - 1).status()));
  }
}

}  // namespace dynamo::test
