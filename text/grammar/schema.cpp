#include "text/grammar/schema.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <vector>

#include "text/grammar/schema_pattern.hpp"
#include "text/utf8.hpp"

namespace dynamo {
namespace {

constexpr std::size_t max_schema_bytes = 256 << 10;
constexpr std::size_t max_subschemas = 1000;
constexpr std::size_t max_enum_values = 2000;
constexpr std::size_t max_pattern_cost = 512;
constexpr std::size_t max_pattern_size = 512;
constexpr std::size_t max_properties = 256;
constexpr std::size_t max_exclusive_options = 64;
constexpr int max_schema_depth = 32;
constexpr std::int64_t max_minimum_count = 10'000;
constexpr std::int64_t max_maximum_count = 1'000'000;
constexpr double max_numeric_bound = 1e18;
/// XGrammar writes a repetition out up to this count.
constexpr std::int64_t unrolled_repetitions = 128;
constexpr std::string_view definitions_prefix = "#/$defs/";

/// Whether `word` is in a list that has a space before and after each.
bool is_listed(std::string_view list, const std::string& word) {
  return word.find(' ') == std::string::npos && list.find(" " + word + " ") != std::string_view::npos;
}

constexpr std::string_view refused_keywords =
    " not if then else dependencies dependentRequired dependentSchemas contains minContains maxContains uniqueItems"
    " patternProperties propertyNames unevaluatedItems unevaluatedProperties additionalItems $dynamicRef "
    "$recursiveRef ";
constexpr std::string_view combining_keywords = " $ref allOf anyOf oneOf enum const ";
constexpr std::string_view enforced_formats =
    " email duration ipv4 ipv6 hostname uri uri-reference uri-template json-pointer relative-json-pointer ";

/// The type that a keyword constrains, or nothing.
std::string_view type_for_keyword(const std::string& keyword) {
  if (is_listed(" properties required additionalProperties minProperties maxProperties ", keyword))
    return "object";
  if (is_listed(" items prefixItems minItems maxItems ", keyword))
    return "array";
  if (is_listed(" pattern minLength maxLength ", keyword))
    return "string";
  return is_listed(" minimum maximum exclusiveMinimum exclusiveMaximum multipleOf ", keyword) ? "number" : "";
}

bool constrains_nothing(const std::string& keyword, const json& value) {
  return (keyword == "uniqueItems" && value == false) ||
         (keyword == "propertyNames" && value == json{{"type", "string"}});
}

/// XGrammar's own patterns for these allow the 31st of February and other values that parsers refuse.
std::string pattern_for_format(const std::string& format) {
  const std::string date =
      R"(([1-9]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))"
      R"(|([1-9]\d(0[48]|[2468][048]|[13579][26])|2000)-02-29))";
  const std::string time = R"(([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+\-]([01]\d|2[0-3]):[0-5]\d))";
  if (format == "date" || format == "time" || format == "date-time")
    return format == "date" ? date : format == "time" ? time : date + "T" + time;
  if (!is_listed(" uuid uuid1 uuid3 uuid4 uuid5 ", format))
    return "";
  return fmt::format("{0}{{8}}-{0}{{4}}-{1}{0}{{3}}-{2}{0}{{3}}-{0}{{12}}", "[0-9a-fA-F]",
                     format == "uuid" ? "[0-9a-fA-F]" : format.substr(4),
                     format == "uuid" ? "[0-9a-fA-F]" : "[89abAB]");
}

bool value_has_type(const json& value, const json& types) {
  return types.is_null() || std::any_of(types.begin(), types.end(), [&](const json& type) {
           if (type == "integer")
             return value.is_number() && std::floor(value.get<double>()) == value.get<double>();
           return type == value.type_name();
         });
}

std::optional<json> listed_values(const json& schema) {
  if (schema.contains("const"))
    return json::array({member_of(schema, "const")});
  const auto& values = member_of(schema, "enum");
  return values.is_array() ? std::optional<json>{values} : std::nullopt;
}

bool list_holds(const json& list, const json& value) {
  return std::find(list.begin(), list.end(), value) != list.end();
}

class schema_rewriter {
public:
  schema_rewriter(const json& root, std::string path, schema_usage& usage)
      : root_{root}, root_path_{std::move(path)}, usage_{usage} {}

