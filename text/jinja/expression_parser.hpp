#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/jinja/lexer.hpp"
#include "text/jinja/syntax.hpp"

namespace dynamo::jinja {

/// A cursor over a template's tokens, and the grammar inside its tags.
class expression_parser {
public:
  /// One level of the parser's recursion.
  class nesting {
  public:
    explicit nesting(expression_parser& parser);
    nesting(const nesting&) = delete;
    nesting& operator=(const nesting&) = delete;
    ~nesting() { --parser_.depth_; }

  private:
    expression_parser& parser_;
  };

  explicit expression_parser(std::vector<token> tokens);

  const token& peek(std::size_t ahead = 0) const;
  const token& advance();
  /// Whether a token is the name or punctuation `spelling`.
  bool at(std::string_view spelling, std::size_t ahead = 0) const;
  bool accept(std::string_view spelling);
  void expect(std::string_view spelling);
  const token& expect(token_kind type, std::string_view description);
  [[noreturn]] void fail_expecting(std::string_view description) const;

  expression parse_expression(bool with_conditional = true);
  /// An expression, or several with commas between them.
  expression parse_tuple(bool with_conditional = true);
  expression parse_target(bool with_namespace = false);
  symbol parse_variable_name();
  /// Any filters applied to the text of a block. The first has no bar before it if `starts_bare`.
  expression parse_block_filters(bool starts_bare);

  /// How often a variable has been read so far.
  std::size_t reads_of(symbol variable) const { return reads_[variable]; }
  const list& names() const { return names_; }

  /// Jinja tolerates an unknown filter or test under a condition until it is reached. The parser marks its place before
  /// what may turn out to be a condition, and forgives those that it has met since.
  std::size_t mark_unknown() const { return unknown_.size(); }
  void forgive_unknown(std::size_t mark) { unknown_.resize(mark); }
  void refuse_unknown() const;

private:
  struct unknown_builtin {
    int line = 0;
    std::string message;
  };

  symbol intern(std::string_view name);
  expression leaf(form shape, value constant = {}) const;
  /// A node with `first` as its first operand.
  expression above(form shape, expression first) const;
  void attach(expression& parent, expression operand) const;

  expression parse_logical(form shape);
  expression parse_negation();
  std::optional<operation> accept_comparison();
  expression parse_binary(int lowest_precedence);
  expression parse_unary(bool with_filters);
  expression parse_primary();
  expression parse_name();
  expression parse_collection(form shape, std::string_view closer);
  expression parse_postfix(expression subject);
  expression parse_subscript(expression subject);
  expression parse_call(expression callee);
  void parse_arguments(expression& call);
  expression parse_builtin(form shape, expression subject);
  expression parse_test(expression subject);

  std::vector<token> tokens_;
  std::size_t position_ = 0;
  int depth_ = 0;
  std::unordered_map<std::string, symbol> symbols_;
  list names_;
  std::vector<std::size_t> reads_;
  std::vector<unknown_builtin> unknown_;
};

}  // namespace dynamo::jinja
