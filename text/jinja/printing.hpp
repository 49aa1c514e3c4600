#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "text/jinja/value.hpp"

namespace dynamo::jinja {

/// Python's `str`. Values that Python prints with an address are refused.
void print(text_builder& out, const value& item);
/// The same as a string value, which a string already is.
value to_string(const value& item);
/// Python's `repr`.
value to_repr(const value& item);
/// Markup, with the characters that are special in HTML replaced unless `item` is markup already.
value escape_html(const value& item);

/// The arguments of Python's `json.dumps`.
struct json_style {
  bool ascii_only = false;
  bool sort_keys = false;
  std::optional<std::string_view> indent;
  std::string_view item_separator;
  std::string_view key_separator;
};

value to_json(const value& item, const json_style& style);

}  // namespace dynamo::jinja