  absl::StatusOr<json> run() {
    DYNAMO_RETURN_IF_ERROR(spend(usage_.bytes, dump_json(root_).size(), max_schema_bytes, "bytes", {root_path_}));
    DYNAMO_ASSIGN_OR_RETURN(auto result, rewrite(root_, {root_path_}));
    // Rewriting a definition may add further ones.
    while (definitions_.size() < targets_.size()) {
      const auto [target, path] = targets_[definitions_.size()];
      DYNAMO_ASSIGN_OR_RETURN(auto definition, rewrite(*target, {path}));
      definitions_.push_back(std::move(definition));
    }
    heights_.resize(definitions_.size());
    for (std::size_t i = 0; i < definitions_.size(); ++i)
      if (reference_height(definitions_[i], 0) > max_schema_depth)
        return invalid("{}: `$ref` leads in a circle, or through more than {} references", targets_[i].second,
                       max_schema_depth);
    for (std::size_t i = 0; i < definitions_.size(); ++i)
      result["$defs"][std::to_string(i)] = std::move(definitions_[i]);
    return result;
  }

private:
  struct place {
    place operator/(const std::string& step) const {
      return {path + "." + (step.size() > 64 ? excerpt(step) : step), depth};
    }
    place operator[](std::size_t index) const { return {fmt::format("{}[{}]", path, index), depth}; }

    std::string path;
    int depth = 0;
  };

  static absl::Status spend(std::size_t& used, std::size_t more, std::size_t limit, std::string_view what,
                            const place& at) {
    used += more;
    if (used > limit)
      return invalid("{}: the request's schemas exceed the limit of {} {}", at.path, limit, what);
    return absl::OkStatus();
  }

  /// How many references follow one another from here before any text is written.
  int reference_height(const json& schema, int depth) {
    int height = 0;
    for (const auto& option : member_of(schema, "anyOf"))
      height = std::max(height, reference_height(option, depth));
    if (!schema.contains("$ref"))
      return height;
    const auto index = std::stoul(text_or_empty(schema["$ref"]).substr(definitions_prefix.size()));
    if (heights_[index] == 0) {
      heights_[index] = max_schema_depth + 1;
      if (depth < max_schema_depth)
        heights_[index] = 1 + reference_height(definitions_[index], depth + 1);
    }
    return heights_[index];
  }

  absl::StatusOr<json> rewrite(const json& schema, place at) {
    if (++at.depth > max_schema_depth)
      return invalid("{}: the schema exceeds the limit of {} levels of depth", at.path, max_schema_depth);
    DYNAMO_RETURN_IF_ERROR(spend(usage_.subschemas, 1, max_subschemas, "subschemas", at));
    if (schema == true)
      return json::object();
    if (!schema.is_object())
      return invalid("{}: a schema must be an object or true", at.path);
    std::string combiner;
    std::string other;
    std::string_view implied_type = member_of(schema, "format").is_string() ? "string" : "";
    for (const auto& [keyword, value] : schema.get_ref<const json::object_t&>()) {
      if (is_listed(refused_keywords, keyword) && !constrains_nothing(keyword, value))
        return invalid("{}: the keyword `{}` is not supported", at.path, keyword);
      if (keyword == "enum" && schema.contains("const"))
        continue;
      if (is_listed(combining_keywords, keyword)) {
        (combiner.empty() ? combiner : other) = keyword;
      } else if (const auto type = type_for_keyword(keyword); !type.empty()) {
        other = keyword;
        implied_type = type;
      }
    }
    const bool lists_values = combiner == "enum" || combiner == "const";
    if (other.empty() && !lists_values && schema.contains("type"))
      other = "type";
    if (!combiner.empty() && !other.empty())
      return invalid("{}: `{}` is not supported together with `{}`", at.path, other, combiner);
    if (lists_values)
      return rewrite_values(schema, at / combiner);
    if (combiner == "$ref")
      return rewrite_reference(schema["$ref"], at);
    if (!combiner.empty())
      return rewrite_options(schema, combiner, at);
    if (!schema.contains("type"))
      return implied_type.empty() ? json::object() : rewrite_as(std::string{implied_type}, schema, at);
    return rewrite_types(schema, at);
  }

