#include "text/jinja/parser.hpp"

#include <algorithm>
#include <initializer_list>

#include "base/units.hpp"
#include "text/jinja/expression_parser.hpp"

namespace dynamo::jinja {
namespace {

/// Each `parse_` function for a statement starts after its keyword and stops before the "%}" of its last tag.
class statement_parser {
public:
  explicit statement_parser(std::string_view source) : in_{tokenize(source)} {}

  program run() {
    auto body = parse_until({});
    in_.refuse_unknown();
    return {std::move(body), in_.names()};
  }

private:
  using keywords = std::initializer_list<std::string_view>;

  /// Stops before the keyword of a tag that is one of `closers`, or at the end.
  block parse_until(keywords closers) {
    const expression_parser::nesting level{in_};
    block body;
    while (in_.peek().type != token_kind::end) {
      const auto& next = in_.advance();
      if (next.type == token_kind::text) {
        body.push_back({output_statement{{.line = next.line, .constant = next.text}}});
      } else if (next.type == token_kind::output_begin) {
        body.push_back({output_statement{in_.parse_tuple()}});
        in_.expect(token_kind::output_end, "'}}'");
      } else if (std::any_of(closers.begin(), closers.end(), [&](auto closer) { return in_.at(closer); })) {
        break;
      } else {
        body.push_back(parse_statement());
        in_.expect(token_kind::block_end, "'%}'");
      }
    }
    return body;
  }

  /// Ends the opening tag and parses what it encloses. The last of `closers` ends the statement.
  block parse_body(const token& opener, keywords closers) {
    in_.accept(":");
    in_.expect(token_kind::block_end, "'%}'");
    auto body = parse_until(closers);
    if (in_.peek().type == token_kind::end)
      fail_at(opener.line, fmt::format("'{}' has no '{}'", opener.text, *std::rbegin(closers)));
    return body;
  }

  block parse_last_body(const token& opener) {
    const auto closer = "end" + opener.text;
    auto body = parse_body(opener, {closer});
    in_.advance();
    return body;
  }

  /// A body that `break` and `continue` cannot leave.
  block parse_function_body(const token& opener) {
    const bool outer = std::exchange(in_loop_, false);
    auto body = parse_last_body(opener);
    in_loop_ = outer;
    return body;
  }

  statement parse_statement() {
    const auto& opener = in_.expect(token_kind::name, "the name of a tag");
    const std::string_view tag = opener.text;
    if (tag == "if")
      return {parse_if(opener)};
    if (tag == "for")
      return {parse_for(opener)};
    if (tag == "set")
      return parse_set(opener);
    if (tag == "macro")
      return {parse_macro(opener)};
    if (tag == "call")
      return {parse_call(opener)};
    if (tag == "with")
      return {parse_with(opener)};
    if (tag == "filter")
      return {capture_statement{.filtered = in_.parse_block_filters(true), .body = parse_last_body(opener)}};
    // It marks the assistant's text for training, and otherwise only opens a scope.
    if (tag == "generation")
      return {with_statement{.body = parse_function_body(opener)}};
    if (tag == "break" || tag == "continue") {
      if (!in_loop_)
        fail_at(opener.line, fmt::format("'{}' is outside a loop", tag));
      return {tag == "break" ? flow::break_loop : flow::continue_loop};
    }
    if (tag.starts_with("end") || tag == "else" || tag == "elif")
      fail_at(opener.line, fmt::format("'{:.64}' does not belong to the block that is open", tag));
    fail_at(opener.line, fmt::format("the tag '{:.64}' is not supported", tag));
  }

  if_statement parse_if(const token& opener) {
    const auto mark = in_.mark_unknown();
    if_statement result;
    do {
      result.branches.push_back({in_.parse_tuple(false), parse_body(opener, {"elif", "else", "endif"})});
    } while (in_.accept("elif"));
    if (in_.advance().text == "else")
      result.otherwise = parse_last_body(opener);
    in_.forgive_unknown(mark);
    return result;
  }

  for_statement parse_for(const token& opener) {
    for_statement result{.target = in_.parse_target()};
    in_.expect("in");
    result.source = in_.parse_tuple(false);
    if (in_.accept("if"))
      result.condition = in_.parse_expression();
    result.recursive = in_.accept("recursive");
    const bool outer = std::exchange(in_loop_, true);
    result.body = parse_body(opener, {"else", "endfor"});
    in_loop_ = outer;
    if (in_.advance().text == "else")
      result.otherwise = result.recursive ? parse_function_body(opener) : parse_last_body(opener);
    return result;
  }

  statement parse_set(const token& opener) {
    auto target = in_.parse_target(true);
    if (in_.accept("="))
      return {set_statement{std::move(target), in_.parse_tuple()}};
    return {capture_statement{std::move(target), in_.parse_block_filters(false), parse_last_body(opener)}};
  }

  with_statement parse_with(const token& opener) {
    with_statement result;
    while (in_.peek().type != token_kind::block_end) {
      if (!result.bindings.empty())
        in_.expect(",");
      auto target = in_.parse_target();
      in_.expect("=");
      result.bindings.push_back({std::move(target), in_.parse_expression()});
    }
    result.body = parse_last_body(opener);
    return result;
  }

  void parse_parameters(macro_statement& macro) {
    in_.expect("(");
    while (!in_.accept(")")) {
      if (!macro.parameters.empty())
        in_.expect(",");
      auto& added = macro.parameters.emplace_back(macro_statement::parameter{in_.parse_variable_name()});
      if (in_.accept("="))
        added.fallback = in_.parse_expression();
    }
  }

  void parse_macro_body(const token& opener, macro_statement& macro) {
    const auto caller_reads = in_.reads_of(caller_symbol);
    const auto varargs_reads = in_.reads_of(varargs_symbol);
    const auto kwargs_reads = in_.reads_of(kwargs_symbol);
    macro.body = parse_function_body(opener);
    const auto is_implicit = [&](symbol name, std::size_t reads_before) {
      return in_.reads_of(name) > reads_before &&
             std::none_of(macro.parameters.begin(), macro.parameters.end(), [&](auto& p) { return p.name == name; });
    };
    macro.takes_caller = is_implicit(caller_symbol, caller_reads);
    macro.takes_varargs = is_implicit(varargs_symbol, varargs_reads);
    macro.takes_kwargs = is_implicit(kwargs_symbol, kwargs_reads);
  }

  macro_statement parse_macro(const token& opener) {
    macro_statement macro{.name = in_.parse_variable_name()};
    parse_parameters(macro);
    parse_macro_body(opener, macro);
    return macro;
  }

  call_statement parse_call(const token& opener) {
    call_statement result;
    if (in_.at("("))
      parse_parameters(result.caller);
    result.call = in_.parse_expression();
    if (result.call.shape != form::call)
      fail_at(opener.line, "'call' needs a call of a macro");
    parse_macro_body(opener, result.caller);
    return result;
  }

  expression_parser in_;
  bool in_loop_ = false;
};

}  // namespace

program parse(std::string_view source) {
  if (source.size() > max_source_bytes)
    fail("the source is larger than the limit of {}", format_bytes(max_source_bytes));
  return statement_parser{source}.run();
}

}  // namespace dynamo::jinja
