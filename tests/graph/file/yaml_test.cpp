#include "graph/file/yaml.hpp"

#include "support/environment.hpp"

namespace dynamo::test {
namespace {

using graph_file::yaml_type;
using graph_file::yaml_value;

std::string flow_text(const yaml_value& value) {
  if (value.type == yaml_type::scalar || value.type == yaml_type::null)
    return value.type == yaml_type::null ? "~" : value.text;
  std::string text;
  for (const auto& child : value.children)
    text += (text.empty() ? "" : " ") + (value.type == yaml_type::map ? child.key + "=" : "") + flow_text(child);
  return value.type == yaml_type::map ? "{" + text + "}" : "[" + text + "]";
}

std::string parsed(std::string_view text) {
  const auto value = graph_file::parse_yaml(text, "f");
  return value.ok() ? flow_text(*value) : message_of(value.status());
}

}  // namespace

TEST_CASE("YAML reads the same however it was saved") {
  for (const auto* text : {
           "a: 1\nb:\n  - x\n  - y z\n",
           "\ufeffa: 1\r\nb:\r\n  - x\r\n  - y z",
           "a: 1\rb:\r  - x\r  - y z\r",
           "\n\na: 1  \n\t\n \t\nb:\n\n\t# note\n  - x\t\n  - y z # caf\xE9\n\n",
           "%YAML 1.2\n---\na: !!str 1\nb: [x, 'y z']\n...\n",
           "---\na:\t1\nb:\n- x\n- y z\n---\n",
           "{\n\t\"a\": 1,\n\t\"b\": [\"x\", \"y z\"]\n}\n",
       })
    CHECK(parsed(text) == "{a=1 b=[x y z]}");
  CHECK(parsed("a: |\r\n  x\r\n  \ty\r\n") == "{a=x\n\ty\n}");
  CHECK(parsed("# nothing\n") == "~");
}

TEST_CASE("aliases and merge keys expand, and a map's own keys win") {
  CHECK(parsed("a: &x [1]\nb: *x") == "{a=[1] b=[1]}");
  CHECK(parsed("a: &x {p: 1, q: 2}\nb: {<<: *x, q: 3}") == "{a={p=1 q=2} b={q=3 p=1}}");
  CHECK(parsed("- &x {p: 1}\n- &y {p: 2, q: 2}\n- <<: [*x, *y]") == "[{p=1} {p=2 q=2} {p=1 q=2}]");
}

TEST_CASE("bad YAML gets its line and its cause") {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"a: 1\nb: 2\na: 3", "f:3: duplicate key 'a', first on line 1"},
      {"a: 1\r\n\r\na: 3", "f:3: duplicate key"},
      {"a: 1\n---\nb: 2", "f:3: a second YAML document"},
      {"a:\n\tb: 1\n", "f:2: this line is indented with a tab"},
      {"a:\n  b: 1\n\tc: 2\n", "f:3: this line is indented with a tab"},
      {"a:\n  b: {x: 1}\n\tc: {x: 1}\n", "f:3: this line is indented with a tab"},
      {"a:\n\t- b\n", "f:2: this line is indented with a tab"},
      {"a: 1\nb: \"x\nc: 2\n", "f:2: a quote is never closed"},
      {"a:\n  b: { c: 1\n  d: { c: 2 }\n", "f:2: a { lacks its }"},
      {"a:\n  b: 1\n c: 2\n", "f:3: not valid YAML; check the indentation"},
      {"a: 1\nb: {{ x }}", "f:2: a key must be plain text"},
      {"a: 1\nb: !env HOME", "f:2: the YAML tag '!env'"},
      {"a: 1\nb: x\x04y", "f:2: the control character \\u0004"},
      {std::string{"a\0:\0", 4}, "f:1: the control character \\u0000"},
      {"a: 1\nb:\u00a0x\nc: 2", "f:2: this line has a no-break space"},
      {"```yaml\na: 1\n```", "f:1: a Markdown fence"},
      {"a: *x", "f:1: not valid YAML: the referenced anchor is not defined"},
      {"a: &x\n  - *x", "f:2: an alias refers to a value that contains it"},
      {"a:\n  <<: 1", "f:2: the merge key << takes a map"},
      {",", "f:1: not valid YAML"},
      {std::string(5000, '[') + std::string(5000, ']'), "f:1: values are nested deeper than the limit of 16"},
  };
  for (const auto& [text, error] : cases)
    CHECK(fails_with(graph_file::parse_yaml(text, "f").status(), error));
}

TEST_CASE("aliases cannot multiply a small file into a large one") {
  std::string text = "a0: &a0 [x, x]\n";
  for (int level = 1; level < 60; ++level)
    text += fmt::format("a{0}: &a{0} [*a{1}, *a{1}]\n", level, level - 1);
  CHECK(fails_with(graph_file::parse_yaml(text, "f").status(), "limit of 8MiB"));

  text = "- &long " + std::string(100'000, 'x') + "\n";
  for (int copy = 0; copy < 1000; ++copy)
    text += "- *long\n";
  CHECK(fails_with(graph_file::parse_yaml(text, "f").status(), "limit of 8MiB"));
}

}  // namespace dynamo::test