  absl::StatusOr<json> rewrite_types(const json& schema, const place& at) {
    json options = json::array();
    std::set<std::string> seen;
    for (const auto& type : schema["type"]) {
      if (!seen.insert(text_or_empty(type)).second)
        continue;
      DYNAMO_ASSIGN_OR_RETURN(auto option, rewrite_as(text_or_empty(type), schema, at));
      options.push_back(std::move(option));
    }
    if (options.empty())
      return invalid("{}: `type` names no type", at.path);
    return options.size() == 1 ? std::move(options[0]) : json{{"anyOf", std::move(options)}};
  }

  absl::StatusOr<json> rewrite_as(const std::string& type, const json& schema, const place& at) {
    json out{{"type", type}};
    if (type == "object")
      DYNAMO_RETURN_IF_ERROR(add_object_keywords(schema, at, out));
    else if (type == "array")
      DYNAMO_RETURN_IF_ERROR(add_array_keywords(schema, at, out));
    else if (type == "string")
      DYNAMO_RETURN_IF_ERROR(add_string_keywords(schema, at, out));
    else if (type == "integer" || type == "number")
      DYNAMO_RETURN_IF_ERROR(add_number_keywords(schema, at, out));
    else if (type != "boolean" && type != "null")
      return invalid("{}: `type` cannot be {}", at.path, excerpt(type));
    return out;
  }

  absl::StatusOr<json> rewrite_values(const json& schema, const place& at) {
    const auto values = listed_values(schema).value_or(json::array());
    DYNAMO_RETURN_IF_ERROR(spend(usage_.values, values.size(), max_enum_values, "enum values", at));
    const bool has_both = schema.contains("const") && schema.contains("enum");
    json kept = json::array();
    for (const auto& value : values) {
      if (value.is_number_unsigned() && !integer_of(value))
        return invalid("{}: an integer is too large", at.path);
      if (value_has_type(value, member_of(schema, "type")) && (!has_both || list_holds(schema["enum"], value)))
        kept.push_back(value);
    }
    if (kept.empty())
      return invalid("{}: no value is allowed", at.path);
    return json{{"enum", std::move(kept)}};
  }

  const json* find_target(const json& reference) const {
    const auto text = text_or_empty(reference);
    if (text != "#" && !text.starts_with("#/"))
      return nullptr;
    try {
      return &root_.at(json::json_pointer{text.substr(1)});
    } catch (const json::exception&) {
      return nullptr;
    }
  }

  absl::StatusOr<json> rewrite_reference(const json& reference, const place& at) {
    const auto* target = find_target(reference);
    if (!target)
      return invalid("{}: `$ref` must point to a part of this schema, as \"#/$defs/name\" does", at.path);
    const auto [entry, is_new] = indices_.try_emplace(target, targets_.size());
    if (is_new) {
      auto steps = repair_utf8(text_or_empty(reference).substr(1, 128));
      std::ranges::replace(steps, '/', '.');
      targets_.emplace_back(target, root_path_ + steps);
    }
    return json{{"$ref", fmt::format("{}{}", definitions_prefix, entry->second)}};
  }

  const json& resolved(const json& schema) const {
    const auto* target = find_target(member_of(schema, "$ref"));
    return target ? *target : schema;
  }

  /// Whether their types or their values show that nothing is an instance of both.
  static bool have_nothing_in_common(const json& a, const json& b) {
    const auto a_values = listed_values(a);
    const auto b_values = listed_values(b);
    if (a_values)
      return a_values->size() <= max_exclusive_options && std::ranges::none_of(*a_values, [&](const json& value) {
               return b_values ? list_holds(*b_values, value) : value_has_type(value, member_of(b, "type"));
             });
    if (b_values)
      return have_nothing_in_common(b, a);
    const auto types_of = [](const json& schema) {
      std::set<std::string> types;
      for (const auto& type : member_of(schema, "type"))
        types.insert(type == "integer" ? "number" : text_or_empty(type));
      return types;
    };
    const auto a_types = types_of(a);
    const auto b_types = types_of(b);
    return !a_types.empty() && !b_types.empty() &&
           std::ranges::none_of(a_types, [&](const std::string& type) { return b_types.contains(type); });
  }

