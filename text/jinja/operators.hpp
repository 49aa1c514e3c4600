#pragma once

#include <cstdint>

#include "text/jinja/value.hpp"

/// Python's operators, and the sandbox's attribute and item lookup.
namespace dynamo::jinja {

enum class operation : std::uint8_t {
  add,
  subtract,
  multiply,
  divide,
  floor_divide,
  modulo,
  power,
  concatenate,
  equal,
  not_equal,
  less,
  less_equal,
  greater,
  greater_equal,
  in,
  not_in
};

value apply(operation op, const value& left, const value& right);
bool less(const value& left, const value& right);
value negate(const value& number);
/// Python's `int` of a number.
value truncate(const value& number);

/// `subject.name`: a method, or else an item.
value get_attribute(const value& subject, const value& name);
/// `subject[key]`: an item, or else a method.
value get_item(const value& subject, const value& key);
/// `subject[start:stop:step]`, with none for a part that is left out.
value get_slice(const value& subject, const value& start, const value& stop, const value& step);

}  // namespace dynamo::jinja
