#include "actors/gateway/frontend/frontend.hpp"

#include <cmath>
#include <nlohmann/json.hpp>
#include <random>

#include "actors/gateway/frontend/text_model.hpp"
#include "actors/gateway/scripted_dispatcher.hpp"
#include "base/files.hpp"

namespace dynamo::test {
namespace {

using ids = std::vector<token_id>;

constexpr token_id bos = 256;
constexpr token_id eos = 257;
constexpr token_id end_of_turn = 258;

template <class Range>
ids ids_of(const Range& tokens) {
  return {tokens.begin(), tokens.end()};
}

/// A model with a context of 64 tokens and 264 embeddings. Its tokens are the bytes and three special ones.
class tiny_model : public scratch_folder {
public:
  explicit tiny_model(std::string_view chat_source = "{{ bos_token }}{{ messages[0].content }}") {
    auto vocab = json::object();
    for (int byte = 0; byte < 256; ++byte)
      vocab[fmt::format("<0x{:02X}>", byte)] = byte;
    write("tokenizer.json", R"({"added_tokens": [{"id": 256, "content": "<s>", "special": true},
        {"id": 257, "content": "</s>", "special": true}, {"id": 258, "content": "<eot>", "special": true}],
      "post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [256]}},
        "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
      "decoder": {"type": "ByteFallback"},
      "model": {"type": "BPE", "byte_fallback": true, "merges": [], "vocab": )" +
                                vocab.dump() + "}}");
    write("tokenizer_config.json", R"({"bos_token": "<s>", "eos_token": "<eot>"})");
    set_context(64);
    write("generation_config.json", R"({"eos_token_id": [257, 260, 261]})");
    if (!chat_source.empty())
      write("chat_template.jinja", chat_source);
  }

  void set_context(int tokens) const {
    write("config.json", fmt::format(R"({{"model_type": "llama", "architectures": ["LlamaForCausalLM"],
      "vocab_size": 264, "max_position_embeddings": {}, "num_hidden_layers": 1, "hidden_size": 8,
      "intermediate_size": 8, "num_attention_heads": 1, "eos_token_id": 257}})",
                                     tokens));
  }
};

text_request completion(raw_prompt prompt = "hi") {
  return {.input = std::vector{std::move(prompt)}};
}

text_request chat(std::string_view messages) {
  return {.input = chat_prompt{.messages = std::make_shared<const json>(json::parse(messages))}};
}

/// A frontend with stages, so that the text of a prompt can be seen, and the events of its latest request.
struct rig {
  explicit rig(const std::filesystem::path& folder = {}, const std::string& chat_source = "", bool has_stages = true) {
    auto spec = one_model_graph();
    spec.mutable_models(0)->set_folder(folder);
    spec.mutable_models(0)->set_chat_template(chat_source);
    if (has_stages)
      add_node(spec, "gateway", "guard", pb::STAGE);
    text_side = frontends_of(spec, graph)->all().front();
  }

  absl::Status submit(const text_request& what) {
    events.clear();
    DYNAMO_ASSIGN_OR_RETURN(handle,
                            text_side->submit(what, [this](text_event event) { events.push_back(std::move(event)); }));
    return absl::OkStatus();
  }

  const pb::Sequence& accept(const text_request& what) {
    const auto status = submit(what);
    REQUIRE_MESSAGE(status.ok(), message_of(status));
    return graph.last_sequence();
  }

  std::string text(std::uint32_t choice = 0) const {
    std::string joined;
    for (const auto& event : events)
      joined += event.choice == choice ? event.text : "";
    return joined;
  }

  scripted_dispatcher graph;
  std::shared_ptr<const frontend> text_side;
  std::vector<text_event> events;
  request_handle handle;
};

}  // namespace

TEST_CASE("a prompt gets one BOS, from the template or from the tokenizer") {
  const tiny_model model;
  rig front{model.path()};
  const auto& chatted = front.accept(chat(R"([{"role": "user", "content": "hi"}])"));
  CHECK(ids_of(chatted.prompt()) == ids{bos, 'h', 'i'});
  CHECK_FALSE(chatted.text().add_special_tokens());
  const auto& completed = front.accept(completion("hi"));
  CHECK(ids_of(completed.prompt()) == ids{bos, 'h', 'i'});
  CHECK(completed.text().add_special_tokens());
  CHECK(ids_of(front.accept(completion(std::vector<std::int64_t>{'h', 263})).prompt()) == ids{'h', 263});
}

TEST_CASE("the text of a prompt is sent only in a graph with stages") {
  CHECK_FALSE(rig{{}, "", false}.accept(completion()).has_text());
  CHECK(rig{}.accept(completion()).text().prompt() == "hi");
}

