#include "text/jinja/expression_parser.hpp"

#include <algorithm>

namespace dynamo::jinja {
namespace {

struct infix {
  std::string_view spelling;
  operation op;
  int precedence = 0;
};

/// All associate to the left, even the power.
constexpr infix binary_operators[] = {
    {"+", operation::add, 1},      {"-", operation::subtract, 1}, {"~", operation::concatenate, 2},
    {"*", operation::multiply, 3}, {"/", operation::divide, 3},   {"//", operation::floor_divide, 3},
    {"%", operation::modulo, 3},   {"**", operation::power, 4},
};

constexpr infix comparisons[] = {
    {"==", operation::equal},  {"!=", operation::not_equal},     {"<", operation::less}, {"<=", operation::less_equal},
    {">", operation::greater}, {">=", operation::greater_equal}, {"in", operation::in},
};

std::optional<value> keyword_constant(std::string_view name) {
  if (name == "true" || name == "True" || name == "false" || name == "False")
    return value{name.ends_with("rue")};
  return name == "none" || name == "None" ? std::optional{value::none()} : std::nullopt;
}

[[noreturn]] void fail_on_depth(int line) {
  fail_at(line, fmt::format("the template is nested deeper than the limit of {} levels", max_syntax_depth));
}

}  // namespace

expression_parser::nesting::nesting(expression_parser& parser) : parser_{parser} {
  if (++parser_.depth_ > max_syntax_depth)
    fail_on_depth(parser_.peek().line);
}

expression_parser::expression_parser(std::vector<token> tokens) : tokens_{std::move(tokens)} {
  // In the order of their symbols.
  for (const auto* name : {"loop", "caller", "varargs", "kwargs", ""})
    intern(name);
}

const token& expression_parser::peek(std::size_t ahead) const {
  return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

const token& expression_parser::advance() {
  const auto& current = peek();
  ++position_;
  return current;
}

bool expression_parser::at(std::string_view spelling, std::size_t ahead) const {
  const auto& next = peek(ahead);
  return (next.type == token_kind::name || next.type == token_kind::punctuation) && next.text == spelling;
}

bool expression_parser::accept(std::string_view spelling) {
  const bool found = at(spelling);
  position_ += found;
  return found;
}

void expression_parser::expect(std::string_view spelling) {
  if (!accept(spelling))
    fail_expecting(fmt::format("'{}'", spelling));
}

const token& expression_parser::expect(token_kind type, std::string_view description) {
  if (peek().type != type)
    fail_expecting(description);
  return advance();
}

void expression_parser::fail_expecting(std::string_view description) const {
  const auto found = peek().type == token_kind::string ? "a string" : fmt::format("'{:.64}'", peek().text);
  fail_at(peek().line, fmt::format("expected {}, not {}", description, found));
}

void expression_parser::refuse_unknown() const {
  if (!unknown_.empty())
    fail_at(unknown_.front().line, unknown_.front().message);
}

symbol expression_parser::intern(std::string_view name) {
  const auto [entry, added] = symbols_.try_emplace(std::string{name}, static_cast<symbol>(names_.size()));
  if (added) {
    names_.emplace_back(name);
    reads_.push_back(0);
  }
  return entry->second;
}

expression expression_parser::leaf(form shape, value constant) const {
  return {.shape = shape, .line = peek().line, .constant = std::move(constant)};
}

expression expression_parser::above(form shape, expression first) const {
  auto parent = leaf(shape);
  attach(parent, std::move(first));
  return parent;
}

void expression_parser::attach(expression& parent, expression operand) const {
  // A chain such as a + b + c grows deep without any recursion in the parser.
  parent.height = std::max(parent.height, operand.height + 1);
  if (parent.height > max_syntax_depth)
    fail_on_depth(peek().line);
  parent.operands.push_back(std::move(operand));
}

expression expression_parser::parse_expression(bool with_conditional) {
  const nesting level{*this};
  const auto mark = mark_unknown();
  auto result = parse_logical(form::logical_or);
  while (with_conditional && accept("if")) {
    result = above(form::conditional, std::move(result));
    attach(result, parse_logical(form::logical_or));
    attach(result, accept("else") ? parse_expression() : leaf(form::constant));
    forgive_unknown(mark);
  }
  return result;
}

expression expression_parser::parse_tuple(bool with_conditional) {
  auto first = parse_expression(with_conditional);
  if (!at(","))
    return first;
  auto tuple = above(form::tuple_literal, std::move(first));
  while (accept(",") && !at(")") && peek().type != token_kind::block_end && peek().type != token_kind::output_end)
    attach(tuple, parse_expression(with_conditional));
  return tuple;
}

symbol expression_parser::parse_variable_name() {
  if (keyword_constant(peek().text))
    fail_expecting("a variable");
  return intern(expect(token_kind::name, "a variable").text);
}

expression expression_parser::parse_target(bool with_namespace) {
  const nesting level{*this};
  const auto parse_one = [&] {
    if (accept("(")) {
      auto inner = parse_target();
      expect(")");
      return inner;
    }
    auto target = leaf(form::variable);
    target.variable = parse_variable_name();
    if (with_namespace && accept(".")) {
      target = above(form::attribute, std::move(target));
      target.constant = expect(token_kind::name, "an attribute").text;
    }
    return target;
  };
  auto first = parse_one();
  if (!at(","))
    return first;
  auto tuple = above(form::tuple_literal, std::move(first));
  while (accept(",") && !at(")") && !at("in"))
    attach(tuple, parse_one());
  return tuple;
}

expression expression_parser::parse_block_filters(bool starts_bare) {
  auto result = leaf(form::variable);
  result.variable = captured_symbol;
  while (std::exchange(starts_bare, false) || accept("|"))
    result = parse_builtin(form::filter, std::move(result));
  return result;
}

expression expression_parser::parse_logical(form shape) {
  const bool is_or = shape == form::logical_or;
  const auto parse_operand = [&] { return is_or ? parse_logical(form::logical_and) : parse_negation(); };
  auto result = parse_operand();
  while (accept(is_or ? "or" : "and")) {
    result = above(shape, std::move(result));
    attach(result, parse_operand());
  }
  return result;
}

expression expression_parser::parse_negation() {
  if (accept("not")) {
    const nesting level{*this};
    return above(form::logical_not, parse_negation());
  }
  auto result = parse_binary(1);
  for (bool first = true; const auto op = accept_comparison(); first = false) {
    if (first)
      result = above(form::comparison, std::move(result));
    auto link = above(form::link, parse_binary(1));
    link.op = *op;
    attach(result, std::move(link));
  }
  return result;
}

std::optional<operation> expression_parser::accept_comparison() {
  for (const auto& candidate : comparisons)
    if (accept(candidate.spelling))
      return candidate.op;
  if (!at("not") || !at("in", 1))
    return std::nullopt;
  position_ += 2;
  return operation::not_in;
}

expression expression_parser::parse_binary(int lowest_precedence) {
  auto result = parse_unary(true);
  while (true) {
    const auto* found = std::find_if(std::begin(binary_operators), std::end(binary_operators),
                                     [&](const infix& candidate) { return at(candidate.spelling); });
    if (found == std::end(binary_operators) || found->precedence < lowest_precedence)
      return result;
    result = above(form::binary, std::move(result));
    result.op = found->op;
    advance();
    attach(result, parse_binary(found->precedence + 1));
  }
}

expression expression_parser::parse_unary(bool with_filters) {
  expression result;
  if (at("-") || at("+")) {
    const nesting level{*this};
    const auto shape = advance().text == "-" ? form::negative : form::positive;
    result = above(shape, parse_unary(false));
  } else {
    result = parse_postfix(parse_primary());
  }
  while (with_filters) {
    if (accept("|"))
      result = parse_builtin(form::filter, std::move(result));
    else if (accept("is"))
      result = parse_test(std::move(result));
    else if (at("("))
      result = parse_call(std::move(result));
    else
      break;
  }
  return result;
}

expression expression_parser::parse_primary() {
  if (peek().type == token_kind::name)
    return parse_name();
  if (peek().type == token_kind::number)
    return leaf(form::constant, advance().number);
  if (peek().type == token_kind::string) {
    std::string joined;
    while (peek().type == token_kind::string)
      joined += advance().text;
    return leaf(form::constant, std::move(joined));
  }
  if (accept("["))
    return parse_collection(form::list_literal, "]");
  if (accept("{"))
    return parse_collection(form::dict_literal, "}");
  if (!accept("("))
    fail_expecting("an expression");
  auto inner = at(")") ? leaf(form::tuple_literal) : parse_tuple();
  expect(")");
  return inner;
}

expression expression_parser::parse_name() {
  const auto& name = advance().text;
  if (auto constant = keyword_constant(name))
    return leaf(form::constant, *std::move(constant));
  auto result = leaf(form::variable, name);
  result.variable = intern(name);
  ++reads_[result.variable];
  return result;
}

expression expression_parser::parse_collection(form shape, std::string_view closer) {
  auto result = leaf(shape);
  while (!at(closer)) {
    attach(result, parse_expression());
    if (shape == form::dict_literal) {
      expect(":");
      attach(result, parse_expression());
    }
    if (!accept(","))
      break;
  }
  expect(closer);
  return result;
}

expression expression_parser::parse_postfix(expression subject) {
  while (true) {
    if (at("(")) {
      subject = parse_call(std::move(subject));
    } else if (accept("[")) {
      subject = parse_subscript(std::move(subject));
      expect("]");
    } else if (!accept(".")) {
      return subject;
    } else if (peek().number.is(kind::integer)) {
      subject = above(form::item, std::move(subject));
      attach(subject, parse_primary());
    } else {
      subject = above(form::attribute, std::move(subject));
      subject.constant = expect(token_kind::name, "an attribute").text;
    }
  }
}

expression expression_parser::parse_subscript(expression subject) {
  const auto left_out = [&] { return leaf(form::constant, value::none()); };
  auto result = above(form::item, std::move(subject));
  attach(result, at(":") ? left_out() : parse_tuple());
  if (at(":")) {
    result.shape = form::slice;
    while (result.operands.size() < 4)
      attach(result, accept(":") && !at(":") && !at("]") ? parse_expression() : left_out());
  }
  return result;
}

expression expression_parser::parse_call(expression callee) {
  auto name = callee.shape == form::variable || callee.shape == form::attribute ? callee.constant : "function";
  auto call = above(form::call, std::move(callee));
  call.constant = std::move(name);
  parse_arguments(call);
  return call;
}

void expression_parser::parse_arguments(expression& call) {
  expect("(");
  bool after_named = false;
  while (!at(")")) {
    if (at("*") || at("**")) {
      const auto shape = advance().text == "*" ? form::spread : form::spread_named;
      attach(call, above(shape, parse_expression()));
    } else if (peek().type == token_kind::name && at("=", 1)) {
      const auto& name = advance().text;
      advance();
      attach(call, above(form::named, parse_expression()));
      call.operands.back().constant = name;
      after_named = true;
    } else if (after_named) {
      fail_expecting("an argument with a name");
    } else {
      attach(call, parse_expression());
    }
    if (!accept(","))
      break;
  }
  expect(")");
}

expression expression_parser::parse_builtin(form shape, expression subject) {
  const auto* noun = shape == form::filter ? "filter" : "test";
  auto result = above(shape, std::move(subject));
  const auto& name = expect(token_kind::name, fmt::format("the name of a {}", noun)).text;
  result.constant = name;
  result.function = shape == form::filter ? find_filter(name) : find_test(name);
  if (!result.function)
    unknown_.push_back({result.line, fmt::format("the {} '{:.64}' is not supported", noun, name)});
  if (at("("))
    parse_arguments(result);
  return result;
}

expression expression_parser::parse_test(expression subject) {
  const bool negated = accept("not");
  const bool has_brackets = at("(", 1);
  auto test = parse_builtin(form::test, std::move(subject));
  // A single argument needs no brackets, as in `n is divisibleby 3`.
  const auto next = peek().type;
  const bool at_word = next == token_kind::name && !at("else") && !at("or") && !at("and");
  if (!has_brackets && (at_word || next == token_kind::string || next == token_kind::number || at("[") || at("{")))
    attach(test, parse_postfix(parse_primary()));
  return negated ? above(form::logical_not, std::move(test)) : std::move(test);
}

}  // namespace dynamo::jinja
