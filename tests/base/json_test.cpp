#include "base/json.hpp"

#include <nlohmann/json.hpp>

#include "base/files.hpp"
#include "support/environment.hpp"

namespace dynamo::test {

TEST_CASE("parsed JSON equals the library's, with its keys in order") {
  for (const auto* text : {R"({"b":1,"a":[{},[],{"x":null,"y":[1.5,-2,true]}],"b":{"c":"é"}})", "[]", "7", R"("")"})
    CHECK(dump_json(must(parse_json(text))) == json::parse(text).dump());
}

TEST_CASE("bad JSON is refused without being quoted") {
  for (const auto* text : {"", "{\"secret\":", "[1] 2", "\"\xff\"", "1e999", "\"secret\\q\"", "secret"}) {
    const auto status = parse_json(text).status();
    CHECK(fails_with(status, "not valid JSON"));
    CHECK(message_of(status).find("secret") == std::string::npos);
  }
  CHECK(fails_with(parse_json(R"("\ud83d")").status(), "surrogate"));
  CHECK(parse_json("[[[]]]", 3).ok());
  CHECK(fails_with(parse_json("[[[[]]]]", 3).status(), "limit of 3"));
}

TEST_CASE("bytes that are not UTF-8 are written as U+FFFD") {
  CHECK(dump_json("a\xff") == "\"a\xEF\xBF\xBD\"");
}

TEST_CASE("text files lose their byte order mark and keep to their limit") {
  const scratch_folder folder;
  CHECK(must(read_text_file(folder.write("a", "\xEF\xBB\xBFhi"), 100)) == "hi");
  CHECK(fails_with(read_text_file(folder.write("b", "\xFF\xFEh"), 100).status(), "UTF-16"));
  CHECK(fails_with(read_text_file(folder.write("c", std::string(2000, 'x')), 1024).status(), "limit of 1KiB"));
  CHECK(absl::IsNotFound(read_text_file(folder.path() / "none", 100).status()));
  CHECK(fails_with(read_text_file(folder.path(), 100).status(), "directory"));
}

}  // namespace dynamo::test
