#include "text/tokenizer/tokenizer.hpp"

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/files.hpp"
#include "base/json.hpp"
#include "support/captured_log.hpp"
#include "text/tokenizer/samples.hpp"

namespace dynamo::test {
namespace {

using id_list = std::vector<token_id>;

constexpr std::array text_parts{"the", " ", "  ",  "\n", "\r\n", "\t", "é",    "你好", "한", "😀",
                                "🦜",  "1", "234", "'s", "A",    "--", "\x01", "мир",  "=",  "\xC2\xA0"};

std::string data_text(const std::string& name) {
  return must(read_text_file(tokenizer_data(name), std::size_t{1} << 20));
}

json data(const std::string& name) {
  return must(parse_json(data_text(name)));
}

absl::StatusOr<std::shared_ptr<const tokenizer>> load_text(std::string_view text) {
  const scratch_folder folder;
  folder.write("tokenizer.json", text);
  return tokenizer::load(folder.path());
}

absl::StatusOr<std::shared_ptr<const tokenizer>> load_patched(const std::string& family, const json& patch) {
  auto document = data(family + "/tokenizer.json");
  document.merge_patch(patch);
  return load_text(dump_json(document));
}

absl::Status refusal_of(std::string_view patch) {
  return load_patched("llama2", must(parse_json(patch))).status();
}

json split_patch(std::string_view regex) {
  return {{"pre_tokenizer", {{"type", "Split"}, {"pattern", {{"Regex", regex}}}}}};
}

void check_cases(const tokenizer& subject, const json& cases) {
  static const auto texts = data("texts.json");
  REQUIRE(!cases.empty());
  for (std::size_t index = 0; index < cases.size(); ++index) {
    const auto text = texts.at(index).get<std::string>();
    CAPTURE(text);
    const auto ids = must(subject.encode(text, index % 2 == 0));
    CHECK(dump_json(ids) == dump_json(cases[index]["ids"]));
    const auto decoded = cases[index].value("decoded", text);
    CHECK(subject.decode(ids, false) == decoded);
    CHECK(subject.decode(ids, true) == cases[index].value("without_special", decoded));
  }
}

/// Loads `folder` twice, and gives the tokenizer that is mapped from what the first load saved.
std::shared_ptr<const tokenizer> restored(const std::filesystem::path& folder) {
  const scratch_folder scratch;
  const snapshot_store store{true, scratch.path()};
  must(tokenizer::load(folder, store));
  const auto file = std::filesystem::directory_iterator(scratch.path())->path();
  const auto saved = must(file_identity(file));
  auto subject = must(tokenizer::load(folder, store));
  CHECK(must(file_identity(file)) == saved);
  return subject;
}

std::string repeat(std::string_view part, std::size_t count) {
  std::string text;
  for (; count > 0; --count)
    text += part;
  return text;
}

}  // namespace

TEST_CASE("SmolLM2's ids and text equal those of tokenizers") {
  const auto folder = real_model();
  if (!folder)
    return;
  const auto subject = must(tokenizer::load(*folder));
  check_cases(*subject, data("smollm2/expected.json"));
  check_cases(*restored(*folder), data("smollm2/expected.json"));
  CHECK(subject->vocab_size() == 49152);
  CHECK(subject->find("<|im_end|>") == 2);
  // The vocabulary lacks this byte, and has no unknown token.
  CHECK(must(subject->encode(repeat("\x04", 5000), false, 1)).empty());
}

TEST_CASE("each family's ids and text equal those of tokenizers") {
  for (const std::string family : tokenizer_families) {
    CAPTURE(family);
    check_cases(*small_tokenizer(family), data(family + "/expected.json"));
    check_cases(*restored(tokenizer_data(family)), data(family + "/expected.json"));
  }
}

TEST_CASE("each option of each component gives the ids and text of tokenizers") {
  for (const auto& variant : data("variants.json")) {
    CAPTURE(dump_json(variant["patch"]));
    check_cases(*must(load_patched(variant["family"], variant["patch"])), variant["cases"]);
  }
}

TEST_CASE("a stale or damaged snapshot of a tokenizer is rebuilt, with one log line") {
  const scratch_folder folder;
  const snapshot_store store{true, folder.path() / "snapshots"};
  folder.write("tokenizer.json", data_text("gpt2/tokenizer.json"));
  const auto first = must(tokenizer::load(folder.path(), store));
  const captured_log log;

  folder.write("tokenizer.json", data_text("llama2/tokenizer.json"));
  check_cases(*must(tokenizer::load(folder.path(), store)), data("llama2/expected.json"));
  check_cases(*first, data("gpt2/expected.json"));
  CHECK(log.count("stale") == 1);

  std::fstream(std::filesystem::directory_iterator(store.folder())->path()).seekp(5000) << "damage";
  for (int round = 0; round < 2; ++round)
    check_cases(*must(tokenizer::load(folder.path(), store)), data("llama2/expected.json"));
  CHECK(log.count("damaged") == 1);
  CHECK(log.lines().size() == 2);

  folder.write("tokenizer.json", "[]");
  CHECK(fails_with(tokenizer::load(folder.path(), store).status(), "tokenizer.json: model is missing"));
}

// If this fails, snapshots that users have would be misread: raise the version in tokenizer.cpp, then update both here.
TEST_CASE("a tokenizer's tables change only with the version of their snapshot") {
  const scratch_folder scratch;
  const snapshot_store store{true, scratch.path()};
  std::uint64_t sum = 0;
  for (const auto* family : tokenizer_families) {
    must(tokenizer::load(tokenizer_data(family), store));
    const auto file = tokenizer_data(family) / "tokenizer.json";
    const snapshot_id id{
        .kind = "tokenizer", .version = 2, .name = file.lexically_normal(), .key = must(file_identity(file))};
    sum += must(store.open(id)).payload_checksum;
  }
  CHECK(sum == 5570630848419318684U);
}

TEST_CASE("a rendered chat encoded without special tokens has one BOS") {
  for (const auto& [family, bos] : {std::pair{"llama2", "<s>"}, {"mistral", "<s>"}, {"llama3", "<|begin_of_text|>"}}) {
    const auto subject = small_tokenizer(family);
    const auto chat = std::string{bos} + "Hello";
    CHECK(std::ranges::count(must(subject->encode(chat, false)), subject->find(bos)) == 1);
    CHECK(std::ranges::count(must(subject->encode(chat, true)), subject->find(bos)) == 2);
  }
}

TEST_CASE("random text survives the round trip, and the limit on tokens is exact") {
  std::mt19937 random{1};
  for (const std::string family : tokenizer_families) {
    const auto subject = small_tokenizer(family);
    for (int round = 0; round < 200; ++round) {
      const auto text = "x" + random_join(random, text_parts, 40);
      INFO(family << ": " << text);
      const auto ids = must(subject->encode(text, true));
      CHECK(subject->decode(ids, true) == text);
      CHECK(must(subject->encode(text, true, ids.size())) == ids);
      CHECK(absl::IsOutOfRange(subject->encode(text, true, ids.size() - 1).status()));
    }
  }
}

TEST_CASE("long runs of one character are encoded whole, or refused by the limit") {
  for (const auto* family : {"llama2", "qwen", "mistral_nemo"}) {
    const auto subject = small_tokenizer(family);
    for (const auto* part : {" ", "a", "A", "\n", "=", "\xCC\x81"}) {
      const auto text = "1" + repeat(part, 100'000);
      const auto ids = must(subject->encode(text, false));
      CHECK((subject->decode(ids, false) == text));
      CHECK(subject->encode(text, false, ids.size()).ok());
      CHECK(fails_with(subject->encode(text, false, 100).status(), "limit of 100 tokens"));
    }
  }
}

TEST_CASE("a long text that gives few tokens is not refused for its length") {
  const auto spaces = repeat(" ", 5000);
  for (const auto& variant : data("variants.json")) {
    CAPTURE(dump_json(variant["patch"]));
    const auto subject = must(load_patched(variant["family"], variant["patch"]));
    for (const auto& text : {spaces + "<s>", "the" + spaces, repeat("-", 5000), repeat("☃", 5000)})
      CHECK(subject->encode(text, false, must(subject->encode(text, false)).size()).ok());
  }
}

TEST_CASE("a long run of marks is put in canonical order") {
  const auto subject = small_tokenizer("qwen");
  const auto ids = must(subject->encode("1" + repeat("\u0301\u0323", 100'000), false));
  CHECK((subject->decode(ids, false) == "1" + repeat("\u0323", 100'000) + repeat("\u0301", 100'000)));
}

TEST_CASE("text that is not UTF-8 is refused with its position") {
  CHECK(fails_with(small_tokenizer("gpt2")->encode("ab\xFF", false).status(), "not valid UTF-8 (at byte 2)"));
  CHECK(absl::IsInvalidArgument(tokenizer::bytes()->encode("\xED\xA0\x80", false).status()));
}

TEST_CASE("tokens are found by spelling, and unknown ids stand for nothing") {
  const auto subject = small_tokenizer("llama2");
  CHECK(subject->token_bytes(subject->find("▁").value_or(-1)) == " ");
  CHECK(subject->token_bytes(subject->find("<0xE4>").value_or(-1)) == "\xE4");
  CHECK(subject->find("</s>") == 2);
  CHECK(subject->is_special(2));
  CHECK_FALSE(subject->is_special(3));
  CHECK_FALSE(subject->find("no such token"));
  for (const token_id id : {-1, static_cast<token_id>(subject->vocab_size())}) {
    CHECK(subject->token_bytes(id).empty());
    CHECK_FALSE(subject->is_special(id));
    CHECK(subject->decode(id_list{id}, false).empty());
  }
}

TEST_CASE("the byte tokenizer has one id for each byte") {
  const auto subject = tokenizer::bytes();
  CHECK(subject->vocab_size() == 256);
  CHECK(must(subject->encode(" é<0x41>", true)) == id_list{32, 0xC3, 0xA9, '<', '0', 'x', '4', '1', '>'});
  for (token_id id = 0; id < 256; ++id)
    CHECK(subject->token_bytes(id) == std::string(1, static_cast<char>(id)));
}

TEST_CASE("threads share a tokenizer") {
  const auto subject = small_tokenizer("deepseek_v3");
  const auto text = data_text("texts.json");
  std::array<absl::StatusOr<id_list>, 4> results;
  {
    std::vector<std::jthread> threads;
    threads.reserve(results.size());
    for (auto& result : results)
      threads.emplace_back([&] { result = subject->encode(text, true); });
  }
  for (const auto& result : results)
    CHECK(must(result) == must(subject->encode(text, true)));
}

TEST_CASE("a file loads with a BOM, CRLF, no model type and its merges first") {
  const auto subject =
      must(load_text("\xEF\xBB\xBF{\r\n"
                     R"("model": {"merges": ["a b"], "vocab": {"ab": 7, "b": 1, "a": 0}})"
                     "\r\n\r\n}\r\n"));
  CHECK(must(subject->encode("aab", true)) == id_list{0, 7});
  CHECK(subject->vocab_size() == 8);
}

TEST_CASE("what is not supported is refused by name") {
  CHECK(fails_with(refusal_of(R"({"model": {"type": "WordLevel"}})"), "model is of type WordLevel"));
  CHECK(fails_with(refusal_of(R"({"model": {"type": "Unigram", "vocab": [["a", -1.5]]}})"), "Unigram"));
  CHECK(fails_with(refusal_of(R"({"model": {"dropout": 0.1}})"), "model.dropout"));
  CHECK(fails_with(refusal_of(R"({"model": {"end_of_word_suffix": "</w>"}})"), "model.end_of_word_suffix"));
  CHECK(fails_with(refusal_of(R"({"normalizer": {"normalizers": [{"type": "NFC"}, {"type": "Precompiled"}]}})"),
                   "tokenizer.json: normalizer.normalizers[1] is of type Precompiled, which is not supported"));
  CHECK(fails_with(refusal_of(R"({"pre_tokenizer": {"type": "UnicodeScripts"}})"), "UnicodeScripts"));
  CHECK(fails_with(refusal_of(R"({"post_processor": {"type": "OtherProcessing"}})"), "OtherProcessing"));
  CHECK(fails_with(refusal_of(R"({"decoder": {"type": "CTC"}})"), "CTC"));
  CHECK(fails_with(refusal_of(R"({"decoder": {"decoders": [{"type": "Fuse"}, {"type": "ByteFallback"}]}})"),
                   "ByteFallback after Fuse"));
  for (const auto* regex : {R"(\h)", "[a[b]]", "[a&&b]", "a{1,2}+", "(?m).", R"(\pL)", R"(a\K)"})
    CHECK(fails_with(load_patched("llama2", split_patch(regex)).status(), "in a regular expression is not supported"));
}

TEST_CASE("a damaged file gets its cause") {
  CHECK(absl::IsNotFound(tokenizer::load(scratch_folder{}.path()).status()));
  CHECK(fails_with(load_text(data_text("qwen/tokenizer.json").substr(0, 3000)).status(), "not valid JSON"));
  CHECK(fails_with(load_text("[]").status(), "model is missing"));
  CHECK(fails_with(load_text(std::string(1000, '[')).status(), "limit of 64 levels"));
  CHECK(fails_with(refusal_of(R"({"model": {"vocab": {"x": 4000000000}}})"), "an id below"));
  CHECK(fails_with(refusal_of(R"({"model": {"merges": [["a", "b", "c"]]}})"), "pairs of tokens"));
  CHECK(fails_with(refusal_of(R"({"model": {"merges": ["a nothing"]}})"), "model.merges[0] needs a token"));
  CHECK(fails_with(refusal_of(R"({"model": {"fuse_unk": "yes"}})"), "model.fuse_unk must be true or false"));
  CHECK(fails_with(refusal_of(R"({"post_processor": {"special_tokens": {"<s>": {"ids": [9999]}}}})"),
                   "not in the vocabulary"));
  CHECK(fails_with(load_patched("llama2", split_patch("(a")).status(), "does not compile"));
}

TEST_CASE("a file with any one setting spoiled is refused or still works") {
  auto document = data("mistral/tokenizer.json");
  document["model"]["vocab"] = {{"<unk>", 0}, {"a", 1}, {"aa", 2}};
  document["model"]["merges"] = json::array({json::array({"a", "a"})});
  const auto leaves = document.flatten();
  for (const auto& [path, original] : leaves.items()) {
    for (const auto& value : {json{}, json(-1), json(""), json::array()}) {
      auto spoiled = document;
      spoiled[json::json_pointer{path}] = value;
      CAPTURE(dump_json(spoiled));
      const auto subject = load_text(dump_json(spoiled));
      CHECK((subject.ok() ? (*subject)->encode("<s> aaa é", true).ok() : absl::IsInvalidArgument(subject.status())));
    }
  }
}

TEST_CASE("a regular expression that runs away is an error") {
  const auto subject = must(load_patched("llama2", split_patch("(a|aa)+$")));
  CHECK(fails_with(subject->encode(repeat("a", 80) + "b", false).status(), "gave up"));
}

}  // namespace dynamo::test
