#include <random>

#include "reply_cases.hpp"
#include "text/utf8.hpp"

namespace dynamo::test {
namespace {

reply_parser parser_with_tools(tool_format tools, std::string_view prompt = "", bool is_json = false) {
  const auto reasoning = tools == tool_format::gpt_oss ? reasoning_format::gpt_oss : reasoning_format::think;
  return {{.tools = tools, .reasoning = reasoning}, reply_tools(), prompt, is_json};
}

struct reply_example {
  tool_format format;
  std::string text;
  parsed_reply expected;
};

const std::vector<reply_example>& reply_examples() {
  using enum tool_format;
  static const std::vector<reply_example> examples{
      {hermes, "<think>\nHm, é.\n</think>\n\nA < b \n", {"A < b \n", "Hm, é."}},
      {hermes,
       "So.\n<tool_call>\n{\"name\": \"find\", \"arguments\": {\"text\": \"\\\"</tool_call>\"}}\n</tool_call>\n"
       "<tool_call>{\"name\": \"now\"}</tool_call>\n",
       {"So.", "", R"(find{"text":"\"</tool_call>"}now{})"}},
      {hermes,
       "<tool_call>{\"name\n<tool_call>{\"name\": \"now\", \"arguments\": \"{}\"}</tool_call>",
       {"<tool_call>{\"name\n", "", "now{}"}},
      {qwen3_coder,
       "<tool_call>\n<function=find>\n<parameter=text>\n \"</tool_call>\n\n</parameter>\n<parameter=code>\n42\n"
       "</parameter>\n<parameter=count>\n42\n</parameter>\n<parameter=exact>\nTrue\n</parameter>\n</function>\n"
       "</tool_call>",
       {"", "", R"(find{"text":" \"</tool_call>\n","code":"42","count":42,"exact":true})"}},
      {llama3,
       R"({"name": "now", "parameters": {}}; {"name": "find", "parameters": {"text": "}"}})",
       {"", "", R"(now{}find{"text":"}"})"}},
      {llama3, R"(So.<|python_tag|>{"name": "now", "parameters": {}})", {"So.", "", "now{}"}},
      {mistral,
       R"([TOOL_CALLS] [{"name": "now", "arguments": {}}, {"name": "find", "arguments": {"text": "]"}}])",
       {"", "", R"(now{}find{"text":"]"})"}},
      {mistral, "So.[TOOL_CALLS]now[ARGS]{}[TOOL_CALLS]now[CALL_ID]abcdefghi[ARGS]{}", {"So.", "", "now{}now{}"}},
      {deepseek,
       "So.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```<｜tool▁call▁end｜>\n"
       "<｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
       {"So.", "", "now{}now{}"}},
      {gpt_oss,
       "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>A <| b",
       {"A <| b", "Hm."}},
      {gpt_oss,
       "<|channel|>commentary<|message|>So.<|end|><|start|>assistant<|channel|>commentary to=functions.now "
       "<|constrain|>json<|message|>{}",
       {"So.", "", "now{}"}},
      {gpt_oss, "No header", {"No header"}}};
  return examples;
}

}  // namespace

TEST_CASE("replies come apart into reasoning, content and calls") {
  for (const auto& [format, text, expected] : reply_examples()) {
    const auto reply = parse_reply(parser_with_tools(format), {text});
    INFO(text);
    CHECK(reply.content == expected.content);
    CHECK(reply.reasoning == expected.reasoning);
    CHECK(reply.calls == expected.calls);
  }
}

