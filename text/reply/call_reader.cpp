#include "text/reply/call_reader.hpp"

#include <nlohmann/json.hpp>
#include <optional>
#include <set>

#include "text/reply/markers.hpp"

namespace dynamo {
namespace {

using maybe_call = std::optional<written_call>;

/// Skips white space, and then `prefix` if it is there.
bool skip_prefix(std::string_view& text, std::string_view prefix) {
  text = markers::trim(text);
  if (!text.starts_with(prefix))
    return false;
  text.remove_prefix(prefix.size());
  return true;
}

bool skip_suffix(std::string_view& text, std::string_view suffix) {
  text = markers::trim(text);
  if (!text.ends_with(suffix))
    return false;
  text.remove_suffix(suffix.size());
  return true;
}

/// Removes `text` up to and including `delimiter`, and returns what was before it.
std::optional<std::string_view> take_before(std::string_view& text, std::string_view delimiter) {
  const auto at = text.find(delimiter);
  if (at == std::string_view::npos)
    return std::nullopt;
  const auto before = text.substr(0, at);
  text.remove_prefix(at + delimiter.size());
  return before;
}

const json* declared_function(const json& tools, std::string_view name) {
  for (const auto& tool : tools)
    if (const auto& function = member_of(tool, "function");
        !name.empty() && text_or_empty(member_of(function, "name")) == name)
      return &function;
  return nullptr;
}

json json_or_null(std::string_view text) {
  return parse_json(text).value_or(json{});
}

maybe_call checked_call(std::string_view name, const json& arguments, const json& tools) {
  name = markers::trim(name);
  if (!arguments.is_object() || !declared_function(tools, name))
    return std::nullopt;
  return written_call{std::string{name}, dump_json(arguments)};
}

maybe_call read_call_object(const json& call, const json& tools) {
  const auto name = text_or_empty(member_of(call, "name"));
  const auto& arguments = member_of(call, call.contains("arguments") ? "arguments" : "parameters");
  if (arguments.is_string())
    return checked_call(name, json_or_null(text_or_empty(arguments)), tools);
  if (call.size() == 1)
    return checked_call(name, json::object(), tools);
  return checked_call(name, arguments, tools);
}

/// Null without a reference that can be followed.
const json* referred_schema(const json& schema, const json& root) {
  const auto target = text_or_empty(member_of(schema, "$ref"));
  if (target == "#")
    return &root;
  std::string_view name = target;
  for (const std::string group : {"$defs", "definitions"})
    if (skip_prefix(name, "#/" + group + "/"))
      return &member_of(member_of(root, group.c_str()), std::string{name}.c_str());
  return nullptr;
}

/// The JSON types that a parameter may have, with "number" for integers too.
class parameter_types {
public:
  parameter_types(const json& schema, const json& root) { add(schema, root); }

  /// The format has no quotes, so only the schema tells the text 42 from the number.
  json value_of(std::string_view text) const {
    const auto word = markers::trim(text);
    auto value = parse_json(word == "True" ? "true" : word == "False" ? "false" : word == "None" ? "null" : word);
    if (!value.ok() || value->is_string() || words_.contains(text) ||
        (names_.contains("string") && !names_.contains(value->type_name())))
      return text;
    return *std::move(value);
  }

private:
  static constexpr int max_visits = 256;

  void add(const json& schema, const json& root) {
    if (++visits_ > max_visits)
      return;
    if (const auto* target = referred_schema(schema, root))
      add(*target, root);
    for (const auto& type : member_of(schema, "type"))
      names_.insert(type == "integer" ? "number" : text_or_empty(type));
    for (const auto& value : member_of(schema, "enum"))
      add_value(value);
    if (schema.contains("const"))
      add_value(member_of(schema, "const"));
    for (const auto* keyword : {"anyOf", "oneOf", "allOf"})
      for (const auto& option : member_of(schema, keyword))
        add(option, root);
  }

