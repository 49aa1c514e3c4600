#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "text/jinja/builtins.hpp"
#include "text/jinja/operators.hpp"
#include "text/jinja/value.hpp"

namespace dynamo::jinja {

/// A variable's index in `program::names`.
using symbol = std::uint32_t;

/// The variables that the evaluator defines. `captured_symbol` has no spelling: it is the text of a set or filter
/// block.
inline constexpr symbol loop_symbol = 0;
inline constexpr symbol caller_symbol = 1;
inline constexpr symbol varargs_symbol = 2;
inline constexpr symbol kwargs_symbol = 3;
inline constexpr symbol captured_symbol = 4;

/// Each comment lists the operands. A name is in `constant`.
enum class form : std::uint8_t {
  constant,
  variable,
  list_literal,   // items
  tuple_literal,  // items
  dict_literal,   // key, value, key, value...
  attribute,      // subject
  item,           // subject, key
  slice,          // subject, start, stop, step
  call,           // callee, arguments
  filter,         // subject, arguments
  test,           // subject, arguments
  named,          // the value of the argument `name=value`
  spread,         // the value of the argument `*value`
  spread_named,   // the value of the argument `**value`
  negative,       // number
  positive,       // number
  binary,         // left, right
  comparison,     // first, links
  link,           // what `op` compares the operand before with
  logical_not,    // condition
  logical_and,    // left, right
  logical_or,     // left, right
  conditional,    // result, condition, alternative
};

struct expression {
  form shape = form::constant;
  operation op = operation::add;
  int line = 0;
  int height = 1;
  symbol variable = 0;
  /// Of a filter or test; null if it is unknown.
  builtin function = nullptr;
  value constant;
  std::vector<expression> operands;
};

struct statement;
using block = std::vector<statement>;

/// Also stands for plain text.
struct output_statement {
  expression content;
};

struct if_statement {
  struct branch {
    expression condition;
    block body;
  };
  std::vector<branch> branches;
  block otherwise;
};

/// A target is a variable, an attribute of a namespace, or a tuple of targets.
struct set_statement {
  expression target;
  expression source;
};

struct for_statement {
  expression target;
  expression source;
  std::optional<expression> condition;
  bool recursive = false;
  block body;
  block otherwise;
};

/// A set block, or a filter block if it has no target.
struct capture_statement {
  std::optional<expression> target;
  expression filtered;
  block body;
};

struct with_statement {
  std::vector<set_statement> bindings;
  block body;
};

struct macro_statement {
  struct parameter {
    symbol name;
    std::optional<expression> fallback;
  };
  symbol name = caller_symbol;
  std::vector<parameter> parameters;
  block body;
  /// A macro accepts these only if its body mentions them.
  bool takes_caller = false;
  bool takes_varargs = false;
  bool takes_kwargs = false;
};

struct call_statement {
  expression call;
  macro_statement caller;
};

enum class flow { onward, break_loop, continue_loop };

struct statement {
  std::variant<output_statement, if_statement, set_statement, for_statement, capture_statement, with_statement,
               macro_statement, call_statement, flow>
      content;
};

/// A parsed template, which threads may share.
struct program {
  block body;
  list names;
};

}  // namespace dynamo::jinja