TEST_CASE("what only looks like a call is content, with nothing lost") {
  using enum tool_format;
  const std::vector<std::pair<tool_format, std::string>> outputs{
      {hermes, " a \n<tool_call>{\"name\": \"other\", \"arguments\": {}}</tool_call> \n"},
      {hermes, R"(<tool_call>{"name": "now", "arguments": [1]}</tool_call></tool_call><tool_c)"},
      {hermes, R"(<tool_call>{"name": "find", "arguments": {"te)"},
      {hermes, " <thin"},
      {qwen3_coder, "<tool_call>\n<function=now>\nwords\n</function>\n</tool_call>"},
      {qwen3_coder, "<tool_call>\n<function=find>\n<parameter=text>\nab</param"},
      {llama3, R"({"name": "Ada", "parameters": {}} and {"name": "now", "parameters": {}})"},
      {llama3, "<|python_tag|>print(1); {"},
      {mistral, R"([TOOL_CALLS][{"name": "now", "arguments": {}}, 1] [ARGS])"},
      {deepseek,
       "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>now<｜tool▁sep｜>{<｜tool▁call▁end｜><｜tool▁calls▁end｜><｜"},
      {gpt_oss, "<|channel|>commentary to=functions.other<|message|>{}"},
      {gpt_oss, "<|channel|>commentary to=functions.no"}};
  for (const auto& [format, text] : outputs) {
    const auto reply = parse_reply(parser_with_tools(format), {text});
    CHECK(reply.content == text);
    CHECK(reply.calls.empty());
  }
}

TEST_CASE("any split of a reply gives the unstreamed result") {
  std::mt19937 random{9};
  const auto& examples = reply_examples();
  const auto cut = [&](std::string_view text) {
    auto at = random() % (text.size() + 1);
    while (at < text.size() && is_utf8_continuation(text[at]))
      ++at;
    return at;
  };
  for (std::size_t round = 0; round < 1200; ++round) {
    const auto& example = examples[round % examples.size()];
    auto text = example.text;
    for (auto splices = random() % 3; splices > 0; --splices) {
      const auto& other = random() % 2 == 0 ? example.text : examples[random() % examples.size()].text;
      text = text.substr(0, cut(text)) + other.substr(cut(other));
    }
    std::vector<std::string_view> chunks;
    for (std::string_view rest = text; !rest.empty(); rest.remove_prefix(chunks.back().size()))
      chunks.push_back(random() % 4 == 0 ? rest.substr(0, cut(rest)) : first_character(rest));
    const auto parser = parser_with_tools(example.format, round % 7 == 0 ? "<think>" : "", round % 5 == 0);
    const auto whole = parse_reply(parser, {text});
    INFO(text);
    REQUIRE(parse_reply(parser, chunks) == whole);
    REQUIRE((is_utf8(whole.content) && is_utf8(whole.reasoning) && is_utf8(whole.calls)));
  }
}

TEST_CASE("the prompt tells whether a reply starts as reasoning") {
  CHECK(parse_reply(parser_with_tools(tool_format::hermes, "<think>\n"), {"a</think>b"}) == parsed_reply{"b", "a"});
  CHECK(parse_reply(parser_with_tools(tool_format::hermes, "</think>\n\n"), {"<think>b"}).content == "<think>b");
  CHECK(parse_reply(parser_with_tools(tool_format::gpt_oss, "<|channel|>final<|message|>"), {"to="}).content == "to=");
}

TEST_CASE("a constrained document is no call") {
  const std::string call = R"({"name": "now", "parameters": {}})";
  CHECK(parse_reply(parser_with_tools(tool_format::llama3, "", true), {call}).content == call);
  const std::string quoted = R"(["[TOOL_CALLS]now[ARGS]{}"])";
  CHECK(parse_reply(parser_with_tools(tool_format::mistral, "", true), {quoted}).content == quoted);
  CHECK(parser_with_tools(tool_format::mistral).needs_token("[ARGS]"));
  CHECK_FALSE(reply_parser({.tools = tool_format::mistral}, nullptr, "", false).needs_token("[ARGS]"));
}

TEST_CASE("calls and results become text for a template that knows no tools") {
  const auto rewritten = rewrite_tool_history(must(parse_json(R"([
    {"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "now", "arguments": "{}"}}]},
    {"role": "tool", "content": "1"}, {"role": "tool", "content": [{"type": "text", "text": "2"}]},
    {"role": "user", "content": "So?"}])")));
  CHECK(
      dump_json(rewritten) ==
      R"([{"role":"assistant","content":"<tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>"},)"
      R"({"role":"user","content":"<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>\nSo?"}])");
  CHECK(describe_tools_for_system_message(*reply_tools()).find("Tells the time.") != std::string::npos);
}

}  // namespace dynamo::test
