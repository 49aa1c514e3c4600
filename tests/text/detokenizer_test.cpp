#include "text/detokenizer.hpp"

#include "text/tokenizer/samples.hpp"
#include "text/utf8.hpp"

namespace dynamo::test {
namespace {

using piece_list = std::vector<std::string>;

/// One piece for each token, and one for the end.
piece_list pieces_of(detokenizer stream, const std::vector<token_id>& ids) {
  piece_list pieces;
  pieces.reserve(ids.size() + 1);
  for (const auto id : ids)
    pieces.push_back(stream.push(id));
  pieces.push_back(stream.finish());
  return pieces;
}

std::string text_of(detokenizer stream, const std::vector<token_id>& ids) {
  std::string text;
  for (const auto& piece : pieces_of(std::move(stream), ids)) {
    CHECK(is_utf8(piece));
    text += piece;
  }
  return text;
}

}  // namespace

TEST_CASE("a character that spans tokens is sent once, whole") {
  CHECK(pieces_of(detokenizer{tokenizer::bytes()}, {0xED, 0x95, 0x9C, 'a'}) == piece_list{"", "", "한", "a", ""});
  for (const auto* family : tokenizer_families) {
    const auto source = small_tokenizer(family);
    const auto ids = must(source->encode("🪿", false));
    REQUIRE(ids.size() >= 3);
    piece_list expected(ids.size() + 1);
    expected[ids.size() - 1] = "🪿";
    CHECK(pieces_of(detokenizer{source}, ids) == expected);
  }
}

TEST_CASE("bytes that never form a character become U+FFFD as soon as that is certain") {
  const detokenizer stream{tokenizer::bytes()};
  CHECK(pieces_of(stream, {0xFF, 0x80}) == piece_list{"\uFFFD", "\uFFFD", ""});
  CHECK(pieces_of(stream, {0xE4, 0xBD, 'a'}) == piece_list{"", "", "\uFFFDa", ""});
  CHECK(pieces_of(stream, {0xF0, 0x9F, 0x98}) == piece_list{"", "", "", "\uFFFD"});
}

TEST_CASE("SentencePiece's leading space is stripped from a reply and kept in a continuation") {
  const auto source = small_tokenizer("llama2");
  const auto ids = must(source->encode(" the end", true));
  CHECK(text_of(detokenizer{source}, ids) == " the end");
  CHECK(text_of(detokenizer{source, {.starts_text = false}}, ids) == "  the end");
  CHECK(text_of(detokenizer{source, {.skip_special = false}}, ids) == "<s>  the end");
}

TEST_CASE("the pieces of any tokens join to a one-shot decode") {
  std::mt19937 random{2};
  for (const std::string family : tokenizer_families) {
    const auto source = small_tokenizer(family);
    for (int round = 0; round < 200; ++round) {
      INFO(family << ", round " << round);
      std::vector<token_id> ids(random() % 20);
      for (auto& id : ids)
        id = static_cast<token_id>(random() % (source->vocab_size() + 20));
      const bool skip_special = round % 2 == 0;
      CHECK(text_of(detokenizer{source, {.skip_special = skip_special}}, ids) == source->decode(ids, skip_special));
    }
  }
}

TEST_CASE("ill-formed UTF-8 is repaired one maximal part at a time") {
  CHECK(repair_utf8("\xC0\xAF") == "\uFFFD\uFFFD");                      // Overlong.
  CHECK(repair_utf8("\xE0\x9F\xBF") == "\uFFFD\uFFFD\uFFFD");            // Overlong.
  CHECK(repair_utf8("\xED\xA0\x80") == "\uFFFD\uFFFD\uFFFD");            // A surrogate.
  CHECK(repair_utf8("\xF4\x90\x80\x80") == "\uFFFD\uFFFD\uFFFD\uFFFD");  // Past U+10FFFF.
  CHECK(repair_utf8("1234567\xF1\x80\x80\xE1\x80\xC2z") == "1234567\uFFFD\uFFFD\uFFFDz");
  for (const char32_t code : {0x0U, 0x7FU, 0x80U, 0x7FFU, 0x800U, 0xD7FFU, 0xE000U, 0xFFFFU, 0x10000U, 0x10FFFFU}) {
    std::string text;
    append_utf8(code, text);
    CHECK(is_utf8(text));
    CHECK((first_code_point(text) == code));
  }
}

}  // namespace dynamo::test