  void add_value(const json& value) {
    names_.insert(value.type_name());
    if (value.is_string())
      words_.insert(text_or_empty(value));
  }

  std::set<std::string> names_;
  std::set<std::string, std::less<>> words_;
  int visits_ = 0;
};

maybe_call read_qwen_call(std::string_view text, const json& tools) {
  if (!skip_prefix(text, markers::function) || !skip_suffix(text, markers::function_end))
    return std::nullopt;
  const auto name = take_before(text, ">").value_or("");
  const auto* function = declared_function(tools, name);
  if (!function)
    return std::nullopt;
  const auto& root = member_of(*function, "parameters");
  const auto* referred = referred_schema(root, root);
  const auto& properties = member_of(referred != nullptr ? *referred : root, "properties");
  std::string members;
  while (skip_prefix(text, markers::parameter)) {
    const std::string key{take_before(text, ">").value_or("")};
    auto value = take_before(text, markers::parameter_end);
    if (key.empty() || !value)
      return std::nullopt;
    value->remove_prefix(value->starts_with('\n') ? 1 : 0);
    value->remove_suffix(value->ends_with('\n') ? 1 : 0);
    const auto& declared = member_of(properties, key.c_str());
    const parameter_types types{declared.is_null() ? member_of(root, "additionalProperties") : declared, root};
    members += (members.empty() ? "" : ",") + dump_json(key) + ":" + dump_json(types.value_of(*value));
  }
  return text.empty() ? checked_call(name, json_or_null("{" + members + "}"), tools) : std::nullopt;
}

maybe_call read_deepseek_call(std::string_view text, const json& tools) {
  if (!skip_prefix(text, markers::deepseek_call) || !skip_suffix(text, markers::deepseek_call_end))
    return std::nullopt;
  auto name = take_before(text, markers::deepseek_separator);
  if (name == "function" && skip_suffix(text, "```"))
    name = take_before(text, "```json");
  return checked_call(name.value_or(""), json_or_null(text), tools);
}

maybe_call read_later_mistral_call(std::string_view text, const json& tools) {
  const auto brace = std::min(text.find('{'), text.size());
  const auto name = text.substr(0, std::min(brace, text.find('[')));
  return checked_call(name, json_or_null(text.substr(brace)), tools);
}

maybe_call read_channel_call(std::string_view text, const json& tools) {
  auto header = take_before(text, markers::message).value_or("");
  if (!take_before(header, markers::recipient))
    return std::nullopt;
  return checked_call(header.substr(0, header.find_first_of(" <\n")), json_or_null(text), tools);
}

std::vector<written_call> read_call_list(const json& list, const json& tools) {
  std::vector<written_call> calls;
  for (const auto& item : list) {
    auto call = read_call_object(item, tools);
    if (!call)
      return {};
    calls.push_back(*std::move(call));
  }
  return calls;
}

}  // namespace

std::vector<written_call> read_calls(tool_format format, std::string_view text, const json& tools) {
  maybe_call call;
  if (format == tool_format::gpt_oss) {
    call = read_channel_call(text, tools);
  } else if (format == tool_format::llama3) {
    call = read_call_object(json_or_null(text), tools);
  } else if (skip_prefix(text, markers::mistral_calls)) {
    if (markers::trim(text).starts_with('['))
      return read_call_list(json_or_null(text), tools);
    call = read_later_mistral_call(text, tools);
  } else if (!skip_prefix(text, markers::tool_call)) {
    call = read_deepseek_call(text, tools);
  } else if (skip_suffix(text, markers::tool_call_end)) {
    const bool has_tags = format == tool_format::qwen3_coder && !markers::trim(text).starts_with('{');
    call = has_tags ? read_qwen_call(text, tools) : read_call_object(json_or_null(text), tools);
  }
  if (!call)
    return {};
  return {*std::move(call)};
}

}  // namespace dynamo
