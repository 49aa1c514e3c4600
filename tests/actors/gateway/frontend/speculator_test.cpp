#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>
#include <thread>

#include "actors/gateway/scripted_dispatcher.hpp"

namespace dynamo::test {
namespace {

using namespace std::chrono_literals;

constexpr const char* tagged = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}<assistant>";

text_request chat_of(const std::vector<std::pair<std::string, std::string>>& turns) {
  auto messages = json::array();
  for (const auto& [role, content] : turns)
    messages.push_back({{"role", role}, {"content", content}});
  chat_prompt chat{.messages = std::make_shared<const json>(std::move(messages))};
  chat.variables = std::make_shared<const json>(json{{"bos_token", "<s>"}, {"eos_token", "</s>"}});
  return {.input = chat, .speculative_prefill = true};
}

std::string bytes_of(const pb::Sequence& sequence) {
  return {sequence.prompt().begin(), sequence.prompt().end()};
}

bool begins_with(const pb::Sequence& whole, const pb::Sequence& part) {
  return whole.prompt_size() >= part.prompt_size() &&
         std::equal(part.prompt().begin(), part.prompt().end(), whole.prompt().begin());
}

/// A gateway with a stage, whose tokens are bytes unless it has a folder.
struct agent_rig {
  explicit agent_rig(const std::string& chat_source, unsigned block_size = 1,
                     const std::filesystem::path& folder = {}) {
    auto spec = one_model_graph();
    spec.mutable_models(0)->set_chat_template(chat_source);
    spec.mutable_models(0)->set_folder(folder);
    spec.mutable_nodes(2)->mutable_worker()->set_block_size(block_size);
    add_node(spec, "gateway", "guard", pb::STAGE);
    frontends = frontends_of(spec, graph);
  }

  /// Returns the number of its first sequence.
  std::size_t begin(const text_request& what) {
    const auto number = graph.submitted();
    handle = must(frontends->all()[0]->submit(what, [](const text_event&) {}));
    return number;
  }

  /// The worker 1 generates `reply`.
  std::size_t converse(const text_request& what, std::string_view reply, replica_id prefill_worker = 1) {
    const auto number = begin(what);
    auto update = tokens_of(reply, pb::LENGTH);
    update.mutable_prefill()->set_decode_worker(1);
    update.mutable_prefill()->set_prefill_worker(prefill_worker);
    graph.send(number, update);
    return number;
  }

  /// The deadline only keeps a failing test from hanging.
  bool comes_to_count(std::string_view outcome, int count) const {
    const auto line =
        fmt::format("speculative_prefills_total{{model=\"org/tiny\",outcome=\"{}\"}} {}\n", outcome, count);
    for (const auto deadline = std::chrono::steady_clock::now() + 30s; std::chrono::steady_clock::now() < deadline;
         std::this_thread::sleep_for(1ms))
      if (frontends->scrape().find(line) != std::string::npos)
        return true;
    return false;
  }

  scripted_dispatcher graph;
  std::shared_ptr<const frontend_set> frontends;
  request_handle handle;
};

/// The speculation after a first turn, which must begin every second one.
pb::Sequence checked_speculation(agent_rig& rig, const std::string& reply, const std::string& as_seen) {
  const auto guess = rig.graph.sequence(rig.converse(chat_of({{"system", "Be brief."}, {"user", "Hi"}}), reply, 2) + 1);
  for (const auto* next : {"a", "b", " b", "\n\nb", "", "0", "é"}) {
    const auto second = chat_of({{"system", "Be brief."}, {"user", "Hi"}, {"assistant", as_seen}, {"user", next}});
    CHECK(begins_with(rig.graph.sequence(rig.begin(second)), guess));
  }
  return guess;
}

}  // namespace

TEST_CASE("a finished chat is followed by one idle sequence for its next turn, which is no request") {
  agent_rig rig{tagged};
  auto what = chat_of({{"user", "Hi"}});
  what.origin.id = "r1";
  what.n = 2;
  what.stop = {"!"};
  what.top_logprobs = 3;
  what.cache_salt = "tenant";
  what.decode_worker = 7;
  what.hints.set_priority(3);
  what.hints.set_expected_output(100);
  what.hints.set_pin_ms(9'000'000);
  rig.converse(what, "Hello! cut");
  CHECK(rig.graph.submitted() == 2);
  rig.graph.send(1, tokens_of("Other", pb::LENGTH));

  const auto& guess = rig.graph.sequence(2);
  CHECK(bytes_of(guess) == "<user>Hi</><assistant>Hello</><user>");
  CHECK(guess.text().prompt() == bytes_of(guess));
  CHECK(guess.request_id() == "r1/speculative");
  CHECK(guess.model() == "key of org/tiny");
  CHECK(guess.cache_salt() == "tenant");
  CHECK(guess.pinned_decode_worker() == 7);
  CHECK(guess.stop().max_tokens() == 1);
  CHECK_FALSE(guess.sampling().has_top_logprobs());
  const auto& hints = guess.hints();
  CHECK((hints.idle() && hints.priority() == 3 && hints.expected_output() == 0 && hints.pin_ms() == 3'600'000));

  rig.graph.send(2, tokens_of("x", pb::LENGTH));
  CHECK(rig.comes_to_count("completed", 1));
  const auto scrape = rig.frontends->scrape();
  for (const auto* line : {"output_tokens_total{model=\"org/tiny\"} 11\n", "error_type=\"\"} 1\n"})
    CHECK(scrape.find(line) != std::string::npos);
}

