#include "graph/cli/batch_file.hpp"

#include "base/files.hpp"
#include "support/environment.hpp"

namespace dynamo::test {

TEST_CASE("a batch file may have a BOM, CRLF and blank lines") {
  const scratch_folder folder;
  const auto entries =
      must(cli::read_batch(folder.write("a", "\xEF\xBB\xBF{\"text\":\"a\\r\\nb\"}\r\n\r\n \t\n{\"text\":\"é\"}")));
  REQUIRE(entries.size() == 2);
  CHECK(entries[0].text == "a\r\nb");
  CHECK(entries[1].text == "é");
}

TEST_CASE("a bad batch entry gets its line") {
  const scratch_folder folder;
  const auto problem = [&](const std::string& line) {
    return cli::read_batch(folder.write("b", "{\"text\":\"a\"}\r\n\r\n" + line)).status();
  };
  CHECK(fails_with(problem("{\"text\":"), "b:3: not valid JSON"));
  CHECK(fails_with(problem("[1]"), "b:3: each line must be one JSON object"));
  CHECK(fails_with(problem("{}"), "b:3: the entry has no 'text'"));
  CHECK(fails_with(problem(R"({"prompt":"a"})"), "b:3: the entry has 'prompt' but no 'text'"));
  CHECK(fails_with(problem(R"({"text":1})"), "b:3: 'text' must be a string, not number"));
  CHECK(fails_with(problem("{\"text\":\"caf\xE9\"}"), "b:3: the line is not UTF-8"));
  CHECK(fails_with(cli::read_batch(folder.write("c", "\n")).status(), "no entries"));
}

TEST_CASE("a result keeps the entry's own fields and replaces an older result") {
  const cli::batch_entry entry{"a", R"({"id":9007199254740993,"error":"old","text":"a","response":"old"})"};
  const cli::answer finished{.text = "b\n",
                             .usage = {.prompt_tokens = 1, .completion_tokens = 2},
                             .finish = finish_reason::length,
                             .elapsed = std::chrono::milliseconds{3}};
  CHECK(cli::result_line(entry, finished) ==
        R"({"id":9007199254740993,"text":"a","response":"b\n","tokens_in":1,"tokens_out":2,"elapsed_ms":3,)"
        "\"finish_reason\":\"length\"}\n");
  CHECK(cli::result_line(entry, {.error = "no"}) == "{\"id\":9007199254740993,\"text\":\"a\",\"error\":\"no\"}\n");
}

TEST_CASE("an entry's own fields are copied digit for digit") {
  const std::string fields = R"({"id": 12345678901234567890123, "x": [0.10, {"error": "},\"\\"}], "text": "a")";
  CHECK(cli::result_line({"a", " " + fields + "} "}, {.error = "no"}) == fields + ",\"error\":\"no\"}\n");
}

TEST_CASE("the output is never the input") {
  const scratch_folder folder;
  const auto input = folder.write("in.jsonl", "x");
  CHECK(must(cli::choose_output(input, std::nullopt)) == folder.path() / "output.jsonl");
  std::filesystem::create_symlink(input, folder.path() / "link");
  CHECK(fails_with(cli::choose_output(input, folder.path() / "link").status(), "would overwrite the input"));
  CHECK(fails_with(cli::choose_output(folder.write("output.jsonl", "x"), std::nullopt).status(), "--output"));
  CHECK(fails_with(cli::choose_output(input, folder.path()).status(), "is a folder"));
  CHECK(fails_with(cli::choose_output(input, folder.path() / "no/such").status(), "cannot write"));
}

TEST_CASE("results reach the file in order as soon as they can, and earlier outputs survive") {
  const scratch_folder folder;
  folder.write("output.1.jsonl", "first");
  const auto path = folder.write("output.jsonl", "second");
  const auto content = [&](const char* name) { return must(read_text_file(folder.path() / name, 100)); };
  auto output = must(cli::batch_output::create(path));
  CHECK(output.earlier() == folder.path() / "output.2.jsonl");
  CHECK(content("output.1.jsonl") == "first");
  CHECK(content("output.2.jsonl") == "second");
  CHECK(output.add(0, "a").ok());
  CHECK(output.add(2, "c").ok());
  CHECK(content("output.jsonl") == "a");
  CHECK(output.add(1, "b").ok());
  CHECK(content("output.jsonl") == "abc");
}

}  // namespace dynamo::test