  /// Whether what is written for `a` can be no instance of `b`.
  bool excludes(const json& a, const json& b, const json& discriminator) const {
    if (have_nothing_in_common(a, b))
      return true;
    const auto differ_in = [&](const json& key) {
      const auto name = text_or_empty(key);
      const auto& in_b = member_of(member_of(b, "properties"), name.c_str());
      return in_b.is_null() ? member_of(b, "additionalProperties") == false
                            : have_nothing_in_common(resolved(member_of(member_of(a, "properties"), name.c_str())),
                                                     resolved(in_b));
    };
    return member_of(a, "type") == "object" && ((discriminator.is_string() && differ_in(discriminator)) ||
                                                std::ranges::any_of(member_of(a, "required"), differ_in));
  }

  absl::StatusOr<json> rewrite_options(const json& schema, const std::string& keyword, const place& at) {
    const auto& options = schema[keyword];
    if (!options.is_array() || options.empty())
      return invalid("{}: `{}` must be a list of schemas", at.path, keyword);
    if (keyword == "allOf" && options.size() > 1)
      return invalid("{}: `allOf` is supported only with one schema", at.path);
    const bool is_exclusive = keyword == "oneOf";
    if (is_exclusive && options.size() > max_exclusive_options)
      return invalid("{}: `oneOf` exceeds the limit of {} schemas", at.path, max_exclusive_options);
    const auto& tag = member_of(member_of(schema, "discriminator"), "propertyName");
    json rewritten = json::array();
    for (const auto& option : options) {
      const auto& target = resolved(option);
      // pydantic does not require a discriminator that has a default, yet cannot read a value without it.
      json tagged;
      if (const auto& required = member_of(target, "required"); tag.is_string() && target.contains("properties") &&
                                                                (required.is_null() || required.is_array()) &&
                                                                !list_holds(required, tag)) {
        tagged = target;
        tagged["required"].push_back(tag);
      }
      DYNAMO_ASSIGN_OR_RETURN(auto one, rewrite(tagged.is_null() ? option : tagged, (at / keyword)[rewritten.size()]));
      rewritten.push_back(std::move(one));
      for (const auto& other : options)
        if (is_exclusive && &other != &option && !excludes(target, resolved(other), tag))
          return invalid(
              "{}: `oneOf` is supported only if its schemas differ in type or in a required constant; use "
              "`anyOf`",
              at.path);
    }
    return rewritten.size() == 1 ? std::move(rewritten[0]) : json{{"anyOf", std::move(rewritten)}};
  }

  /// Copies minItems and maxItems, say, for the `noun` "Items".
  static absl::Status add_counts(const json& schema, const std::string& noun, const place& at, json& out) {
    for (const std::string side : {"min", "max"}) {
      const auto keyword = side + noun;
      if (!schema.contains(keyword))
        continue;
      const auto count = integer_of(schema[keyword]);
      const auto limit = side == "min" ? max_minimum_count : max_maximum_count;
      if (!count || *count < 0 || *count > limit)
        return invalid("{}: `{}` must be a whole number from 0 to the limit of {}", at.path, keyword, limit);
      if (*count < out.value("min" + noun, 0))
        return invalid("{}: `max{}` is less than `min{}`", at.path, noun, noun);
      if (side == "max" || *count > 0)
        out[keyword] = *count;
    }
    return absl::OkStatus();
  }

  static std::size_t unrolled_count(const json& out, const std::string& noun) {
    return static_cast<std::size_t>(
        std::min(out.value("max" + noun, out.value("min" + noun, std::int64_t{0})), unrolled_repetitions));
  }

  absl::Status add_properties(const json& schema, const place& at, json& out) {
    const auto& properties = member_of(schema, "properties");
    const auto& required = member_of(schema, "required");
    if (!properties.is_null() && !properties.is_object())
      return invalid("{}: `properties` must be an object", at.path);
    if (!required.is_null() && (!required.is_array() || !std::ranges::all_of(required, &json::is_string)))
      return invalid("{}: `required` must be a list of names", at.path);
    if (std::max(properties.size(), required.size()) > max_properties)
      return invalid("{}: the object exceeds the limit of {} properties", at.path, max_properties);
    json rewritten = json::object();
    for (const auto& item : properties.items()) {
      DYNAMO_ASSIGN_OR_RETURN(rewritten[item.key()], rewrite(item.value(), at / "properties" / item.key()));
    }
    const auto& others = member_of(schema, "additionalProperties");
    const json anything = true;
    for (const auto& key : required) {
      const auto name = text_or_empty(key);
      if (rewritten.contains(name))
        continue;
      if (others == false)
        return invalid("{}: `required` names {}, which is not among `properties`", at.path, excerpt(name));
      DYNAMO_ASSIGN_OR_RETURN(rewritten[name], rewrite(others.is_null() ? anything : others, at / "required"));
    }
    if (!rewritten.empty())
      out["properties"] = std::move(rewritten);
    if (!required.empty())
      out["required"] = required;
    return absl::OkStatus();
  }

