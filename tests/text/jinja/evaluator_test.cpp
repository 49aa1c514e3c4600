#include "text/jinja/evaluator.hpp"

#include "support/environment.hpp"
#include "text/jinja/parser.hpp"

// Errors and limits. What valid templates render is compared with transformers in chat_template_test.cpp.
namespace dynamo::test {
namespace {

/// `text` becomes the variable of that name.
absl::StatusOr<std::string> run(std::string_view source, const jinja::limits& limits = {}, std::string_view text = "") {
  try {
    const auto parsed = jinja::parse(source);
    const jinja::budget budget{limits};
    jinja::dict variables;
    variables.set("text", text);
    return jinja::render(parsed, variables, {});
  } catch (const jinja::error& problem) {
    return invalid("{}", problem.what());
  }
}

bool refused(std::string_view source, std::string_view reason, const jinja::limits& limits = {}) {
  INFO(source.substr(0, 200));
  return fails_with(run(source, limits).status(), reason);
}

std::string times(int count, std::string_view piece) {
  std::string text;
  while (count-- > 0)
    text += piece;
  return text;
}

/// Starts with `ns.x = first` and repeats `ns.x = next`.
std::string iterated(std::string_view first, std::string_view next, int count) {
  return fmt::format("{{% set ns = namespace(x={}) %}}{{% for i in range({}) %}}{{% set ns.x = {} %}}{{% endfor %}}",
                     first, count, next);
}

}  // namespace

TEST_CASE("template errors give the line and the cause") {
  CHECK(refused("a\r\n{{ 'b\nc' }}\n{{ 1 + }}", "line 4: expected an expression, not '}}'"));
  CHECK(refused("{#\n#}\n{% for x in y %}\n\n", "line 3: 'for' has no 'endfor'"));
  CHECK(refused("{% if 1 %}\n{% endfor %}", "line 2: 'endfor' does not belong"));
  CHECK(refused("\n\xff", "line 2: the text is not UTF-8"));
  CHECK(refused("\n{{ user.name }}\n", "line 2: 'user' is undefined"));
  CHECK(refused("{% macro m() %}\n{{ 1 }}{% endmacro %}\n{{ m() + 1 }}", "line 3: cannot add string and integer"));
  CHECK(refused("{{ [].append(1) }}", "'append' is not allowed"));
  CHECK(refused("{{ 'a'|indent(wide=1) }}", "'indent' got the unexpected argument 'wide'"));
}

TEST_CASE("what the template engine lacks is refused by name") {
  CHECK(refused("{% include 'a' %}", "the tag 'include' is not supported"));
  CHECK(refused("{{ 'a'|urlize }}", "the filter 'urlize' is not supported"));
  CHECK(refused("{% if 1 is prime %}{% endif %}", "the test 'prime' is not supported"));
  CHECK(refused("{{ lipsum() }}", "'lipsum' is not supported"));
  CHECK(refused("{{ 'a'.encode() }}", "'encode' is not supported"));
  CHECK(refused("{{ [1]|select }}", "printing a generator is not supported"));
  CHECK(refused(iterated("0", "loop", 1) + "{{ ns.x.index }}", "after its loop has ended"));
  CHECK(
      refused("{% set ns = namespace() %}{% with %}{% macro m() %}{% endmacro %}{% set ns.m = m %}{% endwith %}"
              "{{ ns.m() }}",
              "calling 'm' after the block"));
}

TEST_CASE("a template's source is bounded in size and depth") {
  CHECK(refused(std::string((1 << 20) + 1, 'a'), "limit of 1MiB"));
  for (const auto* link : {"-", "not ", "1 + ", "a.", "a|", "1 if 1 else ", "1 or "})
    CHECK(refused("{{ " + times(5000, link) + "a }}", "limit of 200 levels"));
  for (const auto* opening : {"(", "f(", "a|d(", "a is eq(", "(1, "})
    CHECK(refused("{{ " + times(5000, opening) + "a" + times(5000, ")") + " }}", "limit of 200 levels"));
  CHECK(refused(times(5000, "{% if 1 %}"), "limit of 200 levels"));
  CHECK(must(run("{% if 0 %}" + times(5000, "{% elif 0 %}") + "{% else %}flat{% endif %}")) == "flat");
}

TEST_CASE("a template's recursion is bounded") {
  CHECK(refused("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "limit of 1000 levels"));
  CHECK(refused("{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}", "limit of 1000 levels"));
  for (const auto* wrapped : {"[ns.x]", "{'a': ns.x}", "[ns.x].count", "joiner(ns.x)"})
    CHECK(refused(iterated("1", wrapped, 1000), "limit of 128 levels"));
}

TEST_CASE("a template's values are bounded in size") {
  CHECK(refused("{{ range(10 ** 12) }}", "limit of 100000 items"));
  CHECK(refused("{{ 9 ** 999999999 }}", "limit of 64 bits"));
  CHECK(refused("{{ [1] * 10 ** 18 }}", "limit of 512MiB"));
  CHECK(refused("{{ '%.999999999f' % 1 }}", "limit of 100 digits"));
  CHECK(refused("{{ dict(*range(5000)) }}", "limit of 1000 arguments"));
  for (const auto* huge :
       {"'ab' * 10 ** 18", "'a'|center(10 ** 18)", "'a'|indent(10 ** 18)", "[1]|tojson(indent=10 ** 18)",
        "'%99999999999999999999s' % 1", "'{:99999999999}'.format(1)", "'1'.zfill(10 ** 18)"})
    CHECK(refused(fmt::format("{{{{ {} }}}}", huge), "limit of 128MiB"));

  const jinja::limits small{.text_bytes = 1 << 20, .memory_bytes = 8 << 20};
  for (const auto* doubled : {"ns.x + ns.x", "ns.x ~ ns.x", "ns.x|replace('a', ns.x)", "[ns.x, ns.x]|join"})
    CHECK(refused(iterated("'aa'", doubled, 100), "limit of 1MiB", small));
  CHECK(refused("{% for i in range(2000) %}{{ 'a' * 1000 }}{% endfor %}", "limit of 1MiB", small));
  CHECK(refused(iterated("[1]", "ns.x + ns.x", 100), "limit of 8MiB", small));
  CHECK(refused(iterated("[]", "ns.x + ['a' * 100000]", 100), "limit of 8MiB", small));
  CHECK(refused("{{ []|slice(10 ** 12)|list }}", "limit of 8MiB", small));
}

TEST_CASE("a template's work is bounded, also where it makes no output") {
  const jinja::limits small{.steps = 100'000};
  for (const auto& source : {
           std::string{"{% set r = range(1000) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}"},
           std::string{"{% macro m(n) %}{{ m(n - 1) ~ m(n - 1) if n }}{% endmacro %}{{ m(60) }}"},
           iterated("'a' * 100000", "ns.x if 'b' not in ns.x", 1000),
           iterated("[1, 1]", "[[ns.x[0], ns.x[0]], [ns.x[1], ns.x[1]]]", 60) + "{{ ns.x[0] == ns.x[1] }}",
       })
    CHECK(refused(source, "limit of 100000 steps", small));
}

// A budget asserts that every value has been freed when it ends.
TEST_CASE("namespaces in cycles and long chains are freed") {
  CHECK(run(iterated("0", "[ns, loop, loop.changed(loop)]", 3)).ok());
  CHECK(run(iterated("0", "namespace(next=ns.x)", 100'000)).ok());
  CHECK(run(iterated("0", "namespace()", 100'000), {.memory_bytes = 8 << 20}).ok());
}

TEST_CASE("indexing a string or a dict takes steps that do not grow with its size") {
  const jinja::limits linear{.steps = 2'000'000};
  const auto text = times(20'000, "é");
  CHECK(must(run("{% for i in range(text|length) %}{{ text[i] }}{% endfor %}", linear, text)) == text);
  CHECK(must(run("{% set d = dict(range(20000)|batch(2)) %}{{ range(20000)|select('in', d)|list|length }}", linear)) ==
        "10000");
}

TEST_CASE("bytes that are not UTF-8 pass through a template") {
  const auto* source = "{{ text|trim|upper }}|{{ text|reverse|length }}|{{ text|list|join }}|{{ text|tojson(true) }}";
  CHECK(must(run(source, {}, "\x80z\xff")) == "\x80Z\xff|2|\x80z\xff|\"\\ufffdz\\ufffd\"");
}

}  // namespace dynamo::test