TEST_CASE("stop tokens are every EOS of the model and those of the request") {
  const tiny_model model;
  rig front{model.path()};
  auto request = completion();
  request.stop_token_ids = {10, 10};
  CHECK(ids_of(front.accept(request).stop().stop_tokens()) == ids{10, eos, end_of_turn, 260, 261});
  request.ignore_eos = true;
  CHECK(ids_of(front.accept(request).stop().stop_tokens()) == ids{10});
}

TEST_CASE("a request may fill the context and no more") {
  const tiny_model model;
  rig front{model.path()};
  CHECK(front.accept(completion("abc")).stop().max_tokens() == 60);
  CHECK(front.accept(completion(std::string(62, 'a'))).stop().max_tokens() == 1);
  CHECK(
      fails_with(front.submit(completion(std::string(63, 'a'))), "context length is 64 tokens, but the prompt has 64"));
  CHECK(fails_with(front.submit(completion(std::string(9999, 'a'))), "the prompt has more than 128"));

  auto request = completion("abc");
  request.max_tokens = 60;
  CHECK(front.submit(request).ok());
  request.max_tokens = 61;
  CHECK(absl::IsOutOfRange(front.submit(request)));
  CHECK(fails_with(front.submit(request), "the prompt has 4 and `max_tokens` asks for 61 more"));
  request.max_tokens = std::numeric_limits<std::int64_t>::max();
  CHECK(absl::IsOutOfRange(front.submit(request)));
}

TEST_CASE("a field out of range is refused by name, and nothing is submitted") {
  rig front;
  const std::vector<std::pair<std::string, void (*)(text_request&)>> cases{
      {"temperature", [](text_request& r) { r.temperature = std::nan(""); }},
      {"top_p", [](text_request& r) { r.top_p = 1.5; }},
      {"top_k", [](text_request& r) { r.top_k = -2; }},
      {"min_p", [](text_request& r) { r.min_p = -1; }},
      {"frequency_penalty", [](text_request& r) { r.frequency_penalty = 3; }},
      {"presence_penalty", [](text_request& r) { r.presence_penalty = -3; }},
      {"repetition_penalty", [](text_request& r) { r.repetition_penalty = 0; }},
      {"logit_bias", [](text_request& r) { r.logit_bias[256] = 1; }},
      {"logit_bias", [](text_request& r) { r.logit_bias[5] = 101; }},
      {"top_logprobs", [](text_request& r) { r.top_logprobs = 21; }},
      {"max_tokens", [](text_request& r) { r.max_tokens = 0; }},
      {"min_tokens", [](text_request& r) { r.min_tokens = *(r.max_tokens = 4) + 1; }},
      {"stop", [](text_request& r) { r.stop.assign(17, std::string(1024, 'x')); }},
      {"stop", [](text_request& r) { r.stop = {"\xff"}; }},
      {"stop_token_ids", [](text_request& r) { r.stop_token_ids = {-1}; }},
      {"cache_salt", [](text_request& r) { r.cache_salt.assign(1025, 'x'); }},
      {"n", [](text_request& r) { r.n = 0; }},
      {"n", [](text_request& r) { r.n = 9; }},
      {"prompt", [](text_request& r) { r.input = std::vector<raw_prompt>(9, "a"); }},
      {"prompt", [](text_request& r) { r.input = std::vector<raw_prompt>{}; }},
      {"prompt", [](text_request& r) { r.input = std::vector<raw_prompt>{"fine", ""}; }},
      {"prompt", [](text_request& r) { r = completion("\xff"); }},
      {"prompt", [](text_request& r) { r = completion(std::vector<std::int64_t>{1LL << 32}); }},
      {"messages", [](text_request& r) { r = {}; }},
      {"messages", [](text_request& r) { r.input = chat_prompt{std::make_shared<const json>(65'537, json())}; }},
      {"messages[0].role", [](text_request& r) { r = chat(R"([{"role": "robot", "content": "a"}])"); }},
      {"messages[0].content", [](text_request& r) { r = chat(R"([{"role": "user"}])"); }},
      {"messages[0].content[0]", [](text_request& r) { r = chat(R"([{"role": "user", "content": [7]}])"); }},
      {"messages[0].tool_calls[0].function",
       [](text_request& r) { r = chat(R"([{"role": "assistant", "tool_calls": [7]}])"); }},
  };
  for (const auto& [field, spoil] : cases) {
    auto request = completion();
    spoil(request);
    const auto status = front.submit(request);
    CHECK(fails_with(status, "`" + field + "`"));
    CHECK(field_of(status) == field);
  }
  CHECK(front.graph.submitted() == 0);
}

TEST_CASE("a seed gives each choice a seed of its own, the same every time") {
  const auto seeds_for = [](std::optional<std::uint64_t> seed) {
    rig front;
    auto request = completion();
    request.n = 3;
    request.seed = seed;
    front.accept(request);
    return std::vector{front.graph.sequence(0).sampling().seed(), front.graph.sequence(1).sampling().seed(),
                       front.graph.sequence(2).sampling().seed()};
  };
  CHECK(seeds_for(5) == seeds_for(5));
  std::set<std::uint64_t> all;
  for (const auto& seeds : {seeds_for(5), seeds_for(6), seeds_for(std::nullopt), seeds_for(std::nullopt)})
    all.insert(seeds.begin(), seeds.end());
  CHECK(all.size() == 12);
}

TEST_CASE("a model without a chat template serves completions and says why it cannot chat") {
  const tiny_model model{""};
  rig front{model.path()};
  CHECK(front.submit(completion()).ok());
  const auto status = front.submit(chat(R"([{"role": "user", "content": "a"}])"));
  CHECK(absl::IsInvalidArgument(status));
  CHECK(fails_with(status, "chat template"));

  const tiny_model broken{"{% if %}"};
  CHECK_FALSE(text_model::load(broken.path(), "").ok());
}

TEST_CASE("content parts reach the template in the form that it reads") {
  const auto request =
      chat(R"([{"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}])");
  CHECK(rig{{}, "{{ messages[0].role + ':' + messages[0].content }}"}.accept(request).text().prompt() == "system:a\nb");
  CHECK(rig{{}, "{% for m in messages %}{% for part in m.content %}<{{ part.text }}>{% endfor %}{% endfor %}"}
            .accept(request)
            .text()
            .prompt() == "<a><b>");
  CHECK(fails_with(rig{}.submit(chat(R"([{"role": "user", "content": [{"type": "input_audio"}]}])")), "'input_audio'"));
}

TEST_CASE("the arguments of an earlier call are encoded once, whichever form the template wants") {
  for (const std::string shown :
       {"c.function.arguments | tojson", "c.function.arguments", "'' + c.function.arguments"}) {
    rig front{{},
              "{% for m in messages %}{{ m.content }}{% if 'tool_calls' in m %}{% for c in m.tool_calls %}{{ " + shown +
                  " }}{% endfor %}{% endif %}{% endfor %}"};
    CHECK(front
              .accept(chat(R"([{"role": "user", "content": "?", "tool_calls": null},
        {"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "f", "arguments": "{\"a\": 1}"}}]}])"))
              .text()
              .prompt() == R"(?{"a": 1})");
  }
}