TEST_CASE("only a chat that asks for it and ends well is followed by a speculation") {
  agent_rig rig{tagged};
  auto unasked = chat_of({{"user", "unasked"}});
  unasked.speculative_prefill = false;
  rig.converse(unasked, "a");
  rig.converse({.input = std::vector<raw_prompt>{"raw"}, .speculative_prefill = true}, "a");
  rig.graph.send(rig.begin(chat_of({{"user", "failed"}})), failure_of(absl::StatusCode::kUnavailable, "died"));
  const auto left = rig.begin(chat_of({{"user", "left"}}));
  rig.handle.cancel();
  rig.graph.send(left, tokens_of("a", pb::LENGTH));
  rig.converse(chat_of({{"user", "good"}}), "a");
  CHECK(bytes_of(rig.graph.sequence(5)).starts_with("<user>good"));  // They are submitted in order.
}

TEST_CASE("a speculation must bring a block that is not yet where the next turn looks, or not pinned") {
  agent_rig rig{tagged, 32};
  auto what = chat_of({{"user", "Hi"}});  // 22 tokens, and the next turn adds 9 to the reply.
  rig.converse(what, std::string(11, 'x'));
  CHECK(rig.comes_to_count("no_gain", 1));
  CHECK(rig.graph.sequence(rig.converse(what, std::string(10, 'x')) + 1).prompt_size() == 41);
  CHECK(rig.graph.sequence(rig.converse(what, std::string(11, 'x'), /*prefill_worker=*/2) + 1).prompt_size() == 42);
  what.hints.set_pin_ms(1000);
  CHECK(rig.graph.sequence(rig.converse(what, std::string(11, 'x')) + 1).prompt_size() == 42);
}

TEST_CASE("a speculation that cannot be made or served is counted by its cause") {
  agent_rig rig{std::string{"{{ raise_exception('no') if messages[-1].role == 'user' and messages|length > 3 }}"} +
                tagged};
  rig.converse(chat_of({{"user", "1"}, {"assistant", "2"}, {"user", "3"}}), "4");
  CHECK(rig.comes_to_count("refused", 1));

  rig.converse(chat_of({{"user", std::string((1 << 20) - 25, 'x')}}), "a");
  CHECK(rig.comes_to_count("too_long", 1));
  const json padded{{"role", "user"}, {"content", "Hi"}, {"unread", std::string(1 << 20, 'x')}};
  rig.converse({.input = chat_prompt{std::make_shared<const json>(json::array({padded}))}, .speculative_prefill = true},
               "a");
  CHECK(rig.comes_to_count("too_long", 2));
  CHECK(rig.graph.submitted() == 3);

  for (const auto& [code, outcome] : {std::pair{absl::StatusCode::kResourceExhausted, "overload"},
                                      {absl::StatusCode::kDeadlineExceeded, "expired"},
                                      {absl::StatusCode::kUnavailable, "dropped"}}) {
    rig.graph.send(rig.converse(chat_of({{"user", "Hi"}}), "a") + 1, failure_of(code, ""));
    CHECK(rig.comes_to_count(outcome, 1));
  }
}

TEST_CASE("a speculation follows a template that rewrites earlier turns and must end with the user") {
  agent_rig rig{
      "{{ raise_exception('no') if messages[-1].role != 'user' }}{% for m in messages %}"
      "{{ '[last]' if loop.last }}{{ m.content.split('</think>')[-1] }};{% endfor %}"};
  const std::string reply = "<think>Hm.</think>Hello";
  CHECK(bytes_of(checked_speculation(rig, reply, reply)) == "Be brief.;Hi;Hello;[last]");
}

TEST_CASE("a speculation begins the next turn under the templates of real models") {
  const auto folder = shared_path("data/chat-templates");
  if (!folder)
    return;
  for (const auto& file : std::filesystem::directory_iterator{*folder}) {
    const auto model = file.path().stem().string();
    if (model.starts_with("google-gemma-2"))  // It takes no system message.
      continue;
    INFO(model);
    std::ostringstream source;
    source << std::ifstream{file.path()}.rdbuf();
    agent_rig rig{source.str()};
    const std::string reply = "<think>\nHm.\n</think>\n\nGood day.";
    CHECK(bytes_of(checked_speculation(rig, reply, reply)).find("Good day.") != std::string::npos);
  }
}

TEST_CASE("a speculation leaves out a token that the next message could become part of") {
  const auto folder = real_model();
  if (!folder)
    return;
  agent_rig rig{"", 1, *folder};
  // Its token 33 is "1".
  const auto guess = checked_speculation(rig, "\x21", "1");
  CHECK(guess.text().prompt().ends_with("1<|im_end|>\n<|im_start|>user\n"));
}

}  // namespace dynamo::test
