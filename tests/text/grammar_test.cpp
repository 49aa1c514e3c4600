#include "text/grammar/grammar.hpp"

#include <algorithm>
#include <array>
#include <random>

#include "reply_cases.hpp"
#include "text/utf8.hpp"

namespace dynamo::test {
namespace {

constexpr token_id byte_stop_token = 256;

std::unique_ptr<grammar_matcher> byte_matcher(const std::string& grammar) {
  static grammar_compiler compiler{tokenizer::bytes(), 260};
  return must(compiler.start(grammar, {&byte_stop_token, 1}, {}));
}

absl::StatusOr<std::string> grammar_for_schema(std::string_view text) {
  const auto schema = must(parse_json(text, 200));
  return make_grammar({.schema = &schema}, {}, "");
}

bool grammar_accepts(const std::string& grammar, std::string_view text) {
  const auto matcher = byte_matcher(grammar);
  return std::ranges::all_of(text, [&](char byte) { return matcher->accept(static_cast<unsigned char>(byte)); }) &&
         matcher->accept(byte_stop_token);
}

std::vector<token_id> tokens_allowed_by(grammar_matcher& matcher, std::size_t vocab_size) {
  std::vector<std::uint32_t> words((vocab_size + 31) / 32);
  matcher.fill_mask(words);
  std::vector<token_id> tokens;
  for (std::size_t token = 0; token < words.size() * 32; ++token)
    if ((words[token / 32] >> (token % 32) & 1U) != 0)
      tokens.push_back(static_cast<token_id>(token));
  return tokens;
}

/// Leans towards the characters that end things, so that it ends.
std::string random_walk_through(const std::string& grammar, std::mt19937& random) {
  const auto matcher = byte_matcher(grammar);
  std::string text;
  while (!matcher->is_over()) {
    const auto allowed = tokens_allowed_by(*matcher, 260);
    REQUIRE_MESSAGE((!allowed.empty() && text.size() < 20'000), text);
    auto token = allowed[random() % allowed.size()];
    if (const std::array<token_id, 5> endings{'"', ']', '}', '@', '\\'}; random() % 2 == 0)
      if (const token_id ending = endings[random() % endings.size()]; std::ranges::binary_search(allowed, ending))
        token = ending;
    REQUIRE(matcher->accept(token));
    if (token != byte_stop_token)
      text += static_cast<char>(token);
  }
  return text;
}

constexpr std::string_view pydantic_schema = R"({"title": "Owner", "type": "object", "additionalProperties": false,
  "required": ["name", "age", "born", "pet", "code"], "properties": {
    "name": {"type": "string", "minLength": 1, "maxLength": 6, "title": "Name"},
    "age": {"type": "integer", "exclusiveMinimum": 0.5, "maximum": 120},
    "born": {"type": "string", "format": "date"},
    "pet": {"oneOf": [{"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}], "discriminator": {"propertyName": "kind"}},
    "code": {"type": "string", "pattern": "^(?:é|[^a-z]).\\-\\d{2}$"},
    "mail": {"type": ["string", "null"], "format": "email"},
    "pair": {"type": "array", "prefixItems": [{"type": "number", "minimum": 0, "maximum": 1}, {}], "maxItems": 2},
    "heir": {"anyOf": [{"$ref": "#"}, {"type": "null"}], "default": null}},
  "$defs": {"Cat": {"type": "object", "properties": {"kind": {"const": "cat", "type": "string", "default": "cat"}}},
            "Dog": {"type": "object", "properties": {"kind": {"enum": ["dog"]}}, "required": ["kind"]}}})";

}  // namespace

TEST_CASE("random walks under the masks give instances of the schema") {
  std::mt19937 random{2};
  const auto owner = must(grammar_for_schema(pydantic_schema));
  const auto any_object = must(grammar_for_schema(R"({"type": "object"})"));
  for (int round = 0; round < 20; ++round) {
    const auto text = random_walk_through(owner, random);
    INFO(text);
    const auto value = must(parse_json(text));
    CHECK((value.at("age") >= 1 && value.at("age") <= 120 && value.at("pet").contains("kind")));
    CHECK(std::ranges::count_if(text_or_empty(value.at("name")), std::not_fn(is_utf8_continuation)) <= 6);
    CHECK(must(parse_json(random_walk_through(any_object, random))).is_object());
  }
}

TEST_CASE("a grammar allows what JSON and the schema allow") {
  const auto allows = [](std::string_view schema, std::string_view text) {
    return grammar_accepts(must(grammar_for_schema(schema)), text);
  };
  CHECK(allows(R"({"type": "object"})", R"({"a": [1e10, "\ud83d\ude00"], "b": {"c": null}})"));
  CHECK(allows(R"({"pattern": "^a{2,255}b{2,}$"})", R"("aaabbb")"));
  CHECK(allows(R"({"type": "array"})", "[1, {}]"));
  CHECK(allows(R"({"format": "date-time"})", R"("2024-02-29T10:00:00Z")"));
  CHECK(allows(R"({"required": ["a"]})", R"({"a": 1, "b": 2})"));
  CHECK_FALSE(allows(R"({"required": ["a"]})", R"({"b": 2})"));
  CHECK_FALSE(allows(R"({"format": "date"})", R"("2023-02-29")"));
  CHECK_FALSE(allows(R"({"maxLength": 3})", "\"\t\""));
  CHECK_FALSE(allows(R"({"type": "string", "enum": ["a", 1]})", "1"));
  for (const auto* text : {R"("\ud83d")", "\"\xED\xA0\x80\"", "1e999", "[                    ]", "["})
    CHECK_FALSE(allows("{}", text));
}

TEST_CASE("a schema that cannot be enforced is refused with the keyword or limit and its place") {
  const auto repeated = [](std::string_view text, int count) {
    std::string joined;
    for (int i = 0; i < count; ++i)
      joined += text;
    return joined;
  };
  const std::vector<std::pair<std::string, std::string>> cases{
      {R"({"properties": {"a": {"uniqueItems": true}}})", "schema.properties.a: the keyword `uniqueItems`"},
      {R"({"$ref": "#/$defs/a", "$defs": {"a": {"not": {}}}})", "schema.$defs.a: the keyword `not`"},
      {R"({"allOf": [{}, {}]})", "`allOf`"},
      {R"({"oneOf": [{"type": "integer"}, {"type": "number"}]})", "`oneOf`"},
      {R"({"anyOf": [{}], "required": ["a"]})", "`required`"},
      {R"({"anyOf": [{"$ref": "#"}]})", "circle"},
      {R"({"$ref": "other.json"})", "`$ref`"},
      {R"({"pattern": "(?=a)b"})", "lookaround"},
      {R"({"pattern": "(a{100}){100}"})", "limit of 512"},
      {R"({"pattern": "(.?){100}"})", "cost of `pattern`"},
      {R"({"pattern": "a", "maxLength": 3})", "`maxLength`"},
      {R"({"type": "number", "multipleOf": 0.5})", "`multipleOf`"},
      {R"({"type": "integer", "minimum": 0.2, "maximum": 0.8})", "no value"},
      {R"({"type": {}})", "`type`"},
      {R"({"minItems": 1000000000})", "`minItems`"},
      {repeated(R"({"items":)", 40) + "{}" + repeated("}", 40), "32 levels"},
      {R"({"anyOf": [)" + repeated("{},", 1000) + "{}]}", "1000 subschemas"},
      {R"({"enum": [)" + repeated("1,", 2000) + "1]}", "2000 enum values"},
      {R"({"title": ")" + std::string(300'000, 'a') + "\"}", "262144 bytes"}};
  for (const auto& [schema, reason] : cases) {
    const auto status = grammar_for_schema(schema).status();
    CHECK(absl::IsInvalidArgument(status));
    CHECK_MESSAGE(message_of(status).find(reason) != std::string::npos, reason, " in ", message_of(status));
  }
  CHECK(absl::IsInvalidArgument(grammar_compiler{tokenizer::bytes(), 256}.start("{}", {}, {}).status()));
}

TEST_CASE("the calls that real templates render are parsed back, and follow the grammar") {
  const auto folder = shared_path("data/chat-templates");
  if (!folder)
    return;
  struct model {
    std::string name;
    tool_format tools;
    reasoning_format reasoning;
    std::string_view end;
  };
  using enum tool_format;
  const std::string arguments = R"({"text":"a \"b\"\né","code":"42","count":3,"exact":true,"unit":"1","tags":["km"]})";
  for (const auto& [name, tools, reasoning, end] :
       {model{"Qwen-Qwen2.5-7B-Instruct", hermes, reasoning_format::none, "<|im_end|>"},
        {"Qwen-Qwen3-0.6B", hermes, reasoning_format::think, "<|im_end|>"},
        {"Qwen3-Coder", qwen3_coder, reasoning_format::none, "<|im_end|>"},
        {"meta-llama-Llama-3.1-8B-Instruct", llama3, reasoning_format::none, "<|eot_id|>"},
        {"meta-llama-Llama-3.2-3B-Instruct", llama3, reasoning_format::none, "<|eot_id|>"},
        {"mistralai-Mistral-Nemo-Instruct-2407", mistral, reasoning_format::none, "</s>"},
        {"deepseek-ai-DeepSeek-V3.1", deepseek, reasoning_format::think, "<｜end▁of▁sentence｜>"},
        {"openai-gpt-oss-120b", gpt_oss, reasoning_format::gpt_oss, "<|call|>"}}) {
    INFO(name);
    const auto source = must(chat_template::parse(must(read_text_file(*folder / (name + ".jinja"), 1 << 20)),
                                                  {{"bos_token", "<s>"}, {"eos_token", "</s>"}}));
    auto format = detect_reply_format(source);
    CHECK((format.tools == tools && format.reasoning == reasoning));
    CHECK(format.template_has_tools == (tools != deepseek));
    format.template_has_tools = true;
    auto messages = must(parse_json(R"([{"role": "user", "content": "a"}])"));
    const auto prompt = must(source.render({.messages = &messages, .tools = reply_tools().get()}));
    messages.push_back(must(parse_json(R"({"role": "assistant", "content": "",
      "tool_calls": [{"id": "call00001", "type": "function", "function": {"name": "find"}}]})")));
    messages[1]["tool_calls"][0]["function"]["arguments"] =
        tools == deepseek ? json(arguments) : must(parse_json(arguments));
    auto output =
        must(source.render({.messages = &messages, .tools = reply_tools().get(), .add_generation_prompt = false}));
    REQUIRE(output.starts_with(prompt));
    output = output.substr(prompt.size(), output.rfind(end) - prompt.size());
    INFO(output);
    const auto reply = parse_reply({format, reply_tools(), prompt, false}, {output});
    CHECK(reply.calls == "find" + arguments);
    CHECK(reply.content.empty());
    for (const auto wanted : {reply_constraint::calls::automatic, reply_constraint::calls::required}) {
      const auto grammar = must(make_grammar({.tools = reply_tools().get(), .wanted = wanted}, format, prompt));
      CHECK(grammar_accepts(grammar, output));
      CHECK(grammar_accepts(grammar, tools == gpt_oss ? "<|channel|>final<|message|>Hi" : "Hi") ==
            (wanted == reply_constraint::calls::automatic));
      auto mistyped = output;
      CHECK_FALSE(grammar_accepts(grammar, mistyped.replace(mistyped.rfind("km"), 2, "mm")));
    }
  }
  for (const std::string name : {"google-gemma-4-31B-it", "microsoft-Phi-3.5-mini-instruct"}) {
    const auto format =
        detect_reply_format(must(chat_template::parse(must(read_text_file(*folder / (name + ".jinja"), 1 << 20)))));
    CHECK((format.tools == hermes && !format.template_has_tools));
  }
}

TEST_CASE("random walks through a required call are parsed as that call") {
  std::mt19937 random{3};
  const auto tools = std::make_shared<const json>(must(parse_json(R"([{"function": {"name": "f", "parameters": {
    "properties": {"a": {"type": "string", "maxLength": 4}, "b": {"type": "array", "items": {"type": "number"}}}}}},
    {"function": {"name": "g", "parameters": {"not": {}}}}])")));
  using enum tool_format;
  for (const auto written : {hermes, qwen3_coder, llama3, mistral, deepseek, gpt_oss}) {
    for (const bool is_later : {false, true}) {
      const reply_format format{.tools = written, .template_has_tools = true, .has_later_spelling = is_later};
      reply_constraint constraint{.tools = tools.get(), .wanted = reply_constraint::calls::automatic};
      CHECK(must(make_grammar(constraint, format, "")).empty());
      constraint.wanted = reply_constraint::calls::required;
      CHECK(byte_matcher(must(make_grammar(constraint, format, ""))));
      constraint.only_tool = "f";
      const auto grammar = must(make_grammar(constraint, format, ""));
      // Free reasoning would hardly ever end.
      const auto output = written == gpt_oss ? "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}"
                                             : random_walk_through(grammar, random);
      INFO(output);
      CHECK(grammar_accepts(grammar, output));
      CHECK(parse_reply({format, tools, "", false}, {output}).calls.starts_with("f{"));
    }
  }
}

TEST_CASE("special tokens are allowed only as markers, and a matcher resumes after earlier output") {
  auto file = must(read_text_file(source_path("tests/data/tokenizers/llama3/tokenizer.json"), 1 << 24));
  const std::string_view unused = "<|start_header_id|>";
  const scratch_folder folder;
  folder.write("tokenizer.json", file.replace(file.find(unused), unused.size(), "<|python_tag|>"));
  const auto vocabulary = must(tokenizer::load(folder.path()));
  const auto size = vocabulary->vocab_size();
  grammar_compiler compiler{vocabulary, static_cast<int>(size)};
  const auto marker = vocabulary->find("<|python_tag|>").value_or(0);
  REQUIRE(vocabulary->is_special(marker));
  const auto grammar = must(make_grammar({.tools = reply_tools().get(), .wanted = reply_constraint::calls::required},
                                         {.tools = tool_format::llama3}, ""));
  const auto after = [&](std::string_view text) {
    return compiler.start(grammar, {}, must(vocabulary->encode(text, false)));
  };
  const auto specials_after = [&](std::string_view text) {
    auto tokens = tokens_allowed_by(*must(after(text)), size);
    std::erase_if(tokens, [&](token_id token) { return !vocabulary->is_special(token); });
    return tokens;
  };
  CHECK(specials_after("") == std::vector{marker});
  CHECK(specials_after(R"(<|python_tag|>{"name": "find", "parameters": {"text": ")").empty());
  CHECK(must(after(R"({"name": "now", "parameters": {}})"))->is_over());
  CHECK_FALSE(after("Hello").ok());
}

}  // namespace dynamo::test
