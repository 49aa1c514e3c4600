"""The inputs of templates.py: conversations for the templates of real models, and small templates of our own."""

from typing import Any

Message = dict[str, Any]


def say(role: str, content: Any, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def calls(*arguments: Any, content: str | None = "", id_prefix: str = "call0000", **more: Any) -> Message:
    tool_calls = [
        {"id": f"{id_prefix}{i}", "type": "function", "function": {"name": "forecast", "arguments": given}}
        for i, given in enumerate(arguments)
    ]
    return say("assistant", content, tool_calls=tool_calls, **more)


def result(index: int, content: Any) -> Message:
    return say("tool", content, tool_call_id=f"call0000{index}", name="forecast")


def tool(name: str, description: str, **properties: Any) -> dict[str, Any]:
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


FORECAST = tool(
    "forecast",
    "Tomorrow's weather <in °C> & more",
    city={"type": "string", "description": 'A name such as "Zürich"'},
    unit={"type": "string", "enum": ["C", "F"], "default": "C"},
    days={"type": "integer", "minimum": 1, "maximum": 2**64 - 1, "default": 3},
)
BOOKING = tool(
    "book",
    "Books a trip.\nAsk first.",
    stops={"type": "array", "items": {"type": "object", "properties": {"at": {"type": "string"}}, "required": ["at"]}},
    tags={"type": "array", "items": {"type": "string"}, "nullable": True},
    Budget={"type": ["number", "null"], "default": 1e-07},
    seat={"oneOf": [{"type": "string", "description": "A label"}, {"type": "boolean"}]},
    who={"type": "object", "description": "The traveller", "properties": {"age": {"type": "number"}}},
)
SYSTEM = say("system", "Be brief.")
QUESTION = say("user", "Will it rain?")
TURNS = [QUESTION, say("assistant", " Where? \n"), say("user", "\tIn Oslo. ")]
OSLO = {"city": "Oslo", "days": 2, "hourly": True, "near": [59.9, 10.0, None], "how": {"b": "é", "a": {}}}
THOUGHTS = [QUESTION, say("assistant", "<think>\nHm.\n</think>\n\nNo."), say("user", "Sure?")]
PARTS = [{"type": "text", "text": " Look: "}, {"type": "image"}, {"type": "text", "text": 'it\'s "grey"'}]

CONVERSATIONS: dict[str, dict[str, Any]] = {
    "question": {"messages": [QUESTION]},
    "system": {"messages": [SYSTEM, QUESTION]},
    "developer": {"messages": [say("developer", "Be kind. /no_think"), QUESTION]},
    "turns": {"messages": [SYSTEM, *TURNS]},
    "finished": {"messages": [*TURNS, say("assistant", "Yes.")], "add_generation_prompt": False},
    "unicode": {"messages": [say("user", "\u3000안녕 👩‍👩‍👧 e\u0301 {{ x }} \\n\r\n\x00\u00a0"), *TURNS[1:]]},
    "empty": {"messages": [say("system", ""), say("user", "")]},
    "same_role_twice": {"messages": [QUESTION, QUESTION]},
    "unknown_role": {"messages": [QUESTION, say("narrator", "Later."), QUESTION]},
    "parts": {"messages": [say("user", PARTS)]},
    "no_tools": {"messages": [QUESTION], "tools": []},
    "tools": {"messages": [QUESTION], "tools": [FORECAST]},
    "nested_tools": {"messages": [SYSTEM, *TURNS], "tools": [FORECAST, BOOKING]},
    "tools_without_user": {"messages": [SYSTEM], "tools": [FORECAST]},
    "call": {"messages": [SYSTEM, QUESTION, calls(OSLO), result(0, '{"rain": "多"}')], "tools": [FORECAST]},
    "call_answered": {
        "messages": [QUESTION, calls(OSLO, content="Looking."), result(0, "Wet"), say("assistant", "Yes."), QUESTION],
        "tools": [FORECAST],
    },
    "call_without_content": {"messages": [QUESTION, calls({}, content=None), result(0, "Dry")], "tools": [FORECAST]},
    "call_as_text": {"messages": [QUESTION, calls('{"city": "Oslo"}'), result(0, "Dry")], "tools": [FORECAST]},
    "call_with_short_id": {"messages": [QUESTION, calls(OSLO, id_prefix="c")], "tools": [FORECAST]},
    "parallel_calls": {
        "messages": [QUESTION, calls(OSLO, {"city": "Rome"}), result(0, "Wet"), result(1, "Dry")],
        "tools": [FORECAST],
    },
    "result_as_object": {"messages": [QUESTION, calls(OSLO), result(0, {"mm": 1.5})], "tools": [FORECAST]},
    "result_without_call": {"messages": [QUESTION, result(0, "Wet")]},
    "reasoning": {"messages": [QUESTION, calls(OSLO, reasoning_content="Ask."), result(0, "Wet")], "tools": [FORECAST]},
    "thinking_on": {"messages": THOUGHTS, "variables": {"enable_thinking": True, "thinking": True}},
    "thinking_off": {"messages": THOUGHTS, "variables": {"enable_thinking": False, "thinking": False}},
    "switches": {
        "messages": [SYSTEM, QUESTION],
        "tools": [FORECAST],
        "variables": {
            "reasoning_effort": "high",
            "builtin_tools": ["browser", "python", "code_interpreter"],
            "tools_in_user_message": False,
            "date_string": "1 May 2030",
            "bos_token": "[start]",
        },
    },
}

SNIPPET_INPUT: dict[str, Any] = {
    "messages": [SYSTEM, say("user", "Hi", name=None), say("assistant", "Yo", reasoning="Hm")],
    "variables": {
        "s": "  Héllo, wörld 🌍\u3000",
        "xs": [3, 1, 2],
        "d": {"b": 1, "A": [1.0, None, True], "items": "it's"},
        "users": [{"n": "bo", "age": 30, "at": {"c": "X"}}, {"n": "Al", "age": 4}, {"n": "cy", "age": 30, "at": {}}],
    },
}

# One template a line, however long.
LINES = r"""
{{ messages }} {{ tools }} {{ documents }} {{ add_generation_prompt }} {{ bos_token }}{{ eos_token }}{{ pad_token }}
{{ 1_000 }} {{ 0x1F }} {{ 0b11 }} {{ 0o17 }} {{ 1e3 }} {{ 2.5E-3 }} {{ 'a' "b" }} {{ True }} {{ none }} {{ 1, 2 }}
{{ 'a\tb\x41\u00e9\U0001F600\101\q\\\'' }} {{ "}}" }} {{ {'a': {'b': 1}} }} {{ [[1, 2]].0.1 }} {{ () }} {{ (1,) }}
{{ [0.1, 1.0, -0.0, 1e15, 1e16, 1e-4, 1e-5, 1 / 3, 1e308 * 10, 123456789.125] }} {{ 18446744073709551615 }}
{{ ["it's", 'a"b', 'both\'"', '\n\t\\\x00\x7f\xa0é\u200b🌍\U000e0001', nothing, 'x'|safe] }} {{ d }} {{ {1: (2, 3)} }}
{{ 7 // 2 }} {{ -7 // 2 }} {{ 7 % -3 }} {{ -7.5 % 2 }} {{ 7.5 // 2 }} {{ 4 / 2 }} {{ 2 ** 10 }} {{ 2 ** -1 }}
{{ 2 ** 3 ** 2 }} {{ -xs[0] ** 2 }} {{ 1 + 2 * 3 }} {{ 1 ~ 2 * 3 }} {{ true + true }} {{ +1 }} {{ -1|abs }}
{{ 'ab' * 3 }} {{ 2 * [1] }} {{ 'a' * -1 }} {{ xs + [4] }} {{ (1,) + (2,) }} {{ none ~ nothing ~ 1.0 }}
{{ 1 < 2 < 3 }} {{ 3 > 2 > 2 }} {{ 1 == 1.0 == true }} {{ [1, 2] < [1, 3] }} {{ 'é' > 'z' }} {{ [1] == (1,) }}
{{ {'a': 1, 'b': 2} == {'b': 2, 'a': 1} }} {{ nothing == missing }} {{ nothing == none }} {{ not 1 == 2 }}
{{ 'ö' in s }} {{ 'b' in d }} {{ 4 not in xs }} {{ 1 in nothing }} {{ '' in '' }} {{ nothing in xs }}
{{ 0 or '' or 'x' }} {{ 1 and [] }} {{ none or nothing }} {{ 'a' if false }} {{ 1 if 0 else 2 if 0 else 3 }}
{{ s|length }} {{ s[3] }} {{ s[-2] }} {{ s[99] }} {{ s[3:8] }} {{ s[::-1] }} {{ s[-4::-3] }} {{ s[5:2] }} {{ s[:99] }}
{% set t = 'aé🌍' * 50 %}{{ t[31:35] }} {{ t[64] }} {{ t[-1] }} {{ t[147:] }} {{ t|length }}
{{ xs[1:] }} {{ xs[:-1] }} {{ xs[::2] }} {{ xs[-9:9] }} {{ xs[none:2] }} {{ xs[true] }} {{ xs['a'] }} {{ xs[1.0] }}
{{ d.b }} {{ d['items'] }} {{ d.items is callable }} {{ d['keys'] is defined }} {{ d.pop is defined }} {{ none.x }}
{{ nothing }}{{ nothing|length }} {{ nothing|list }} {{ nothing|trim }} {{ nothing|items|list }} {{ nothing|first }}
{{ nothing.x }}
{{ d.missing.x }}
{{ nothing[0] }}
{{ nothing + 'a' }}
{{ nothing() }}
{{ nothing < 1 }}
{{ nothing|tojson }}
{{ nothing|int }}
{{ 'a' + 1 }}
{{ 'a' + none }}
{{ 1 in 'a' }}
{{ 'a' in none }}
{{ xs in d }}
{{ 1 / 0 }}
{{ xs[::0] }}
{{ tools[1:] }}
{{ none|length }}
{{ xs.append(1) }}
{{ d.update({}) }}
{{ s.__class__.__name__ }}
{{ range(100001)|length }}
{% for x in none %}{% endfor %}
{% set a, b = xs %}
{% set d.x = 1 %}
{{ raise_exception('No ' ~ xs) }}
{% if false %}{{ 1|nonsense }}{% endif %}{{ (1 is nonsense) if false }}ok
{% if true %}{{ 1|nonsense }}{% endif %}
{{ 1|nonsense }}
{{ 1 + }}
{{ (1 }}
{{ 'a }}
{{ f(a=1, 2) }}
{% if 1 %}
{% if 1 %}{% endfor %}
{% break %}
{% for x in xs %}{% macro m() %}{% break %}{% endmacro %}{% endfor %}
{% set true = 1 %}
{% do xs.append(1) %}
{# open
{% raw %}open
{% for x in xs %}{{ loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last }}{% endfor %}
{% for x in xs %}{{ loop.previtem }}<{{ loop.nextitem }}{{ loop.cycle('a', 'b') }}{{ loop.changed(x > 2) }}{% endfor %}
{% for x in xs if x > 1 %}{{ x }}/{{ loop.length }}{{ loop.last }} {% else %}none{% endfor %}
{% for x in [] %}a{% else %}b{% endfor %}{% for x in xs %}{% break %}{% else %}c{% endfor %}
{% for x in range(9) %}{% if x is odd %}{% continue %}{% elif x > 5 %}{% break %}{% endif %}{{ x }}{% endfor %}
{% set ns = namespace(on=true) %}{% for x in xs if ns.on %}{{ x }}{% set ns.on = x != 1 %}{% endfor %}
{% for k, v in d.items() %}{{ k }}={{ v }};{% endfor %}{% for a, (b, c) in [(1, 'é🌍')] %}{{ c }}{% endfor %}
{% for k in d %}{{ k }}{% endfor %}{% for c in 'é🌍' %}[{{ c }}]{% endfor %}{% for x in nothing %}x{% endfor %}
{% for x in [1, [2, [3]]] recursive %}{{ loop(x) if x is iterable else x ~ '@' ~ loop.depth }};{% endfor %}
{% for a in xs %}{% set up = loop %}{% for b in xs if loop.first %}{{ up.index }}{{ loop.index }}{% endfor %}{% endfor %}
{% set n = 0 %}{% for x in xs %}{{ n }}{% set n = n + x %}{{ n }}{% endfor %}{{ n }}{{ x }}
{% for x in xs %}{% if loop.first %}{% set k = 1 %}{% endif %}[{{ k }}]{% endfor %}{% if 1 %}{% set j = 2 %}{% endif %}{{ j }}
{% set ns = namespace({'a': 1}, b=2) %}{% for x in xs %}{% set ns.a = ns.a * x %}{% endfor %}{{ ns.a, ns['b'], ns.c }}
{% set ns = namespace() %}{% set ns.me = ns %}{% set ns.a, b = 1, 2 %}{{ ns.me.me.a }}{{ b }}
{% set t %} a {{ xs }} {% set hidden = 1 %}{% endset %}[{{ t }}{{ hidden }}]{% set u | trim | upper %} b {% endset %}{{ u }}
{% filter upper | replace('A', '4') %}a{{ s }}{% endfilter %}{% with a = 1, xs = xs[0] %}{{ a + xs }}{% endwith %}{{ a }}
{% generation %}{% set g = 1 %}a{{ g }}{% endgeneration %}{{ g }}
{% macro m(a, b=a * 2, c=none) %}{{ a, b, c }}{% endmacro %}{{ m(1) }}{{ m(1, c=3) }}{{ m(b=0) }}{{ m(*xs) }}{{ m(**{'a': 2}) }}
{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(60)|length }}
{% macro m() %}{{ v }}{{ x }}{% set v = 9 %}{% endmacro %}{% set v = 1 %}{% for x in xs %}{{ m() }}{% endfor %}{{ v }}
{% macro m(a) %}{{ varargs }}{{ kwargs }}{% endmacro %}{{ m(1, 2, z=3) }}
{% macro m() %}<{{ caller(1) }}>{% endmacro %}{% for x in xs %}{% call(a, b=2) m() %}{{ a, b, x }}{% endcall %}{% endfor %}
{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}
{% macro m(a) %}{% endmacro %}{{ m(b=2) }}
{{ range(3)|list }} {{ range(5, 0, -2)|list }} {{ range(2, 2)|list }} {{ range(9)[2:4]|list }} {{ dict([(1, 2)], a=3) }}
{% set j = joiner('|') %}{% for x in xs %}{{ j() }}{{ x }}{% endfor %} {{ strftime_now('%d %b %Y, %A %-d %H:%M:%S.%f%z %%f') }}
{{ d|tojson }} {{ s|tojson }} {{ s|tojson(ensure_ascii=true) }} {{ '<"\\\n\x01\x7f>'|tojson }} {{ {1: 2, none: ()}|tojson }}
{{ d|tojson(indent=2, sort_keys=true) }} {{ [[], {}]|tojson(indent='\t') }} {{ xs|tojson(indent=0) }}
{{ d|tojson(separators=(',', ':')) }} {{ [1e308 * 10, 1e-7]|tojson }}
{{ d.keys()|tojson }}
{{ nothing|default('a') }} {{ none|default('a') }} {{ ''|d('a', true) }} {{ 0|default(1, boolean=true) }}
[{{ s|trim }}] {{ 'éaé'|trim('é') }} {{ none|trim }} {{ s|upper }} {{ s|lower }} {{ 'éA b'|capitalize }} {{ xs|string }}
{{ "it's a-b_c (d"|title }} {{ "it's a-b_c".title() }} {{ 'straße ﬁn ǆᾈ'|upper }} {{ 'ΟΔΟΣ İ'|lower }} {{ s|wordcount }}
{{ 'a\n\nb\n'|indent }}|{{ 'a\n\nb'|indent(2, true) }}|{{ 'a\r\n\nb'|indent('>', blank=true) }}|{{ 'é'|center(4) }}|
{{ 'aaa'|replace('a', 1, 2) }} {{ 'éb'|replace('', '-') }} {{ 'one two three four'|truncate(12, leeway=0) }}
{{ '%s %r %5d|%-5s|%05.1f %x %+e %%'|format(xs, 'a', 4.7, 'é', -2.25, 255, 1234.5) }} {{ '%(a)s'|format(a=1) }}
{{ '%s' % xs }} {{ '%s-%.2s' % (1, 'éèe') }} {{ '%(b)03d' % d }} {{ '%g' % 1e-5 }}
{{ '%s %s' % 1 }}
{{ '{} {} {{}}'.format(1, none) }} {{ '{1}{0!r}{k[A][0]}{k.b}'.format('a', 'b', k=d) }}
{{ '{:>4}|{:é^5}|{:04d}|{:.2f}|{:,}|{:+.1%}|{:<3}|{:b}'.format('a', 'b', -7, 2.675, 1234567, 0.25, 1, 5) }}
{{ ' 12 '|int }} {{ '1.9'|int }} {{ 'x'|int(7) }} {{ '0xff'|int(base=16) }} {{ -2.7|int }} {{ none|int }} {{ '1e2'|float }}
{{ 2.5|round }} {{ 2.675|round(2) }} {{ 7|round }} {{ 2.1|round(0, 'ceil') }} {{ 1250|round(-2) }} {{ 'x'|float }}
{{ '<a href="x">&\''|e }} {{ '<'|safe|e }} {{ '<'|safe|forceescape }} {{ '<' + '>'|safe + '"' }} {{ '<' ~ '>'|safe }}
{{ xs|first }} {{ xs|last }} {{ s|last }} {{ d|first }} {{ []|last }} {{ xs|min }} {{ ['a', 'B']|max }} {{ xs|sum }}
{{ xs|sort }} {{ ['b', 'A', 'a']|sort(reverse=true) }} {{ users|sort(attribute='age,n')|join(',', 'n') }}
{{ d|dictsort }} {{ {'a': 2, 'B': 1}|dictsort(true) }} {{ {'a': 2, 'b': 1}|dictsort(by='value') }} {{ d|items|list }}
{{ ['a', 'A', 1, 1.0]|unique|list }} {{ users|unique(attribute='age')|list|length }} {{ (range(20)|list * 2)|unique|sum }}
{{ users|map(attribute='n')|map('upper')|join('-') }} {{ users|map(attribute='at.c', default='?')|list }}
{{ users|selectattr('age', 'gt', 5)|rejectattr('at')|list }} {{ users|selectattr('at', 'undefined')|first }}
{{ xs|select('odd')|list }} {{ xs|reject('in', [1])|list }} {{ [0, 1, '']|select|list }} {{ none|select|list }}
{% set g = xs|select('gt', 9) %}{{ 'true' if g }} {% set g = xs|map('string') %}{{ g|first }}{{ g|list }}{{ g|list }}
{{ xs|select|length }}
{{ xs|map('nonsense')|list }}
{{ [1, 'a']|sort }}
{{ xs|reverse|list }} {{ 'é🌍'|reverse }} {{ xs|batch(2, 0)|list }} {{ range(5)|slice(3, 0)|list }} {{ d|attr('b') }}
{{ users|sum(attribute='age', start=1) }} {{ users|max(attribute='age') }} {{ 'é🌍'|list }} {{ [none, 1.0]|join }}
{% for v in [nothing, none, true, 1, 1.0, '', [], {}] %}{{ v is iterable, v is sequence, v is mapping }}{% endfor %}
{% for v in [none, true, 1, 1.0] %}{{ v is number, v is integer, v is float, v is boolean, v is true }}{% endfor %}
{{ 6 is divisibleby 3 }} {{ 1 is not in xs }} {{ 2 is even }} {{ 'é' is lower }} {{ 0 is sameas false }} {{ 'd' is filter }}
{{ s.strip() }}|{{ s.lstrip() }}|{{ s.rstrip('\u3000🌍') }}|{{ s.startswith(('x', ' ')) }}{{ s.endswith('ö', 0, 11) }}
{{ s.split() }} {{ 'a,b,,'.split(',') }} {{ ' a b c '.split(none, 1) }} {{ ' a b c '.rsplit(maxsplit=1) }} {{ ''.split(',') }}
{{ 'aaa'.rsplit('aa') }} {{ 'a.b.c'.rsplit('.', 1) }} {{ 'a\r\nb\u2028\n'.splitlines() }} {{ 'a\nb'.splitlines(true) }}
{{ s.find('w') }} {{ s.rfind('l') }} {{ s.find('l', 6) }} {{ s.find('z') }} {{ s.count('l') }} {{ s.index('🌍') }}
{{ 'a=b=c'.partition('=') }} {{ 'a=b=c'.rpartition('=') }} {{ 'ab'.removeprefix('a') }} {{ 'ab'.removesuffix('b') }}
{{ '-'.join(d) }} {{ 'é'.ljust(3, '.') }} {{ 'é'.rjust(3) }} {{ '-7'.zfill(4) }} {{ '12'.isdigit() }} {{ ''.isalpha() }}
{{ 'a'.split('') }}
{{ ','.join(xs) }}
{{ d.get('b') }} {{ d.get('z') }} {{ d.get('z', 0) }} {{ d.values()|list }} {{ xs.index(2) }} {{ xs.count(1) }}
"""  # noqa: E501

WHITE_SPACE = [
    "a\n",
    "a\n\n",
    "a\r\nb\rc\r\n",
    "{{ 'a\r\nb\\\nc' }}",
    "  {% if true %}\n  a\n\t{% endif %}\n\nb",
    "a  {% if true %}  \nb{% endif %} c\n  {{ 1 }}\n  {{ 2 }}  {% if true %}{% endif %}",
    "a \n {%- if true -%} \n b \u3000{{- 1 -}} \n {%- endif %}",
    "  {%+ if true +%}\na{% endif %}\n  {% if true %}\n  {% endif %}",
    "a\n  {# one #}\nb {#- two\n -#} c\n  {#+ three +#}\nd{##}",
    "  {% raw %}\n{{ a }}{% if %}\n  {% endraw %}\nb {%- raw -%} c {%- endraw -%} d",
    "{ a } }} %} {",
]

SNIPPETS = [*WHITE_SPACE, *LINES.strip().split("\n")]
