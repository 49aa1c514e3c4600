#include "graph/sim/trace_file.hpp"

#include <absl/strings/str_replace.h>
#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <random>
#include <set>

#include "actors/gateway/frontend/trace_recorder.hpp"
#include "base/files.hpp"
#include "base/unique_fd.hpp"
#include "support/captured_log.hpp"
#include "support/environment.hpp"

namespace dynamo::sim {
namespace {

using test::fails_with;
using test::must;
using numbers = std::vector<double>;
using ids = std::vector<std::uint64_t>;

constexpr auto azure_header = "TIMESTAMP,ContextTokens,GeneratedTokens\n";

absl::StatusOr<trace> read_as_trace(std::string_view content) {
  const test::scratch_folder folder;
  return read_trace(folder.write("trace", content));
}

std::string listed(const trace& load) {
  std::string text;
  for (const auto& request : load.requests)
    text += fmt::format("{} {} {} {};", request.arrival, request.input_tokens, request.output_tokens,
                        request.pieces.size());
  return text;
}

std::string listed(std::string_view content) {
  return listed(must(read_as_trace(content)));
}

numbers arrivals(std::initializer_list<const char*> times) {
  std::string content = azure_header;
  for (const auto* time : times)
    content += fmt::format("\"{}\",1,1\n", time);
  numbers found;
  for (const auto& request : must(read_as_trace(content)).requests)
    found.push_back(request.arrival);
  return found;
}

std::string json_line(std::string_view time, std::string_view more = "", std::string_view input = "1024") {
  return fmt::format("{{\"timestamp\": {}, \"input_length\": {}, \"output_length\": 2{}}}\n", time, input, more);
}

std::string utf16_of(std::u16string_view text, bool is_little) {
  std::string bytes;
  for (const char16_t unit : text)
    for (const bool is_low : {is_little, !is_little})
      bytes += static_cast<char>(is_low ? unit & 0xFFU : unit >> 8U);
  return bytes;
}

TEST_CASE("a trace reads the same in every encoding and with every line end") {
  // Longer than one read, so that line ends and characters fall on the edge of a buffer.
  std::string csv = azure_header;
  std::string jsonl;
  std::string expected;
  for (int line = 0; line < 2500; ++line) {
    csv += fmt::format("2023-11-16 18:{:02}:{:02}.6805900,{},2\n", line / 60, line % 60, line + 1);
    jsonl += json_line(std::to_string(1000 * line), "", std::to_string(line + 1));
    expected += fmt::format("{} {} 2 0;", static_cast<double>(line), line + 1);
  }
  for (const auto& plain : {csv, jsonl}) {
    for (const auto* end : {"\n", "\r\n", "\r", "\n \n"}) {
      const auto text = absl::StrReplaceAll(plain, {{"\n", end}});
      const std::u16string wide{text.begin(), text.end()};
      CHECK(listed("\xEF\xBB\xBF" + text.substr(0, text.find_last_not_of("\r\n ") + 1)) == expected);
      CHECK(listed(utf16_of(u"\uFEFF" + wide, true)) == expected);
      CHECK(listed(utf16_of(wide, false)) == expected);
    }
  }
  const auto named = utf16_of(
      u"\uFEFF{\"trace_version\":1,\"timestamp\":0,\"input_length\":1,\"output_length\":1,"
      u"\"model\":\"é😀\"}",
      true);
  CHECK(must(read_as_trace(named)).models == std::vector<std::string>{"é😀"});
}

TEST_CASE("a trace's CSV may be quoted, reordered, widened and separated in any usual way") {
  for (const auto* content : {
           "GeneratedTokens,Note,timestamp, Context Tokens\n5,\"a, \"\"b\"\"\nc\",0,10\n6,,1.5, 20\n",
           "#TYPE Object\n\"TIMESTAMP\",ContextTokens,\"GeneratedTokens\"\n\"0\",\"10\",\"5\"\n\"1.5\",20,\"6\"",
           "sep=;\nTIMESTAMP;ContextTokens;GeneratedTokens\n0,0;10;5\n1,5;20;6\n;;\n",
           "\tTIMESTAMP\tContextTokens\tGeneratedTokens\n0\t0\t10.0\t5.0\n1\t1.5\t2e1\t6.0\n",
           "TIMESTAMP,ContextTokens,GeneratedTokens\n1.5,20,6,\nTIMESTAMP,ContextTokens,GeneratedTokens\n0,10,5\n",
           "Requests of Monday,,\n,,\nTIMESTAMP,ContextTokens,GeneratedTokens\n0,10,5\n1.5,20,6\n",
           "timestamp,input_length,output_length\n0,10,5\n1500,20,6\n",
       }) {
    CAPTURE(content);
    CHECK(listed(content) == "0 10 5 0;1.5 20 6 0;");
  }
  const auto load = must(read_as_trace("timestamp,input_length,output_length,hash_ids\n0,1024,5,\"[7, 8]\"\n"));
  CHECK(load.requests[0].pieces == ids{7, 8});
}

TEST_CASE("a trace's times may be written in any usual way") {
  const numbers expected{0, 1.5};
  CHECK(arrivals({"2023-12-31 23:59:59.2500000", "2024-01-01 00:00:00.75"}) == expected);
  CHECK(arrivals({"2024-02-29T23:59:59Z", "2024-03-01T05:30:00.500000000000+05:30"}) == expected);
  CHECK(arrivals({"2024-05-10 00:00:00+00:00", "2024-05-09 16:00:01,5 -0800"}) == expected);
  CHECK(arrivals({"1/2/2024 11:59:59 PM", "1/3/2024 12:00:00.5 AM"}) == expected);
  CHECK(arrivals({"01/02/2024 23:59:59", "02/02/2024 00:00:00.5"}) == expected);
  CHECK(arrivals({"16.11.2023 18:15", "16.11.2023 18:15:01,5"}) == expected);
  CHECK(arrivals({"23:59:59", "00:00:00.5"}) == expected);
  CHECK(arrivals({"59:59.0", "00:00.5"}) == expected);
  CHECK(arrivals({"-1", "0.5"}) == expected);
  CHECK(arrivals({"1700000000.25", "1700000001.75"}) == expected);
  CHECK(arrivals({"1700000000000", "1700000001500"}) == expected);
  CHECK(arrivals({"1700000000000000001", "1700000001500000001"}) == expected);
  for (const auto& [first, second] : {std::pair{"0.25", "1500.25"},
                                      {"1.7e12", "1700000001500"},
                                      {"1700000000", "1700000001.5"},
                                      {"\"2024-01-01T00:00:00Z\"", "\"2024-01-01T00:00:01.5Z\""}})
    CHECK(listed(json_line(first) + json_line(second)) == "0 1024 2 0;1.5 1024 2 0;");
}

TEST_CASE("a trace is sorted by time, ties keep their order, and no length is zero") {
  CHECK(listed(json_line("3000", "", "0") + json_line("1000", "", "9") + json_line("1000", "", "8")) ==
        "0 9 2 0;0 8 2 0;2 1 2 0;");
}

TEST_CASE("a trace's ids stay apart whatever their size, and may be missing") {
  const auto* list =
      ", \"hash_ids\": [1, -1, 4294967297, 18446744073709551615, 1000000000000000000000000000001, "
      "1000000000000000000000000000002, \"a\", \"b\"], \"other\": {\"timestamp\": [5]}";
  const auto load =
      must(read_as_trace(json_line("0", list, "4096") + json_line("1", list, "4096") +
                         json_line("2", ", \"hash_ids\": null") + json_line("3", ", \"hash_ids\": [1.0]")));
  const auto& pieces = load.requests[0].pieces;
  CHECK(std::set(pieces.begin(), pieces.end()).size() == 8);
  CHECK(load.requests[1].pieces == pieces);
  CHECK(load.requests[2].pieces.empty());
  CHECK(load.requests[3].pieces == ids{1});
  CHECK(load.piece_tokens == 512);
}

TEST_CASE("a trace's piece size is stated, or shown by the number of ids") {
  CHECK(must(read_as_trace(json_line("0", ", \"hash_ids\": [1, 2, 3, 4]", "200"))).piece_tokens == 64);
  CHECK(must(read_as_trace(json_line("0", ", \"hash_ids\": [1]", "5000"))).piece_tokens == 512);
  const auto stated = must(read_as_trace(json_line("0", ", \"block_size\": 100, \"hash_ids\": [1, 2, 3]", "200")));
  CHECK(stated.piece_tokens == 100);
  CHECK(stated.requests[0].pieces == ids{1, 2});
}

TEST_CASE("a bad trace is refused with its line and the cause") {
  const auto good = json_line("0");
  const std::string csv = azure_header;
  for (const auto& [content, cause] : std::vector<std::pair<std::string, std::string>>{
           {good + "\r\n{\"timestamp\": 1, \"input_le", "trace:3: not valid JSON"},
           {"[" + good.substr(0, good.size() - 1) + "]", "trace:1: each line must be one JSON object"},
           {good + "{\"timestamp\": 1}", "trace:2: input_length is missing"},
           {good + json_line("1", "", "-5"), "trace:2: input_length must be a whole number from 0 to 16777216"},
           {json_line("1", "", "1e12"), "not '1e12'"},
           {json_line("1", "", "[1]"), "not '[...]'"},
           {json_line("1", ", \"hash_ids\": 5"), "hash_ids must be a list"},
           {json_line("1", ", \"hash_ids\": [[5]]"), "hash_ids must be a list"},
           {good + json_line("1700000000000"), "trace:2: the timestamp '1700000000000' makes the trace longer"},
           {json_line("1", ", \"trace_version\": 2"), "this program reads version 1"},
           {json_line("1", ", \"block_size\": 16") + json_line("1", ", \"block_size\": 32"), "16 in earlier lines"},
           {"time,in,out\n1,2,3\n", "trace:1: 'time,in,out' is neither a JSON object nor a header"},
           {"2}\n" + good, "trace:1: '2}' is neither"},
           {"TIMESTAMP,ContextTokens\n1,2\n", "has no column GeneratedTokens"},
           {csv + "1,2\n", "trace:2: GeneratedTokens is missing"},
           {csv + "1,2,300,4\n", "trace:2: the line has 4 cells, and the header 3"},
           {csv + "1,1.200,4\n", "ContextTokens must be a whole number"},
           {csv + "1,1.000,4\n", "ContextTokens must be a whole number"},
           {csv + "1,\"2,3\n4,5,6\n", "trace:2: a quote opens and never closes"},
           {csv + "nan,2,3\n", "trace:2: the timestamp 'nan' is neither"},
           {csv + "2023-02-30 00:00:00,2,3\n", "has no such date"},
           {csv + "2023-02-03 00:00:00,2,3\n5,2,3\n", "trace:3: the timestamp '5' is not of the same form"},
           {csv, "holds no requests"},
           {"", "holds no requests"},
           {"\x1F\x8B\x08", "compressed with gzip"},
           {"PK\x03\x04", "zip archive or a workbook"},
       }) {
    const auto status = read_as_trace(content).status();
    CHECK(fails_with(status, cause));
    CHECK(absl::IsInvalidArgument(status));
  }
  CHECK(fails_with(read_trace("/dev/zero").status(), "is not text"));
  CHECK(fails_with(read_trace("/").status(), "is a folder"));
}

TEST_CASE("a damaged trace is refused or read into a sound one") {
  std::mt19937 random{1};
  const std::string samples[] = {
      json_line("5", ", \"hash_ids\": [1, 2]") + json_line("7.5", ", \"trace_version\": 1, \"model\": \"m\""),
      std::string{azure_header} + "2023-11-16 18:15:46.68+01:00,374,44\n\"2023-11-16T18:15:50Z\",396,109\n"};
  constexpr std::string_view alphabet{"0123456789e-.,:;\"[]{}\r\n \0\xFF", 26};
  int accepted = 0;
  for (int round = 0; round < 2000; ++round) {
    auto text = samples[round % 2];
    for (auto edits = 1 + random() % 3; edits > 0; --edits) {
      const auto at = random() % text.size();
      const auto removed = random() % 3;
      text.replace(at, removed, 1, alphabet[random() % alphabet.size()]);
    }
    CAPTURE(text);
    const auto load = read_as_trace(text);
    REQUIRE((load.ok() || absl::IsInvalidArgument(load.status())));
    if (!load.ok())
      continue;
    ++accepted;
    CHECK(load->requests.front().arrival == 0);
    CHECK(std::ranges::is_sorted(load->requests, {}, &trace_request::arrival));
    for (const auto& request : load->requests)
      CHECK((request.input_tokens > 0 && request.output_tokens > 0 && request.arrival <= max_trace_days * 86400));
  }
  CHECK(accepted > 50);
}

TEST_CASE("the published traces are read whole") {
  const auto folder = test::shared_path("data/traces");
  if (!folder)
    return;
  const auto mooncake = must(read_trace(*folder / "mooncake_conversation.jsonl"));
  CHECK(mooncake.requests.size() == 12031);
  CHECK(mooncake.piece_tokens == 512);
  const auto azure = must(read_trace(*folder / "AzureLLMInferenceTrace_conv.csv"));
  CHECK(azure.requests.size() == 19366);
  CHECK(azure.requests[1].arrival == doctest::Approx(4.314579));
}

/// A recording in a folder of its own.
struct recording_rig {
  /// Its prompt has 40 tokens, the last `changed` of which are unlike those of the others.
  recorded_request request(int changed = 0) {
    recorded_request made{.arrival = now += std::chrono::milliseconds{250}, .model = "m", .output_tokens = 3};
    for (token_id token = 0; token < 40; ++token)
      made.prompt.push_back(token < 40 - changed ? token : -token);
    return made;
  }

