#pragma once

#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>
#include <vector>

#include "base/json.hpp"

/// The parts of XGrammar's structural tags.
namespace dynamo::tags {

/// A marker that may be a special token must be a literal of its own.
inline json literal(std::string_view text) {
  return {{"type", "const_string"}, {"value", text}};
}

inline json regex(std::string_view pattern) {
  return {{"type", "regex"}, {"pattern", pattern}};
}

inline json text_without(const std::vector<std::string_view>& excluded) {
  return {{"type", "any_text"}, {"excludes", excluded}};
}

inline json instance_of(json schema) {
  // Small models that may write white space without end sometimes do.
  return {{"type", "json_schema"}, {"json_schema", std::move(schema)}, {"max_whitespace_cnt", 12}};
}

inline json sequence(std::vector<json> elements) {
  return {{"type", "sequence"}, {"elements", std::move(elements)}};
}

inline json one_of(std::vector<json> elements) {
  return {{"type", "or"}, {"elements", std::move(elements)}};
}

inline json maybe(json content) {
  return {{"type", "optional"}, {"content", std::move(content)}};
}

inline json any_number_of(json content) {
  return {{"type", "star"}, {"content", std::move(content)}};
}

inline json one_or_more(json content) {
  return {{"type", "plus"}, {"content", std::move(content)}};
}

}  // namespace dynamo::tags
