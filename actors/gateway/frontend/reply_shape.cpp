#include "actors/gateway/frontend/reply_shape.hpp"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/units.hpp"
#include "text/grammar/grammar.hpp"

namespace dynamo {
namespace {

constexpr std::size_t max_tool_name_bytes = 128;

bool is_tool_name(std::string_view name) {
  const auto fits = [](char c) {
    return absl::ascii_isalnum(c) || std::string_view{"_-.:/"}.find(c) != std::string_view::npos;
  };
  return !name.empty() && name.size() <= max_tool_name_bytes && std::ranges::all_of(name, fits);
}

const json* schema_in(const reply_rules& rules) {
  static const json any_object{{"type", "object"}};
  if (!rules.format)
    return nullptr;
  const auto& schema = member_of(member_of(*rules.format, "json_schema"), "schema");
  return schema.is_null() ? &any_object : &schema;
}

}  // namespace

reply_format format_for(const pb::Model& model, reply_format detected) {
  if (model.reasoning_parser() > 0)
    detected.reasoning = static_cast<reasoning_format>(model.reasoning_parser() - 1);
  else if (detected.tools == tool_format::gpt_oss)
    detected.reasoning = reasoning_format::gpt_oss;
  return detected;
}

absl::Status check_tools(const json* tools, const reply_rules& rules) {
  if (tools == nullptr)
    return rules.needs_call ? bad_field("tool_choice", "asks for a call, but there are no `tools`") : absl::OkStatus();
  if (dump_json(*tools).size() > max_tools_bytes)
    return bad_field("tools", "is larger than the limit of " + format_bytes(max_tools_bytes));
  std::set<std::string> names;
  for (const auto& tool : *tools) {
    const auto field = fmt::format("tools[{}]", names.size());
    const auto& function = member_of(tool, "function");
    const auto name = text_or_empty(member_of(function, "name"));
    if (!is_tool_name(name))
      return bad_field(field, "needs a name of 1 to 128 letters, digits and _ - . : /");
    if (const auto& schema = member_of(function, "parameters"); !schema.is_null() && !schema.is_object())
      return bad_field(field, "must have a JSON Schema, which is an object, for its parameters");
    if (!names.insert(name).second)
      return bad_field(field, fmt::format("has the name {}, like an earlier tool", excerpt(name)));
  }
  if (!rules.only_tool.empty() && !names.contains(rules.only_tool))
    return bad_field("tool_choice", fmt::format("names {}, which is not among the `tools`", excerpt(rules.only_tool)));
  return absl::OkStatus();
}

absl::Status constrain(const reply_rules& rules, const json* tools, const reply_format& format, std::string_view prompt,
                       pb::Sequence& pattern) {
  using calls = reply_constraint::calls;
  if (!rules.format && tools == nullptr)
    return absl::OkStatus();
  const reply_constraint wanted{.schema = schema_in(rules),
                                .tools = tools,
                                .wanted = tools == nullptr   ? calls::none
                                          : rules.needs_call ? calls::required
                                                             : calls::automatic,
                                .only_tool = rules.only_tool,
                                .allows_parallel = rules.allows_parallel};
  auto grammar = make_grammar(wanted, format, prompt);
  if (!grammar.ok())
    return blame(tools == nullptr || (rules.format && !make_grammar({.schema = wanted.schema}, format, prompt).ok())
                     ? "response_format"
                     : "tools",
                 grammar.status());
  if (grammar->empty())
    return absl::OkStatus();
  if (pattern.stop().min_tokens() > 0 || pattern.stop().ignores_eos())
    return bad_field(pattern.stop().ignores_eos() ? "ignore_eos" : "min_tokens",
                     "cannot go with a schema or a forced call, since the reply ends where that does");
  pattern.set_grammar(*std::move(grammar));
  if (tools == nullptr && format.reasoning == reasoning_format::none)
    pattern.set_answer_schema(dump_json(*wanted.schema));
  return absl::OkStatus();
}

std::optional<reply_parser> parser_for(const reply_rules& rules, std::shared_ptr<const json> tools,
                                       const reply_format& format, std::string_view prompt) {
  if (!rules.is_parsed || (!tools && format.reasoning == reasoning_format::none))
    return std::nullopt;
  const bool is_constrained_json = rules.format && !tools;
  return reply_parser{format, std::move(tools), prompt, is_constrained_json};
}

}  // namespace dynamo
