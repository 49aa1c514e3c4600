#include "base/log.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <random>

#include "base/json.hpp"
#include "base/unique_fd.hpp"
#include "support/captured_log.hpp"
#include "support/environment.hpp"

namespace dynamo::test {

TEST_CASE("as text, fields follow the message, in quotes unless they are one word") {
  const captured_log log{log_format::text};
  log_event(spdlog::level::warn, "it {} happened",
            {{"id", std::string{"a-1"}}, {"why", "b=\"c\"\n"}, {"none", ""}, {"n", -3}, {"ms", 1.5}, {"ok", true}});
  log_event(spdlog::level::debug, "too fine", {});
  REQUIRE(log.lines().size() == 1);
  CHECK(log.lines()[0].substr(13) == R"(warning it {} happened id=a-1 why="b=\"c\"\n" none="" n=-3 ms=1.5 ok=true)"
                                     "\n");
}

TEST_CASE("as JSON, events and plain lines are one object each") {
  const captured_log log;
  log_event(spdlog::level::info, "ended", {{"pid", UINT64_MAX}, {"why", "é"}, {"ms", NAN}, {"ok", false}});
  spdlog::error("a \"{}\"\nline", "plain");
  const auto event = json::parse(log.lines().at(0));
  CHECK(event.at("level") == "info");
  CHECK(event.at("pid") == ::getpid());
  CHECK(event.at("message") == "ended");
  CHECK(event.at("fields").dump() == R"({"pid":18446744073709551615,"why":"é","ms":null,"ok":false})");
  const auto plain = json::parse(log.lines().at(1));
  CHECK(plain.at("message") == "a \"plain\"\nline");
  CHECK(plain.at("fields").empty());
}

TEST_CASE("no bytes in a field can break a line") {
  std::mt19937 random{5};
  for (const auto format : {log_format::text, log_format::json_lines}) {
    const captured_log log{format};
    for (int round = 0; round < 200; ++round) {
      std::string bytes(random() % 8, ' ');
      std::ranges::generate(bytes, [&] { return static_cast<char>(random()); });
      log_event(spdlog::level::info, "m", {{"k", bytes}});
    }
    for (const auto& line : log.lines()) {
      CHECK(std::ranges::count_if(line, [](unsigned char c) { return c < ' ' || c > '~'; }) == 1);
      CHECK(json::accept(line) == (format == log_format::json_lines));
    }
  }
}

TEST_CASE("a log that nobody reads holds nothing up, and says later how much it has dropped") {
  std::array<int, 2> ends{};
  REQUIRE(::pipe2(ends.data(), O_CLOEXEC) == 0);
  const unique_fd reading{ends[0]};
  ::fcntl(reading.get(), F_SETFL, O_NONBLOCK);
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file{::fdopen(ends[1], "w"), std::fclose};
  const auto read_all = [&] {
    std::string text(1 << 20, ' ');
    text.resize(std::max<ssize_t>(::read(reading.get(), text.data(), text.size()), 0));
    return text;
  };

  const auto log = make_logger(make_log_sink(file.get()), log_format::text);
  for (int i = 0; i < 2000; ++i)
    log->info(std::string(1000, 'x'));
  const auto kept = std::ranges::count(read_all(), '\n');
  log->info("again");
  const auto rest = read_all();
  CHECK(rest.find(fmt::format("warning {} lines were dropped", 2000 - kept)) != std::string::npos);
  CHECK(rest.ends_with("info again\n"));
}

}  // namespace dynamo::test
