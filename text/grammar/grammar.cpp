#include "text/grammar/grammar.hpp"

#include <algorithm>
#include <optional>

#include "text/grammar/parameter_tags.hpp"
#include "text/grammar/schema.hpp"
#include "text/grammar/tags.hpp"
#include "text/reply/markers.hpp"
#include "text/utf8.hpp"

namespace dynamo {
namespace {

constexpr std::size_t max_constrained_tools = 128;

struct tool_grammar {
  std::string name;
  json arguments;
};

bool is_strict_tool(const json& tool) {
  return member_of(member_of(tool, "function"), "strict") == true;
}

/// The format that the prompt asks for.
tool_format written_format(const reply_format& format) {
  if (format.reasoning == reasoning_format::gpt_oss)
    return tool_format::gpt_oss;
  return format.tools == tool_format::deepseek && !format.template_has_tools ? tool_format::hermes : format.tools;
}

bool describes_objects(const json& schema, const json& root) {
  const auto& target = without_references(schema, root);
  const auto is_object = [&](const json& option) {
    return member_of(without_references(option, root), "type") == "object";
  };
  return is_object(target) || (target.contains("anyOf") && std::ranges::all_of(target["anyOf"], is_object));
}

absl::StatusOr<json> arguments_tag(const json& parameters, tool_format format, const std::string& path,
                                   schema_usage& usage) {
  const json no_parameters{{"type", "object"}, {"additionalProperties", false}};
  DYNAMO_ASSIGN_OR_RETURN(auto schema,
                          enforceable_schema(parameters.empty() ? no_parameters : parameters, path, usage));
  if (!describes_objects(schema, schema))
    return invalid("{}: `type` must be \"object\"", path);
  if (format == tool_format::qwen3_coder)
    return parameter_tags(schema, path, usage);
  return tags::instance_of(std::move(schema));
}

absl::StatusOr<std::vector<tool_grammar>> tool_grammars(const reply_constraint& constraint, tool_format format,
                                                        bool is_required, schema_usage& usage) {
  if (constraint.only_tool.empty() && constraint.tools->size() > max_constrained_tools)
    return invalid("tools: constrained calls have a limit of {} tools", max_constrained_tools);
  std::vector<tool_grammar> grammars;
  // Strict tools have the first claim on the limits.
  for (const bool is_strict : {true, false}) {
    for (std::size_t i = 0; i < constraint.tools->size(); ++i) {
      const auto& tool = element_of(*constraint.tools, i);
      const auto& function = member_of(tool, "function");
      auto name = text_or_empty(member_of(function, "name"));
      if (is_strict_tool(tool) != is_strict || (!constraint.only_tool.empty() && name != constraint.only_tool))
        continue;
      if (name.empty() || name.find_first_of(" \t\r\n<>[]{}\"\\") != std::string::npos)
        return invalid("tools[{}].function.name: a call cannot name {}", i, excerpt(name));
      const auto path = fmt::format("tools[{}].function.parameters", i);
      absl::StatusOr<json> arguments;
      auto with_tool = usage;
      if (is_strict || is_required)
        arguments = arguments_tag(member_of(function, "parameters"), format, path, with_tool);
      if (arguments.ok()) {
        usage = with_tool;
      } else if (!is_strict) {
        schema_usage uncounted;
        arguments = arguments_tag({{"type", "object"}}, format, path, uncounted);
      }
      DYNAMO_RETURN_IF_ERROR(arguments.status());
      grammars.push_back({std::move(name), *std::move(arguments)});
    }
  }
  if (grammars.empty())
    return invalid("tool_choice: there is no tool named {}", excerpt(constraint.only_tool));
  return grammars;
}

json channel_header_tag(std::string_view channel) {
  return tags::sequence({tags::literal(markers::channel), tags::literal(channel), tags::literal(markers::message)});
}

/// Models put the recipient after the channel, and the template puts it before.
json channel_call_header_tag(const std::string& name) {
  using namespace tags;
  const auto recipient = literal(fmt::format(" {}{}", markers::recipient, name));
  const auto channel = sequence({literal(markers::channel), literal("commentary")});
  return sequence({one_of({sequence({channel, recipient}), sequence({recipient, channel})}),
                   maybe(sequence({literal(" "), maybe(literal(markers::constrain)), literal("json")})),
                   literal(markers::message)});
}

json call_tag(const tool_grammar& tool, tool_format format, bool has_later_spelling) {
  using namespace tags;
  const auto object_start = [&](std::string_view key) {
    return fmt::format(R"({{"name": "{}", "{}": )", tool.name, key);
  };
  switch (format) {
    case tool_format::hermes:
      return sequence({literal(markers::tool_call), literal("\n" + object_start("arguments")), tool.arguments,
                       literal("}\n"), literal(markers::tool_call_end)});
    case tool_format::qwen3_coder:
      return sequence({literal(markers::tool_call), literal("\n<function=" + tool.name + ">\n"), tool.arguments,
                       literal("</function>\n"), literal(markers::tool_call_end)});
    case tool_format::llama3:
      return sequence(
          {maybe(literal(markers::python_tag)), literal(object_start("parameters")), tool.arguments, literal("}")});
    case tool_format::mistral:
      if (has_later_spelling)
        return sequence({literal(markers::mistral_calls), literal(tool.name),
                         maybe(sequence({literal(markers::mistral_id), regex("[a-zA-Z0-9]{9}")})),
                         literal(markers::mistral_arguments), tool.arguments});
      return sequence({literal(object_start("arguments")), tool.arguments, regex(R"((, "id": "[a-zA-Z0-9]{9}")?\})")});
    case tool_format::deepseek:
      if (has_later_spelling)
        return sequence({literal(markers::deepseek_call), literal(tool.name), literal(markers::deepseek_separator),
                         tool.arguments, literal(markers::deepseek_call_end)});
      return sequence({literal(markers::deepseek_call), literal("function"), literal(markers::deepseek_separator),
                       literal(tool.name + "\n```json\n"), tool.arguments, literal("\n```"),
                       literal(markers::deepseek_call_end)});
    case tool_format::gpt_oss:
      break;
  }
  return sequence({channel_call_header_tag(tool.name), tool.arguments});
}

json calls_tag(const std::vector<tool_grammar>& tools, tool_format format, bool has_later_spelling,
               bool allows_parallel) {
  using namespace tags;
  std::vector<json> options;
  options.reserve(tools.size());
  for (const auto& tool : tools)
    options.push_back(call_tag(tool, format, has_later_spelling));
  auto calls = one_of(std::move(options));
  const bool is_list = format == tool_format::mistral && !has_later_spelling;
  // The templates of Llama 3 and gpt-oss can show only one call in a turn.
  if (allows_parallel && format != tool_format::llama3 && format != tool_format::gpt_oss)
    calls = is_list ? sequence({calls, any_number_of(sequence({literal(", "), calls}))})
                    : one_or_more(sequence({std::move(calls), maybe(literal("\n"))}));
  if (is_list)
    return sequence({literal(markers::mistral_calls), regex(R"( ?\[)"), std::move(calls), literal("]")});
  if (format == tool_format::deepseek)
    return sequence({literal(markers::deepseek_calls), std::move(calls), literal(markers::deepseek_calls_end)});
  return calls;
}

/// Text that starts no call.
json free_text_tag(const reply_format& format) {
  switch (format.tools) {
    case tool_format::llama3:
      return tags::text_without({markers::python_tag, R"({"name")"});
    case tool_format::mistral:
      return tags::text_without({markers::mistral_calls});
    case tool_format::deepseek:
      return tags::text_without({markers::deepseek_calls, markers::deepseek_call, markers::tool_call});
    default:
      return tags::text_without({markers::tool_call});
  }
}

json think_reply_tag(std::optional<json> document, std::optional<json> calls, bool allows_text,
                     const reply_format& format, std::string_view prompt) {
  using namespace tags;
  std::vector<json> options;
  if (document)
    options.push_back(*std::move(document));
  if (calls)
    options.push_back(allows_text ? sequence({free_text_tag(format), maybe(*std::move(calls))}) : *std::move(calls));
  auto answer = one_of(std::move(options));
  const auto ending = markers::trim(prompt);
  if (format.reasoning == reasoning_format::none || ending.ends_with(markers::think_end))
    return answer;
  auto reasoning = sequence({text_without({markers::think_end}), literal(markers::think_end), regex(R"(\n{0,2})")});
  if (!ending.ends_with(markers::think))
    reasoning = maybe(sequence({literal(markers::think), std::move(reasoning)}));
  return sequence({std::move(reasoning), std::move(answer)});
}

json channel_reply_tag(std::optional<json> document, std::optional<json> calls, bool allows_text,
                       std::string_view prompt) {
  using namespace tags;
  const auto text = text_without(
      {markers::start, markers::channel, markers::constrain, markers::message, markers::end, markers::call});
  const auto next_message = sequence({literal(markers::end), literal(markers::start), literal("assistant")});
  if (allows_text)
    document = text;
  const auto header = markers::open_header(prompt);
  if (document && header.find("final") != std::string_view::npos)
    return *std::move(document);
  std::vector<json> options;
  if (document)
    options.push_back(sequence({literal(markers::channel), literal("final"),
                                maybe(sequence({literal(" "), literal(markers::constrain), literal("json")})),
                                literal(markers::message), *std::move(document)}));
  if (calls && allows_text)
    calls = sequence({maybe(sequence({channel_header_tag("commentary"), text, next_message})), *std::move(calls)});
  if (calls)
    options.push_back(*std::move(calls));
  auto reasoning = sequence({text, next_message});
  if (header.empty())
    reasoning = maybe(sequence({channel_header_tag("analysis"), std::move(reasoning)}));
  return sequence({std::move(reasoning), one_of(std::move(options))});
}

}  // namespace

absl::StatusOr<std::string> make_grammar(const reply_constraint& constraint, const reply_format& format,
                                         std::string_view prompt) {
  const bool wants_calls = constraint.wanted != reply_constraint::calls::none;
  const bool has_tools = wants_calls && constraint.tools && constraint.tools->is_array() && !constraint.tools->empty();
  const bool is_required = constraint.wanted == reply_constraint::calls::required;
  if (is_required && !has_tools)
    return invalid("tool_choice: a call is required, but there are no tools");
  if (!constraint.schema && !is_required && (!has_tools || std::ranges::none_of(*constraint.tools, is_strict_tool)))
    return std::string{};

  const auto written = written_format(format);
  schema_usage usage;
  std::optional<json> document;
  if (constraint.schema) {
    DYNAMO_ASSIGN_OR_RETURN(auto schema, enforceable_schema(*constraint.schema, "schema", usage));
    if (!is_required)
      document = tags::instance_of(std::move(schema));
  }
  std::optional<json> calls;
  if (has_tools) {
    DYNAMO_ASSIGN_OR_RETURN(const auto tools, tool_grammars(constraint, written, is_required, usage));
    calls = calls_tag(tools, written, format.has_later_spelling,
                      constraint.allows_parallel && constraint.only_tool.empty());
  }
  const bool allows_text = !is_required && !document;
  auto reply = written == tool_format::gpt_oss
                   ? channel_reply_tag(std::move(document), std::move(calls), allows_text, prompt)
                   : think_reply_tag(std::move(document), std::move(calls), allows_text, format, prompt);
  return dump_json({{"type", "structural_tag"}, {"format", std::move(reply)}});
}

}  // namespace dynamo