  absl::Status add_object_keywords(const json& schema, const place& at, json& out) {
    DYNAMO_RETURN_IF_ERROR(add_properties(schema, at, out));
    const auto& others = member_of(schema, "additionalProperties");
    bool is_open = others.is_null() ? !schema.contains("properties") : others != false;
    // XGrammar tells further names from the declared ones byte by byte, which works only for plain ASCII.
    for (const auto& item : member_of(out, "properties").items())
      is_open = is_open &&
                std::ranges::all_of(item.key(), [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; });
    out["additionalProperties"] = is_open;
    if (is_open && !others.is_null() && !others.is_boolean()) {
      DYNAMO_ASSIGN_OR_RETURN(out["additionalProperties"], rewrite(others, at / "additionalProperties"));
    }
    DYNAMO_RETURN_IF_ERROR(add_counts(schema, "Properties", at, out));
    const bool is_map = is_open && !out.contains("properties");
    // Nothing keeps a model from writing one name twice.
    if (out.value("minProperties", 0) > (is_map ? 1 : 0) || (!is_map && out.contains("maxProperties")))
      return invalid("{}: `minProperties` (up to 1) and `maxProperties` are supported only without `properties`",
                     at.path);
    return spend(usage_.subschemas, unrolled_count(out, "Properties") / 8, max_subschemas, "subschemas", at);
  }

  absl::Status add_array_keywords(const json& schema, const place& at, json& out) {
    DYNAMO_RETURN_IF_ERROR(add_counts(schema, "Items", at, out));
    const auto& prefix = member_of(schema, "prefixItems");
    if (!prefix.is_null() && !prefix.is_array())
      return invalid("{}: `prefixItems` must be a list of schemas", at.path);
    const auto count = std::min(prefix.size(), out.value("maxItems", prefix.size()));
    for (std::size_t i = 0; i < count; ++i) {
      DYNAMO_ASSIGN_OR_RETURN(auto item, rewrite(prefix[i], (at / "prefixItems")[i]));
      out["prefixItems"].push_back(std::move(item));
    }
    const auto& items = member_of(schema, "items");
    const bool needs_more = out.value("minItems", std::size_t{0}) > count;
    if (items == false && needs_more)
      return invalid("{}: `minItems` asks for more than `items` allows", at.path);
    if (items.is_null() || items == false) {
      out["items"] = items.is_null() && (prefix.empty() || needs_more);
    } else {
      DYNAMO_ASSIGN_OR_RETURN(out["items"], rewrite(items, at / "items"));
    }
    return spend(usage_.subschemas, unrolled_count(out, "Items") / 8, max_subschemas, "subschemas", at);
  }

  absl::Status add_string_keywords(const json& schema, const place& at, json& out) {
    DYNAMO_RETURN_IF_ERROR(add_counts(schema, "Length", at, out));
    const auto format = text_or_empty(member_of(schema, "format"));
    const auto own_pattern = pattern_for_format(format);
    std::size_t cost = out.size() > 1 ? 1 : 0;
    // A pattern takes the place of a format: zod gives both, and the one spells out the other.
    if (schema.contains("pattern")) {
      if (!schema["pattern"].is_string())
        return invalid("{}: `pattern` must be a string", at.path);
      if (out.size() > 1)
        return invalid("{}: `pattern` is not supported together with `minLength` or `maxLength`", at.path);
      const auto pattern = check_pattern(text_or_empty(schema["pattern"]));
      if (!pattern.ok())
        return invalid("{}: `pattern` has {}, which is not supported", at.path, message_of(pattern.status()));
      if (pattern->size > max_pattern_size)
        return invalid("{}: `pattern` exceeds the limit of {} characters, with repetitions written out", at.path,
                       max_pattern_size);
      out[pattern->text.empty() ? "maxLength" : "pattern"] = pattern->text.empty() ? json(0) : json(pattern->text);
      cost = pattern->cost + (pattern->size / 16);
    } else if (!own_pattern.empty() || is_listed(enforced_formats, format)) {
      // pydantic gives its URLs the lengths 1 and 2083.
      if (out.size() > 1 && (format != "uri" || out.value("minLength", 0) > 1 || out.value("maxLength", 2083) < 2083))
        return invalid("{}: `format` is not supported together with `minLength` or `maxLength`", at.path);
      out = {{"type", "string"},
             {own_pattern.empty() ? "format" : "pattern", own_pattern.empty() ? format : own_pattern}};
      cost = 2;
    }
    // Equal subschemas are compiled once.
    if (!strings_.insert(dump_json(out)).second)
      return absl::OkStatus();
    return spend(usage_.pattern_cost, cost, max_pattern_cost, "for the cost of `pattern`, `format` and lengths", at);
  }

