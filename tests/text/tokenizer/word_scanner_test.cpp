#include "text/tokenizer/word_scanner.hpp"

#include "samples.hpp"
#include "text/tokenizer/pattern.hpp"
#include "text/utf8.hpp"

namespace dynamo::test {

TEST_CASE("each scanner finds the words of its regular expression") {
  using namespace tokenizing;
  std::vector<std::string> parts{" ",  " ",  "  ", "\n",     "\r\n",   "'",      "'",      "ll",     "Ll",     "re",
                                 "VE", "s",  "S",  "\u017F", "\u212A", "\u00A0", "\u0085", "\u3000", "\u180E", "\u0301",
                                 "é",  "世", "٣",  "½",      "7",      "1234",   "😀",     "word"};
  const auto digit = must(pattern::regex(R"(\p{N})"));
  std::mt19937 random{2};
  for (const auto& [source, digits_apart] :
       {std::pair{gpt2_words, false}, {gpt2_words, true}, {llama3_words, false}, {qwen_words, false}}) {
    const auto words = must(pattern::regex(source));
    for (int round = 0; round < 3000; ++round) {
      parts.resize(28);
      parts.emplace_back(1, static_cast<char>(round % 128));
      append_utf8(0x80 + random() % 0xD000, parts.emplace_back());
      const auto text = random_join(random, parts, 12);
      std::vector<std::uint32_t> expected;
      const auto split = [&](std::size_t first, std::size_t last, bool /*is_match*/) {
        return words.for_each_span(std::string_view{text}.substr(first, last - first),
                                   [&](auto, std::size_t end, auto) {
                                     expected.push_back(static_cast<std::uint32_t>(first + end));
                                     return absl::OkStatus();
                                   });
      };
      REQUIRE((digits_apart ? digit.for_each_span(text, split) : split(0, text.size(), false)).ok());
      std::vector<std::uint32_t> ends(text.size());
      ends.resize(find_word_scanner(source, digits_apart)(text, 0, ends));
      INFO(source << " on " << text);
      REQUIRE((ends == expected));
    }
  }
}

}  // namespace dynamo::test
