#include <absl/strings/escaping.h>
#include <malloc.h>
#include <spdlog/spdlog.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/json.hpp"
#include "dynamo/dynamo.hpp"
#include "support/environment.hpp"

namespace dynamo::test {
namespace {

using namespace std::chrono_literals;

graph one_model() {
  return graph{}
      .node("gateway", "gateway", {{"http", "false"}})
      .node("router", "router")
      .node("decode", "decode", {{"engine", "echo"}, {"kv_cache", "1MiB"}})
      .edge("gateway -> router -> decode");
}

graph two_models(const std::string& name) {
  return one_model()
      .node(name, "decode", {{"engine", "sim"}, {"served_name", name}, {"sim_step", "0s"}, {"kv_cache", "1MiB"}})
      .edge("router -> " + name);
}

std::string answer(server& running, const std::string& model) {
  std::string text;
  for (auto reply = running.generate({.prompt = "Hello", .max_tokens = 5, .model = model});
       const auto piece = reply.next();)
    text += piece->text;
  return text;
}

std::optional<error_kind> failure_of(const std::function<void()>& action) {
  try {
    action();
    return std::nullopt;
  } catch (const error& failure) {
    return failure.kind();
  }
}

std::size_t count_ready(const server& running) {
  const auto status = running.status();
  std::size_t count = 0;
  for (auto at = status.find(R"("ready")"); at != std::string::npos; at = status.find(R"("ready")", at + 1))
    ++count;
  return count;
}

/// The deadline only keeps a failing test from hanging.
bool eventually(const std::function<bool()>& condition) {
  for (const auto deadline = std::chrono::steady_clock::now() + 60s; !condition(); std::this_thread::sleep_for(5ms))
    if (std::chrono::steady_clock::now() > deadline)
      return false;
  return true;
}

std::ptrdiff_t count_entries(const char* folder) {
  return std::distance(std::filesystem::directory_iterator{folder}, {});
}

class quiet_log {
public:
  quiet_log() {
    const server first{one_model()};  // It sets the log up.
    level_ = spdlog::get_level();
    spdlog::set_level(spdlog::level::warn);
  }
  quiet_log(const quiet_log&) = delete;
  quiet_log& operator=(const quiet_log&) = delete;
  ~quiet_log() { spdlog::set_level(level_); }

private:
  spdlog::level::level_enum level_;
};

}  // namespace

TEST_CASE_FIXTURE(quiet_log, "a request with hints learns how much of its prompt is pinned") {
  server running{one_model()};
  for (const unsigned seconds : {0, 60}) {
    token_usage usage;
    auto reply = running.generate({.prompt = std::string(40, 'a'), .priority = 3, .pin_seconds = seconds});
    while (const auto piece = reply.next())
      usage = piece->usage;
    CHECK(usage.prompt_tokens >= 40);
    CHECK(usage.pinned_tokens == (seconds > 0 ? usage.prompt_tokens / 16 * 16 : 0));
  }
}

TEST_CASE_FIXTURE(quiet_log, "a server is scaled and reloaded, and says what kind of mistake it refuses") {
  server running{one_model()};
  running.scale("decode", 3);
  CHECK(eventually([&] { return count_ready(running) == 5; }));
  CHECK(failure_of([&] { running.scale("nowhere", 1); }) == error_kind::bad_request);
  CHECK(failure_of([&] { running.scale("gateway", 2); }) == error_kind::bad_request);
  CHECK(failure_of([&] { answer(running, "other"); }) == error_kind::bad_request);

  CHECK(failure_of([&] { running.reload(graph{}); }) == error_kind::bad_graph);
  CHECK(failure_of([&] { running.reload(one_model().set("gateway", "http", "true")); }) == error_kind::bad_graph);
  CHECK(failure_of([&] { running.reload(two_models("other").set("other", "kv_cache", "1KiB")); }) ==
        error_kind::failed);
  running.reload(two_models("other"));
  CHECK(count_ready(running) == 6);
  CHECK(answer(running, "") == "Hello");
  CHECK(answer(running, "other") != "Hello");

  running.stop();
  CHECK(failure_of([&] { running.reload(one_model()); }) == error_kind::unavailable);
  CHECK(failure_of([&] { running.scale("decode", 1); }) == error_kind::unavailable);
  CHECK(failure_of([&] { answer(running, ""); }) == error_kind::unavailable);
}

TEST_CASE_FIXTURE(quiet_log, "a host refuses to run a node that the graph lacks") {
  CHECK(failure_of([] { const server host{one_model(), {.only = {"nowhere"}}}; }) == error_kind::bad_graph);
}

TEST_CASE_FIXTURE(quiet_log, "a thousand workers start in one process") {
  server running{two_models("many").set("many", "replicas", "1000")};
  CHECK(count_ready(running) == 1003);
  CHECK(answer(running, "many").size() == 5);
}

TEST_CASE_FIXTURE(quiet_log, "a model that comes and goes a thousand times leaves no thread, descriptor or memory") {
  server running{one_model()};
  int round = 0;
  const auto churn = [&](int rounds) {
    for (const int last = round + rounds; round < last; ++round) {
      const auto name = "model" + std::to_string(round);
      // A timer holds its ended actor until it is due, and the watchdog's would be seconds away.
      running.reload(two_models(name).set(name, "step_timeout", "1s"));
      REQUIRE(answer(running, name).size() == 5);
      running.reload(one_model());
    }
  };
  churn(100);
  const auto threads = count_entries("/proc/self/task");
  const auto descriptors = count_entries("/proc/self/fd");
  const auto heap = ::mallinfo2().uordblks;
  churn(1000);
  CHECK(eventually([&] { return count_entries("/proc/self/task") <= threads; }));
  CHECK(eventually([&] { return count_entries("/proc/self/fd") <= descriptors; }));
  // The bounded records of departed workers are still filling. Under ASan this counts nothing, and its leak check does.
  CHECK(eventually([&] { return ::mallinfo2().uordblks < heap + 256 * 1024; }));
  CHECK(answer(running, "") == "Hello");
}

TEST_CASE("an image goes before the text of its message, and a bad one is the request's fault") {
  const scratch_folder folder;
  const auto data = must(read_json_object(source_path("tests/data/image_prompts.json")));
  for (const auto& [name, content] : data.at("qwen3_vl_files").items())
    folder.write(name, content.dump());
  server running{one_model().model(folder.path())};
  const std::string one_pixel =
      "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg==";
  request what{.messages = {{"user", "a"}, {"user", "b"}}};
  what.images = {{.url = "data:image/png;base64," + one_pixel, .position = 0, .low_detail = true}, {}};
  REQUIRE(absl::Base64Unescape(one_pixel, &what.images[1].bytes));
  const auto echoed = [&] {
    std::string tokens;
    for (auto reply = running.generate(what); const auto piece = reply.next();)
      for (const auto id : piece->tokens)
        tokens += id < 256 ? std::string(1, static_cast<char>(id)) : id == 260 ? "#" : "";
    return tokens;
  };
  CHECK(echoed() == "user\n####a\nuser\n####b\nassistant");

  for (const image& bad : {image{}, {.bytes = "text"}, {.url = "a", .bytes = "b"}, {.url = "a", .position = 2}}) {
    what.images = {bad};
    CHECK(failure_of(echoed) == error_kind::bad_request);
  }
}

}  // namespace dynamo::test
