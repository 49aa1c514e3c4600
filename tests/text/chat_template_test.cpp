#include "text/chat_template.hpp"

#include <ctime>
#include <future>
#include <nlohmann/json.hpp>
#include <random>

#include "base/files.hpp"
#include "support/environment.hpp"

namespace dynamo::test {
namespace {

/// What scripts/expected/templates.py got from transformers.
const json& recorded(const char* section) {
  static const auto document = must(read_json_object(source_path("tests/data/templates.json")));
  return document.at(section);
}

absl::StatusOr<chat_template> parse(std::string_view source) {
  return chat_template::parse(source, recorded("settings").at("special_tokens"));
}

/// `request` has the members of a chat_input.
absl::StatusOr<std::string> render(const chat_template& parsed, const json& request) {
  std::tm local{.tm_isdst = -1};
  ::strptime(recorded("settings").at("now").get<std::string>().c_str(), "%FT%T", &local);
  const auto member = [&](const char* key) { return request.contains(key) ? &request[key] : nullptr; };
  return parsed.render({.messages = member("messages"),
                        .tools = member("tools"),
                        .variables = member("variables"),
                        .add_generation_prompt = request.value("add_generation_prompt", true),
                        .now = std::chrono::system_clock::from_time_t(std::mktime(&local))});
}

const json& conversation(const char* name) {
  return recorded("conversations").at(name);
}

/// The outcome's name and text, as the script records them.
std::pair<std::string, std::string> outcome_of(std::string_view source, const json& request) {
  const auto parsed = parse(source);
  if (!parsed.ok())
    return {"invalid", ""};
  const auto text = render(*parsed, request);
  if (text.ok())
    return {"text", *text};
  CHECK(absl::IsInvalidArgument(text.status()));
  const auto message = message_of(text.status());
  if (message.starts_with("the chat template cannot render"))
    return {"failed", ""};
  return {"raised", message};
}

std::string summary(const std::string& outcome, std::string_view text) {
  if (outcome != "text" && outcome != "raised")
    return outcome;
  std::uint64_t digest = 0xCBF29CE484222325;
  for (const unsigned char byte : text)
    digest = (digest ^ byte) * 0x100000001B3;
  return fmt::format("{} {} {:016x}", outcome, text.size(), digest);
}

std::string read(const std::filesystem::path& file) {
  return must(read_text_file(file, 1 << 20));
}

std::string load_and_render(const scratch_folder& folder, const char* conversation_name = "question") {
  return must(render(must(chat_template::load(folder.path())), conversation(conversation_name)));
}

constexpr std::string_view chatml =
    "{% for m in messages %}{{ '<' + m.role + '>' + m.content|trim + '\n' }}{% endfor %}";

}  // namespace

TEST_CASE("the templates of real models render as in transformers") {
  const auto folder = shared_path("data/chat-templates");
  if (!folder)
    return;
  std::size_t checked = 0;
  for (const auto& file : std::filesystem::directory_iterator{*folder}) {
    const auto model = file.path().stem().string();
    REQUIRE_MESSAGE(recorded("models").contains(model), model, " is new: run scripts/expected/templates.py");
    const auto source = read(file.path());
    for (const auto& [name, request] : recorded("conversations").get_ref<const json::object_t&>()) {
      const auto [outcome, text] = outcome_of(source, request);
      INFO(fmt::format("compare with: scripts/expected/templates.py --show {} {}\n{}", model, name, text));
      CHECK(summary(outcome, text) == recorded("models").at(model).at(name).get<std::string>());
    }
    ++checked;
  }
  CHECK(checked == recorded("models").size());
}

TEST_CASE("each feature of the template language behaves as in transformers") {
  for (const auto& snippet : recorded("snippets")) {
    const auto source = snippet[0].get<std::string>();
    INFO(source);
    const auto [outcome, text] = outcome_of(source, recorded("settings").at("snippet_input"));
    CHECK(outcome == snippet[1].get<std::string>());
    CHECK(text == snippet[2].get<std::string>());
  }
}

TEST_CASE("a mutated template gives text or an error, and frees all its values") {
  const auto& snippets = recorded("snippets");
  std::mt19937 random{20250307};
  const auto below = [&](std::size_t bound) { return random() % bound; };
  const auto pick = [&] { return snippets[below(snippets.size())][0].get<std::string>(); };
  std::map<std::string, int> outcomes;
  for (int round = 0; round < 5000; ++round) {
    auto source = pick();
    for (auto edits = 1 + below(2); edits > 0; --edits) {
      const auto donor = pick();
      const auto piece =
          below(8) == 0 ? std::string(1, static_cast<char>(random())) : donor.substr(below(donor.size()), below(8));
      source.replace(below(source.size() + 1), below(4), piece);
    }
    INFO(source);
    ++outcomes[outcome_of(source, recorded("settings").at("snippet_input")).first];
  }
  // The mutants must get past the parser often enough to exercise the evaluator.
  for (const auto* outcome : {"text", "failed", "invalid"})
    CHECK(outcomes[outcome] > 250);
}

TEST_CASE("the real model's template loads from its folder") {
  const auto folder = real_model();
  if (!folder)
    return;
  const auto loaded = must(chat_template::load(*folder));
  CHECK(loaded.eos_token() == "<|im_end|>");
  CHECK_FALSE(loaded.takes_content_parts());
  CHECK(must(render(loaded, conversation("system"))) ==
        "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nWill it rain?<|im_end|>\n<|im_start|>assistant\n");
}

TEST_CASE("a template file wins over embedded templates, and a replacement over all") {
  const scratch_folder folder;
  folder.write("tokenizer_config.json", R"({"eos_token": "E", "chat_template": "config"})");
  CHECK(load_and_render(folder) == "config");
  folder.write("chat_template.json", R"({"chat_template": "json"})");
  CHECK(load_and_render(folder) == "json");
  folder.write("chat_template.jinja", "file");
  CHECK(load_and_render(folder) == "file");
  folder.write("chat_template.jinja", "{% broken");
  CHECK(must(render(must(chat_template::load(folder.path(), "own{{ eos_token }}")), conversation("question"))) ==
        "ownE");
}

TEST_CASE("a template file needs no other file, and may have a byte order mark and CRLF") {
  const scratch_folder folder;
  folder.write("chat_template.jinja", "\xEF\xBB\xBF{% for m in messages %}\r\n{{ m.content }}\r\n{% endfor %}\r\n");
  CHECK(load_and_render(folder, "system") == "Be brief.\nWill it rain?\n");
}

TEST_CASE("requests with tools get the template named tool_use") {
  const scratch_folder folder;
  folder.write("tokenizer_config.json", R"({"chat_template": [{"name": "rag", "template": "{% unused"},
      {"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]})");
  CHECK(load_and_render(folder, "question") == "plain");
  CHECK(load_and_render(folder, "tools") == "tools");

  std::filesystem::create_directory(folder.path() / "additional_chat_templates");
  folder.write("additional_chat_templates/tool_use.jinja", "tools file");
  CHECK(load_and_render(folder, "tools") == "tools file");
  CHECK(fails_with(render(must(chat_template::load(folder.path())), conversation("question")).status(), "with tools"));
}

TEST_CASE("special tokens are variables, whichever way the model spells them") {
  const scratch_folder folder;
  folder.write("chat_template.jinja",
               "{{ [bos_token, eos_token, pad_token, unk_token, boi, add_bos_token]|join(',') }}");
  folder.write("special_tokens_map.json", R"({"eos_token": {"content": "old"}, "unk_token": "U"})");
  const std::string config = R"("bos_token": {"content": "B"}, "eos_token": "new", "pad_token": null,
                                "add_bos_token": true, "extra_special_tokens": {"boi": "I"}})";
  folder.write("tokenizer_config.json", "{" + config);
  CHECK(load_and_render(folder) == "B,old,,U,I,");
  folder.write("tokenizer_config.json", R"({"added_tokens_decoder": {}, )" + config);
  CHECK(load_and_render(folder) == "B,new,,U,I,");
}

TEST_CASE("a missing or damaged template is explained") {
  const scratch_folder folder;
  for (const auto& empty : {folder.path(), std::filesystem::path{}}) {
    CHECK(absl::IsNotFound(chat_template::load(empty).status()));
    CHECK(fails_with(chat_template::load(empty).status(), "set `chat_template` on the gateway node"));
    CHECK(must(chat_template::load(empty, "x")).eos_token().empty());
  }
  folder.write("tokenizer_config.json", R"({"chat_template": 7})");
  CHECK(fails_with(chat_template::load(folder.path()).status(), "neither a string nor a list"));
  folder.write("chat_template.jinja", "\n\n{% if %}");
  CHECK(fails_with(chat_template::load(folder.path()).status(), "chat_template.jinja is not valid: line 3"));
  folder.write("tokenizer_config.json", "{");
  CHECK(fails_with(chat_template::load(folder.path()).status(), "tokenizer_config.json is not valid JSON"));
}

TEST_CASE("a malformed conversation is refused") {
  const auto parsed = must(parse(chatml));
  for (const auto* request : {"{}", R"({"messages": []})", R"({"messages": [1]})", R"({"messages": {"a": {}}})"})
    CHECK(fails_with(render(parsed, json::parse(request)).status(), "one or more messages"));
  CHECK(fails_with(render(parsed, json::parse(R"({"messages": [{}], "variables": 1})")).status(), "must be an object"));
}

TEST_CASE("variables cannot replace the conversation") {
  auto request = conversation("question");
  request["variables"] = {{"messages", 1}, {"tools", 2}, {"add_generation_prompt", 3}};
  CHECK(must(render(must(parse("{{ messages|length, tools, add_generation_prompt }}")), request)) == "(1, None, True)");
}

TEST_CASE("probing tells a template that reads content parts from one that would print their list") {
  for (const auto* source :
       {"{{ messages[0].content }}", "{{ messages[0].content|tojson }}", "{{ '' + messages[0].content }}",
        "{{ messages[0].content if messages[0].content is string }}"})
    CHECK_FALSE(must(parse(source)).takes_content_parts());
  const auto mixed = must(parse(R"({% for m in messages %}
    {{ m.content if m.role == 'system' or m.content is string else m.content|join('', 'text') }}{% endfor %})"));
  for (const auto* role : {"user", "assistant", "tool"})
    CHECK(mixed.takes_content_parts(role));
  CHECK_FALSE(mixed.takes_content_parts("system"));

  if (const auto folder = shared_path("data/chat-templates")) {
    CHECK(must(parse(read(*folder / "google-gemma-4-31B-it.jinja"))).takes_content_parts());
    CHECK_FALSE(must(parse(read(*folder / "meta-llama-Llama-3.1-8B-Instruct.jinja"))).takes_content_parts());
  }
}

TEST_CASE("thousands of messages and tens of MiB fit within the limits") {
  json request;
  for (int i = 0; i < 8000; ++i)
    request["messages"].push_back({{"role", i % 2 == 0 ? "user" : "assistant"}, {"content", std::string(1000, 'x')}});
  request["messages"].push_back({{"role", "user"}, {"content", std::string(32 << 20, 'y')}});
  CHECK(must(render(must(parse(chatml)), request)).size() > 8'000'000 + (32 << 20));
}

TEST_CASE("threads share one template") {
  const auto parsed = must(parse("{% for m in messages %}{{ 'é🌍'[loop.index0 % 2] ~ m.role|upper }}{% endfor %}"));
  const auto& messages = conversation("turns").at("messages");
  const auto count_correct = [&] {
    int correct = 0;
    for (int i = 0; i < 200; ++i)
      correct += parsed.render({.messages = &messages}).value_or("") == "éSYSTEM🌍USERéASSISTANT🌍USER";
    return correct;
  };
  auto other = std::async(std::launch::async, count_correct);
  CHECK(count_correct() == 200);
  CHECK(other.get() == 200);
}

}  // namespace dynamo::test