  absl::Status add_number_keywords(const json& schema, const place& at, json& out) {
    const bool is_integer = out["type"] == "integer";
    // XGrammar writes a bounded number with up to six decimals.
    const long double steps_per_unit = is_integer ? 1 : 1e6L;
    long double low = -HUGE_VALL;
    long double high = HUGE_VALL;
    for (const std::string keyword : {"minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"}) {
      if (!schema.contains(keyword))
        continue;
      const auto& bound = schema[keyword];
      if (!bound.is_number() || std::abs(bound.get<double>()) > max_numeric_bound)
        return invalid("{}: `{}` must be a number within the limit of ±1e18", at.path, keyword);
      const auto steps = bound.get<long double>() * steps_per_unit;
      const bool is_exclusive = keyword.starts_with('e');
      if (keyword.ends_with("inimum"))
        low = std::max(low, is_exclusive ? std::floor(steps) + 1 : std::ceil(steps));
      else
        high = std::min(high, is_exclusive ? std::ceil(steps) - 1 : std::floor(steps));
      if (!is_integer)
        out[keyword] = bound;
    }
    if (out.size() == 3 && out.contains("minimum") && out["minimum"] == member_of(out, "maximum"))
      out = {{"enum", json::array({out["minimum"]})}};
    else if (low > high)
      return invalid("{}: no value lies between `minimum` and `maximum`", at.path);
    if (is_integer && std::isfinite(low))
      out["minimum"] = static_cast<std::int64_t>(low);
    if (is_integer && std::isfinite(high))
      out["maximum"] = static_cast<std::int64_t>(high);
    if (!schema.contains("multipleOf"))
      return absl::OkStatus();
    const auto factor = integer_of(schema["multipleOf"]).value_or(0);
    const bool is_bounded = std::isfinite(low) || std::isfinite(high);
    if (!is_integer || factor < 1 || factor > 100 || (is_bounded && high - low > 1000))
      return invalid(
          "{}: `multipleOf` is supported only for integers, up to 100, and with no bounds or two that are "
          "at most 1000 apart",
          at.path);
    if (is_bounded && std::ceil(low / factor) * factor > high)
      return invalid("{}: no value in the range satisfies `multipleOf`", at.path);
    out["multipleOf"] = factor;
    const auto values = is_bounded ? static_cast<std::int64_t>(high - low) / factor : factor * 10;
    return spend(usage_.values, static_cast<std::size_t>(values), max_enum_values, "enum values", at / "multipleOf");
  }

  const json& root_;
  std::string root_path_;
  schema_usage& usage_;
  /// What is referred to, with its path. `definitions_` and `heights_` have the same indices.
  std::vector<std::pair<const json*, std::string>> targets_;
  std::map<const json*, std::size_t> indices_;
  std::vector<json> definitions_;
  std::vector<int> heights_;
  std::set<std::string> strings_;
};

}  // namespace

absl::StatusOr<json> enforceable_schema(const json& schema, const std::string& path, schema_usage& usage) {
  return schema_rewriter{schema, path, usage}.run();
}

const json& without_references(const json& schema, const json& root) {
  const auto* target = &schema;
  while (target->contains("$ref"))
    target = &root["$defs"][text_or_empty((*target)["$ref"]).substr(definitions_prefix.size())];
  return *target;
}

}  // namespace dynamo