  /// As one life of a gateway.
  void record(const std::vector<recorded_request>& requests) const {
    const auto recorder = must(trace_recorder::open(file));
    for (const auto& each : requests)
      recorder->add(each);
  }

  std::string text() const { return must(read_text_file(file, 1 << 20)); }

  test::scratch_folder folder;
  std::filesystem::path file = folder.path() / "trace.jsonl";
  std::chrono::system_clock::time_point now{std::chrono::seconds{1'700'000'000}};
};

TEST_CASE_FIXTURE(recording_rig, "a recording's ids match as far as model, salt and tokens do, also after a restart") {
  std::vector requests{request(), request(10), request(), request()};
  requests[1].strict_priority = 2;
  requests[1].priority = -1.5;
  requests[2].cache_salt = "tenant";
  requests[3].model = "\"\n]}";
  record(requests);
  record({request()});
  const auto load = must(read_trace(file));
  CHECK(listed(load) == "0 40 3 3;0.25 40 3 3;0.5 40 3 3;0.75 40 3 3;1 40 3 3;");
  CHECK(load.piece_tokens == 16);
  CHECK(load.models == std::vector<std::string>{"m", "\"\n]}"});
  CHECK(load.requests[3].model == 1);
  CHECK(load.requests[1].strict_priority == 2);
  CHECK(load.requests[1].priority == -1.5F);
  const auto equal_ids = [&](const trace_request& other) {
    return std::ranges::count_if(other.pieces,
                                 [&](auto id) { return std::ranges::count(load.requests[0].pieces, id); });
  };
  CHECK(equal_ids(load.requests[1]) == 1);
  CHECK(equal_ids(load.requests[2]) == 0);
  CHECK(equal_ids(load.requests[3]) == 0);
  CHECK(equal_ids(load.requests[4]) == 3);
  CHECK(text().find("tenant") == std::string::npos);

  const auto secret = file.string() + ".secret";
  using std::filesystem::perms;
  CHECK(std::filesystem::status(secret).permissions() == (perms::owner_read | perms::owner_write));
  std::filesystem::remove(secret);
  record({request()});
  CHECK(equal_ids(must(read_trace(file)).requests.back()) == 0);
}

TEST_CASE_FIXTURE(recording_rig, "a recording that is cut at any byte can be read and continued") {
  record({request(), request()});
  const auto whole = text();
  const auto first_end = whole.find('\n');
  for (std::size_t size = 0; size < whole.size(); ++size) {
    CAPTURE(size);
    folder.write("trace.jsonl", whole.substr(0, size));
    const std::size_t kept = (size >= first_end ? 1 : 0) + (size == whole.size() - 1 ? 1 : 0);
    CHECK(read_trace(file).value_or(trace{}).requests.size() == kept);
    record({request()});
    CHECK(must(read_trace(file)).requests.size() == kept + 1);
  }
}

TEST_CASE_FIXTURE(recording_rig, "a recorder leaves other files alone") {
  folder.write("trace.jsonl", "precious");
  CHECK(fails_with(trace_recorder::open(file).status(), "holds something other than a recording"));
  CHECK(text() == "precious");
  CHECK(fails_with(trace_recorder::open(folder.path() / "no/file").status(), "record_trace: cannot write"));
  CHECK(fails_with(trace_recorder::open("/dev/null").status(), "is not a regular file"));
}

TEST_CASE_FIXTURE(recording_rig, "a recorder whose disk is stuck drops what its queue cannot hold, and says so") {
  const test::captured_log log;
  auto recorder = must(trace_recorder::open(file, 1000));
  unique_fd holder{::open(file.c_str(), O_RDONLY | O_CLOEXEC)};
  REQUIRE(::flock(holder.get(), LOCK_EX) == 0);
  for (int count = 0; count < 100; ++count)
    recorder->add(request());
  holder.reset();
  recorder.reset();
  const auto kept = must(read_trace(file)).requests.size();
  CHECK(kept < 10);
  CHECK(log.count(fmt::format("\"lost_requests\":{}", 100 - kept)) == 1);
}

}  // namespace
}  // namespace dynamo::sim
