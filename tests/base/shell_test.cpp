#include "base/shell.hpp"

#include <random>

#include "support/environment.hpp"

namespace dynamo::test {

TEST_CASE("a line is split as a shell would, and what needs a shell is refused") {
  CHECK(must(shell_words(" a 'b c'd \"e\\\"\" '' \\\n f\\ g")) ==
        std::vector<std::string>{"a", "b cd", "e\"", "", "f g"});
  for (const auto* line : {"a | b", "a $HOME", "a \"`b`\"", "a; b", "a > b"})
    CHECK(fails_with(shell_words(line).status(), "takes a shell"));
  CHECK(fails_with(shell_words("a 'b").status(), "not closed"));
}

TEST_CASE("any words come back from their quoted form") {
  std::mt19937 random{1};
  const std::string_view signs = "a '\"\\$`;\n{}#\xc3";
  for (int round = 0; round < 500; ++round) {
    std::vector<std::string> words(1 + random() % 4);
    std::string line;
    for (auto& word : words) {
      for (auto left = random() % 6; left > 0; --left)
        word += signs[random() % signs.size()];
      line += shell_word(word) + ' ';
    }
    REQUIRE(must(shell_words(line)) == words);
  }
}

}  // namespace dynamo::test
