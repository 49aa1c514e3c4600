#include <string>
#include <vector>

#include "support/embedding_cases.hpp"
#include "text/tokenizer/tokenizer.hpp"

namespace dynamo::test {
namespace {

absl::StatusOr<std::shared_ptr<const tokenizer>> tiny_wordpiece(std::string_view patch = "{}") {
  auto document = must(parse_json(R"({
    "normalizer": {"type": "BertNormalizer"}, "pre_tokenizer": {"type": "BertPreTokenizer"},
    "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
    "decoder": {"type": "WordPiece"}, "truncation": {"max_length": 2},
    "model": {"type": "WordPiece", "unk_token": "[UNK]", "max_input_chars_per_word": 5, "vocab": {
      "[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "a": 3, "ab": 4, "##b": 5, "##e": 6,
      "##é": 7, "A": 8, ".": 9, "世": 10}}})"));
  document.merge_patch(must(parse_json(patch)));
  const scratch_folder folder;
  folder.write("tokenizer.json", dump_json(document));
  return tokenizer::load(folder.path());
}

std::string wordpiece_ids(std::string_view text, std::string_view patch = "{}") {
  return dump_json(must(must(tiny_wordpiece(patch))->encode(text, false)));
}

}  // namespace

TEST_SUITE_BEGIN("wordpiece");

TEST_CASE("WordPiece gives the ids of the tokenizers package, also from a snapshot") {
  const auto folder = real_embedding_model();
  if (!folder)
    return;
  const scratch_folder snapshots;
  for (int start = 0; start < 2; ++start) {
    const auto subject = must(tokenizer::load(*folder, snapshot_store{true, snapshots.path()}));
    for (const auto& each : expected_embeddings()["cases"])
      CHECK(dump_json(must(subject->encode(each["text"].get<std::string>(), true))) == dump_json(each["tokens"]));
    CHECK(subject->decode(must(subject->encode("Unaffable, isn't he?", true)), true) == "unaffable, isn ' t he?");
  }
}

TEST_CASE("WordPiece takes the longest token, and gives up on a word as a whole") {
  CHECK(wordpiece_ids("abbe a.世世") == "[4,5,6,3,9,10,10]");
  CHECK(wordpiece_ids("abx b") == "[0,0]");
  CHECK(wordpiece_ids("abbbb abbbbb") == "[4,5,5,5,0]");
  CHECK(wordpiece_ids("\x01 \xCC\x81") == "[]");
  CHECK(wordpiece_ids("abb", R"({"model": {"type": null}})") == "[4,5]");
  CHECK(wordpiece_ids("aa", R"({"model": {"continuing_subword_prefix": ""}})") == "[3,3]");

  const auto subject = must(tiny_wordpiece());
  CHECK(dump_json(must(subject->encode("abb", true, 4))) == "[1,4,5,2]");
  CHECK(absl::IsOutOfRange(subject->encode("abb", true, 3).status()));
  CHECK(subject->decode(std::vector<token_id>{5, 3, 5, 9, 3}, false) == "##b ab. a");
}

TEST_CASE("BertNormalizer follows its flags") {
  CHECK(wordpiece_ids("Aé") == "[3,6]");
  CHECK(wordpiece_ids("Aé", R"({"normalizer": {"lowercase": false}})") == "[8,7]");
  CHECK(wordpiece_ids("Aé", R"({"normalizer": {"strip_accents": false}})") == "[3,7]");
  CHECK(wordpiece_ids("Aé", R"({"normalizer": {"lowercase": false, "strip_accents": true}})") == "[8,6]");
  CHECK(wordpiece_ids("世世", R"({"normalizer": {"handle_chinese_chars": false}})") == "[0]");
  CHECK(wordpiece_ids("a\x01", R"({"normalizer": {"clean_text": false}})") == "[0]");
}

TEST_CASE("a WordPiece file that names a token it lacks is refused") {
  CHECK(fails_with(tiny_wordpiece(R"({"model": {"unk_token": "?"}})").status(), "unk_token is not in model.vocab"));
  CHECK(fails_with(tiny_wordpiece(R"({"post_processor": {"sep": ["x", 11]}})").status(), "post_processor.sep"));
}

TEST_SUITE_END();

}  // namespace dynamo::test
