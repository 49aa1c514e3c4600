#include "text/grammar/parameter_tags.hpp"

#include <algorithm>

#include "text/grammar/tags.hpp"
#include "text/reply/markers.hpp"
#include "text/utf8.hpp"

namespace dynamo {
namespace {

/// Each parameter is a schema of its own, with a copy of the definitions.
constexpr std::size_t max_expanded_bytes = 512 << 10;

/// A string as it stands between the tags, without quotes or escapes.
absl::StatusOr<json> bare_string_tag(const json& schema, const std::string& path) {
  if (schema.contains("pattern"))
    return tags::regex(text_or_empty(schema["pattern"]));
  if (schema.contains("minLength") || schema.contains("maxLength"))
    return tags::regex(fmt::format(R"([^<\x00-\x08]{{{},{}}})", schema.value("minLength", 0),
                                   schema.contains("maxLength") ? dump_json(schema["maxLength"]) : ""));
  const auto format = text_or_empty(member_of(schema, "format"));
  if (format.empty())
    return tags::text_without({markers::parameter_end});
  if (format == "email")
    return tags::regex(R"([\w+\-]+(\.[\w+\-]+)*@[a-zA-Z0-9]+([.\-][a-zA-Z0-9]+)*\.[a-zA-Z]+)");
  if (format == "uri")
    return tags::regex(R"([a-z]+://[\w.\-]+(:\d{1,5})?([/?]([\w.~!&'()*+,;=:@/?\-]|%[0-9a-fA-F]{2})*)?)");
  return invalid("{}: `format` {} is not supported for a parameter of this model's calls", path, excerpt(format));
}

absl::Status add_value_tags(const json& value, const json& root, const std::string& path, schema_usage& usage,
                            std::vector<json>& options) {
  const auto& schema = without_references(value, root);
  const auto& type = member_of(schema, "type");
  const auto text = dump_json(schema);
  const bool has_references = !schema.contains("anyOf") && text.find("\"$ref\"") != std::string::npos;
  usage.bytes += text.size() + (has_references ? dump_json(member_of(root, "$defs")).size() : 0);
  if (usage.bytes > max_expanded_bytes)
    return invalid("{}: with references written out, the schemas exceed the limit of {} bytes", path,
                   max_expanded_bytes);
  if (schema.contains("anyOf")) {
    for (const auto& option : schema["anyOf"])
      DYNAMO_RETURN_IF_ERROR(add_value_tags(option, root, path, usage, options));
  } else if (schema.contains("enum")) {
    for (const auto& item : schema["enum"])
      options.push_back(tags::literal(item.is_string() ? text_or_empty(item) : dump_json(item)));
  } else if (type == "string" || type.is_null()) {
    DYNAMO_ASSIGN_OR_RETURN(auto option, bare_string_tag(schema, path));
    options.push_back(std::move(option));
  } else if (type == "boolean" || type == "null") {
    // The template shows earlier calls with Python's spelling.
    options.push_back(tags::regex(type == "null" ? "null|None" : "[tT]rue|[fF]alse"));
  } else {
    auto whole = schema;
    if (has_references && root.contains("$defs"))
      whole["$defs"] = root["$defs"];
    options.push_back(tags::instance_of(std::move(whole)));
  }
  return absl::OkStatus();
}

absl::StatusOr<json> parameter_tag(json name, const json& schema, const json& root, const std::string& path,
                                   schema_usage& usage) {
  std::vector<json> options;
  DYNAMO_RETURN_IF_ERROR(add_value_tags(schema, root, path, usage, options));
  return tags::sequence({tags::literal(markers::parameter), std::move(name), tags::literal(">\n"),
                         tags::one_of(std::move(options)), tags::literal("\n</parameter>\n")});
}

}  // namespace

absl::StatusOr<json> parameter_tags(const json& root, const std::string& path, schema_usage& usage) {
  const auto& schema = without_references(root, root);
  if (member_of(schema, "type") != "object" || schema.contains("minProperties") || schema.contains("maxProperties"))
    return invalid("{}: this model's calls need one object, without `anyOf`, `minProperties` or `maxProperties`", path);
  const auto& required = member_of(schema, "required");
  std::vector<json> parameters;
  for (const auto& item : member_of(schema, "properties").items()) {
    if (item.key().empty() || item.key().find_first_of("<>") != std::string::npos)
      return invalid("{}: this model's calls cannot have a parameter named {}", path, excerpt(item.key()));
    DYNAMO_ASSIGN_OR_RETURN(auto tag, parameter_tag(tags::literal(item.key()), item.value(), root,
                                                    path + ".properties." + item.key(), usage));
    const bool is_required = std::find(required.begin(), required.end(), item.key()) != required.end();
    parameters.push_back(is_required ? std::move(tag) : tags::maybe(std::move(tag)));
  }
  if (!parameters.empty())
    return tags::sequence(std::move(parameters));
  const auto& others = member_of(schema, "additionalProperties");
  if (others == false)
    return tags::literal("");
  DYNAMO_ASSIGN_OR_RETURN(auto tag, parameter_tag(tags::regex(R"([\w.\-]+)"), others, root, path, usage));
  return tags::any_number_of(std::move(tag));
}

}  // namespace dynamo