TEST_CASE("real templates show a call's arguments and a system message's parts in their own notation") {
  const auto folder = shared_path("data/chat-templates");
  if (!folder)
    return;
  const auto request = chat(R"([{"role": "system", "content": [{"type": "text", "text": "rules"}]},
      {"role": "user", "content": [{"type": "text", "text": "weather?"}]},
      {"role": "assistant", "content": null, "tool_calls": [{"id": "abcdefghi", "type": "function",
        "function": {"name": "f", "arguments": "{\"city\": \"Oslo\"}"}}]},
      {"role": "tool", "tool_call_id": "abcdefghi", "content": "cold"}])");
  const std::vector<std::pair<std::string, std::string>> examples{
      {"Qwen-Qwen3-0.6B", R"("arguments": {"city": "Oslo"})"},
      {"Qwen3-Coder", "<parameter=city>\nOslo"},
      {"meta-llama-Llama-3.1-8B-Instruct", R"("parameters": {"city": "Oslo"})"},
      {"deepseek-ai-DeepSeek-V3.1", R"(>{"city": "Oslo"}<)"},
      {"google-gemma-4-31B-it", R"(f{city:<|"|>Oslo<|"|>})"},
  };
  for (const auto& [name, arguments] : examples) {
    const tiny_model model{must(read_text_file(*folder / (name + ".jinja"), 1 << 20))};
    model.set_context(4096);
    const auto prompt = rig{model.path()}.accept(request).text().prompt();
    CHECK_MESSAGE(prompt.find(arguments) != std::string::npos, prompt);
    CHECK_MESSAGE(prompt.find("'rules'") == std::string::npos, prompt);
  }
}

