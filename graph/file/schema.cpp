#include "graph/file/schema.hpp"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/json.hpp"
#include "graph/api/kinds.hpp"
#include "graph/file/key_table.hpp"
#include "graph/file/keys.hpp"

namespace dynamo::graph_file {
namespace {

/// YAML gives a type to much that the program reads as text.
json any_scalar_schema() {
  return {{"type", {"string", "number", "boolean"}}};
}

/// What YAML makes of a word.
json as_yaml_reads(std::string_view word) {
  const std::string text{word};
  if (std::uint64_t number = 0; absl::SimpleAtoi(text, &number))
    return number;
  if (double real = 0;
      !text.empty() && text.find_first_not_of("0123456789.") == std::string::npos && absl::SimpleAtod(text, &real))
    return real;
  return text == "true" || text == "false" ? json(text == "true") : json(text);
}

json words_schema(const names& words) {
  auto values = json::array();
  for (const auto word : words)
    values.push_back(as_yaml_reads(word));
  return {{"enum", std::move(values)}};
}

/// Whether the file's reader turns such YAML into the key's text.
bool key_takes_yaml(std::string_view key, std::string_view yaml) {
  const auto read = parse_description(fmt::format("version: 1\nnodes: {{ n: {{ {}: {} }} }}", key, yaml), "");
  return read.ok() && read->nodes.front().settings.front().type == yaml_type::scalar;
}

json scalar_schemas(const key_row& row) {
  const auto& form = row.read.form();
  auto choices = json::array();
  if (!form.words.empty())
    choices.push_back(words_schema(form.words));
  if (const auto& range = form.numbers) {
    const auto bound = [&](double value) {
      return range->is_whole ? json(static_cast<std::uint64_t>(value)) : json(value);
    };
    choices.push_back({{"type", range->is_whole ? "integer" : "number"},
                       {"minimum", bound(range->least)},
                       {"maximum", bound(range->most)}});
  }
  if (!form.units.empty())
    choices.push_back(
        {{"type", "string"},
         {"pattern", fmt::format("^[0-9.]+ *({})$", absl::StrJoin(form.units, "|", absl::StreamFormatter()))}});
  if (choices.empty()) {
    const auto usual = row.read({.key = std::string{row.name}, .text = std::string{row.fallback}});
    choices.push_back(usual.ok() && usual->type == value_type::boolean ? json{{"type", "boolean"}}
                                                                       : any_scalar_schema());
  }
  return choices;
}

json key_schema(const key_row& row) {
  auto choices = scalar_schemas(row);
  if (key_takes_yaml(row.name, "[a]"))
    choices.push_back({{"type", "array"}, {"items", any_scalar_schema()}});
  if (key_takes_yaml(row.name, "{ a: b }"))
    choices.push_back({{"type", "object"}});
  auto schema = choices.size() == 1 ? choices.front() : json{{"anyOf", choices}};
  if (!row.fallback.empty())
    schema["default"] = as_yaml_reads(row.fallback);
  return schema;
}

/// The other key may be left out if its default will do.
json condition_schema(const condition& needed, pb::Role role) {
  const std::string key{needed.key};
  json schema;
  schema["properties"][key] = words_schema(needed.texts);
  if (std::ranges::none_of(key_table(), [&](const key_row& row) {
        return row.name == key && row.suits(role) && is_among(row.fallback, needed.texts);
      }))
    schema["required"] = json::array({key});
  return schema;
}

json kind_schema(const std::string& kind) {
  const auto role = role_of_kind(kind).value();
  json keys{{"kind", {{"const", kind}}}, {"model", {{"type", "string"}}}};
  auto conditions = json::object();
  for (const auto& row : key_table()) {
    if (!row.suits(role))
      continue;
    keys[std::string{row.name}] = key_schema(row);
    // Every engine of a diffusion node is external.
    if (row.only_with && role != pb::DIFFUSION)
      conditions[std::string{row.name}] = condition_schema(*row.only_with, role);
  }
  for (const auto& declared : find_kind(kind).value_or(registered_kind{}).keys)
    keys[declared] = any_scalar_schema();
  return {{"properties", std::move(keys)}, {"additionalProperties", false}, {"dependencies", std::move(conditions)}};
}

/// A built-in kind is named after its role.
std::vector<std::string> kinds_in_schema() {
  std::vector<std::string> kinds;
  for (int role = pb::Role_MIN; role <= pb::Role_MAX; ++role)
    if (auto name = absl::AsciiStrToLower(pb::Role_Name(role)); is_reserved_kind(name))
      kinds.push_back(std::move(name));
  const auto registered = registered_kinds();
  kinds.insert(kinds.end(), registered.begin(), registered.end());
  return kinds;
}

constexpr auto schema_frame = R"({
  "$schema": "http://json-schema.org/draft-07/schema#",
  "title": "A graph file of dynamo-run",
  "type": "object",
  "required": ["version", "nodes", "edges"],
  "additionalProperties": false,
  "properties": {
    "version": {"const": 1},
    "model": {"type": "string", "description": "A Hugging Face name or a folder"},
    "topology": {"type": "string", "description": "The domain to pack the nodes into, such as rack or prefer rack"},
    "nodes": {
      "type": "object",
      "propertyNames": {"pattern": "^[A-Za-z][A-Za-z0-9_-]{0,62}$"},
      "additionalProperties": {"type": "object", "required": ["kind"]}
    },
    "edges": {
      "type": "array",
      "items": {"type": "string", "pattern": "->", "description": "Such as gateway -> router -> decode"}
    }
  }
})";

}  // namespace

std::string json_schema() {
  auto schema = parse_json(schema_frame).value();
  auto& node = schema["properties"]["nodes"]["additionalProperties"];
  const auto kinds = kinds_in_schema();
  node["properties"]["kind"]["enum"] = kinds;
  for (const auto& kind : kinds) {
    json branch;
    branch["if"]["properties"]["kind"]["const"] = kind;
    branch["if"]["required"] = json::array({"kind"});
    branch["then"] = kind_schema(kind);
    node["allOf"].push_back(std::move(branch));
  }
  return schema.dump(2) + "\n";
}

}  // namespace dynamo::graph_file