TEST_CASE("the text does not depend on how tokens are grouped into updates") {
  struct example {
    std::string output, text;
    std::size_t tokens;
    finish_cause finish;
  };
  const std::vector<example> examples{
      {"aE한 EN😀ENDtail", "aE한 EN😀", 15, finish_cause::stop},
      {"a\xff"
       "b EN",
       "a\uFFFDb EN", 6, finish_cause::length},
      {"a\xF0\x9F", "a\uFFFD", 3, finish_cause::length},
      {"aEND", "a", 4, finish_cause::stop},
  };
  std::mt19937 random{3};
  rig front;
  auto request = completion();
  request.stop = {"", "END"};
  request.top_logprobs = 0;
  for (std::size_t round = 0; round < 200; ++round) {
    const auto& expected = examples[round % examples.size()];
    front.accept(request);
    for (std::string_view rest = expected.output; !rest.empty();) {
      const auto piece = rest.substr(0, 1 + random() % 5);
      rest.remove_prefix(piece.size());
      front.graph.send(round, tokens_of(piece, rest.empty() ? pb::LENGTH : pb::UNFINISHED));
    }
    std::size_t tokens = 0;
    for (const auto& event : front.events) {
      CHECK_NOTHROW(json(event.text).dump());  // Whole characters.
      CHECK(event.is_last() == (&event == &front.events.back()));
      tokens += event.tokens.size();
    }
    CHECK(front.text() == expected.text);
    CHECK(tokens == expected.tokens);
    CHECK(front.events.back().usage->completion_tokens == expected.tokens);
    CHECK(front.events.back().finish == expected.finish);
  }
}

TEST_CASE("a stop string counts only after min_tokens, and cancels the sequence") {
  rig front;
  auto request = completion();
  request.stop = {"."};
  request.min_tokens = 2;
  front.accept(request);
  front.graph.send(0, tokens_of("a.b.c"));
  CHECK(front.text() == "a.b");
  CHECK(front.graph.is_cancelled(0));
}

TEST_CASE("the stop token is counted and gives no text, and other special tokens show on request") {
  const tiny_model model;
  rig front{model.path()};
  auto update = tokens_of("abc", pb::STOP_TOKEN);
  update.mutable_tokens(1)->set_id(bos);
  front.graph.answer_with({update});
  auto request = completion();
  front.accept(request);
  CHECK(front.text() == "a");
  CHECK(front.events.back().usage->completion_tokens == 3);
  request.skip_special_tokens = false;
  front.accept(request);
  CHECK(front.text() == "a<s>");
  CHECK_FALSE(front.graph.is_cancelled(0));
}

TEST_CASE("each prompt is counted once, even if a choice is resumed elsewhere") {
  rig front;
  front.accept({.input = std::vector<raw_prompt>{"a", "b"}, .n = 2});
  const auto served = [](std::uint32_t prompt_tokens, replica_id worker, pb::Finish finish) {
    auto update = tokens_of("x", finish);
    update.mutable_prefill()->set_prompt_tokens(prompt_tokens);
    update.mutable_prefill()->set_cached_tokens(prompt_tokens / 2);
    update.mutable_prefill()->set_decode_worker(worker);
    return update;
  };
  front.graph.send(1, served(1000, 1, pb::LENGTH));
  front.graph.send(2, served(20, 1, pb::LENGTH));
  front.graph.send(3, served(1000, 1, pb::LENGTH));
  front.graph.send(0, served(10, 1, pb::UNFINISHED));
  front.graph.send(0, served(11, 2, pb::LENGTH));
  const auto& last = front.events.back();
  CHECK(last.usage->prompt_tokens == 30);
  CHECK(last.usage->cached_tokens == 15);
  CHECK(last.usage->completion_tokens == 5);
  CHECK(last.prefill->decode_worker() == 2);
}

TEST_CASE("when a choice fails the others are cancelled") {
  rig front;
  auto request = completion();
  request.n = 3;
  front.accept(request);
  front.graph.send(1, failure_of(absl::StatusCode::kUnavailable, "gone"));
  front.graph.send(0, tokens_of("late"));
  REQUIRE(front.events.size() == 1);
  CHECK(absl::IsUnavailable(front.events[0].error));
  CHECK((front.graph.is_cancelled(0) && front.graph.is_cancelled(2)));

  front.graph.answer_with({failure_of(absl::StatusCode::kResourceExhausted, "full")});
  front.accept(request);
  CHECK(front.graph.is_cancelled(4));
  CHECK(front.graph.is_cancelled(5));
  CHECK(front.events.size() == 1);
}

TEST_CASE("a handle pauses and cancels the choices that still run") {
  rig front;
  auto request = completion();
  request.n = 2;
  front.accept(request);
  front.graph.send(0, tokens_of("a", pb::LENGTH));
  front.handle.set_paused(true);
  CHECK((!front.graph.is_paused(0) && front.graph.is_paused(1)));
  front.handle = {};
  CHECK((!front.graph.is_cancelled(0) && front.graph.is_cancelled(1)));
  front.graph.send(1, tokens_of("late", pb::LENGTH));
  CHECK(front.events.size() == 1);
}

TEST_CASE("a sink may cancel its own request") {
  rig front;
  front.handle = must(front.text_side->submit(completion(), [&](const text_event&) { front.handle.cancel(); }));
  front.graph.send(0, tokens_of("a"));
  CHECK(front.graph.is_cancelled(0));
}

}  // namespace dynamo::test
