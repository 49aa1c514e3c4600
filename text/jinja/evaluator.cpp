#include "text/jinja/evaluator.hpp"

#include <algorithm>

#include "text/jinja/lexer.hpp"
#include "text/jinja/printing.hpp"

namespace dynamo::jinja {
namespace {

/// The variables of a loop's turn, a macro's call or a block. It lives on the stack.
class scope {
public:
  /// The outermost scope, which has a value for each symbol.
  explicit scope(list globals) : globals_(std::move(globals)) {}
  explicit scope(scope* parent) : parent_{parent} {}
  scope(const scope&) = delete;
  scope& operator=(const scope&) = delete;

  const value& get(symbol name) {
    auto* current = this;
    for (; current->parent_; current = current->parent_)
      if (const auto* found = current->find_local(name))
        return *found;
    return current->globals_[name];
  }

  void set(symbol name, value item) {
    if (auto* found = parent_ ? find_local(name) : &globals_[name]) {
      *found = std::move(item);
    } else {
      memory_.grow(sizeof(locals_[0]));
      locals_.emplace_back(name, std::move(item));
    }
  }

  /// For the macros defined here. They cannot own their scope, since it holds them.
  std::weak_ptr<scope*> anchor() {
    if (!anchor_)
      anchor_ = std::make_shared<scope*>(this);
    return anchor_;
  }

private:
  value* find_local(symbol name) {
    budget::spend(locals_.size() / 16);
    for (auto& [local, item] : locals_)
      if (local == name)
        return &item;
    return nullptr;
  }

  scope* parent_ = nullptr;
  list globals_;
  std::vector<std::pair<symbol, value>> locals_;
  reservation memory_;
  std::shared_ptr<scope*> anchor_;
};

class evaluator {
public:
  explicit evaluator(const program& parsed) : program_{parsed} {}

  std::string run(const dict& variables, std::chrono::system_clock::time_point now) {
    list globals;
    for (const auto& name : program_.names) {
      const auto* given = variables.find(name);
      globals.push_back(given ? *given : find_global(name, namespaces_, now));
    }
    scope root{std::move(globals)};
    text_builder out;
    try {
      execute(program_.body, root, out);
    } catch (const raised_error&) {
      throw;
    } catch (const error& problem) {
      fail_at(line_, problem.what());
    }
    return out.take();
  }

private:
  flow execute(const block& body, scope& here, text_builder& out) {
    const depth_guard level;
    for (const auto& next : body) {
      const auto outcome = std::visit([&](const auto& content) { return execute(content, here, out); }, next.content);
      if (outcome != flow::onward)
        return outcome;
    }
    return flow::onward;
  }

  static flow execute(flow jump, scope& /*here*/, text_builder& /*out*/) { return jump; }

  flow execute(const output_statement& output, scope& here, text_builder& out) {
    print(out, evaluate(output.content, here));
    return flow::onward;
  }

  flow execute(const if_statement& choice, scope& here, text_builder& out) {
    for (const auto& branch : choice.branches)
      if (evaluate(branch.condition, here).truthy())
        return execute(branch.body, here, out);
    return choice.otherwise.empty() ? flow::onward : execute(choice.otherwise, here, out);
  }

  flow execute(const set_statement& set, scope& here, text_builder& /*out*/) {
    assign(set.target, evaluate(set.source, here), here);
    return flow::onward;
  }

  flow execute(const for_statement& loop, scope& here, text_builder& out) {
    return run_loop(loop, evaluate(loop.source, here), 0, here, out);
  }

  flow execute(const capture_statement& capture, scope& here, text_builder& out) {
    scope inner{&here};
    text_builder captured;
    if (const auto outcome = execute(capture.body, inner, captured); outcome != flow::onward)
      return outcome;
    inner.set(captured_symbol, captured.take());
    if (capture.target)
      assign(*capture.target, evaluate(capture.filtered, inner), here);
    else
      print(out, evaluate(capture.filtered, inner));
    return flow::onward;
  }

  flow execute(const with_statement& with, scope& here, text_builder& out) {
    scope inner{&here};
    for (const auto& binding : with.bindings)
      assign(binding.target, evaluate(binding.source, here), inner);
    return execute(with.body, inner, out);
  }

  flow execute(const macro_statement& macro, scope& here, text_builder& /*out*/) {
    here.set(macro.name, close_over(macro, here));
    return flow::onward;
  }

  flow execute(const call_statement& call, scope& here, text_builder& out) {
    const auto callee = evaluate(call.call.operands[0], here);
    auto given = evaluate_arguments(call.call, here);
    given.named.emplace_back(program_.names[caller_symbol], close_over(call.caller, here));
    print(out, callee.target().call(given));
    return flow::onward;
  }

  void assign(const expression& target, value item, scope& here) {
    budget::spend();
    if (target.shape == form::variable)
      return here.set(target.variable, std::move(item));
    if (target.shape == form::attribute)
      return namespace_owner::assign(here.get(target.operands[0].variable), target.constant, std::move(item));
    const auto parts = item.iterate();
    if (parts.items().size() != target.operands.size())
      fail("cannot unpack {} values into {} variables", parts.items().size(), target.operands.size());
    for (std::size_t i = 0; i < target.operands.size(); ++i)
      assign(target.operands[i], parts.items()[i], here);
  }

  flow run_loop(const for_statement& loop, const value& source, int level, scope& here, text_builder& out) {
    loop_state::item_filter accepts;
    if (loop.condition)
      accepts = [&](const value& item) {
        scope trial{&here};
        assign(loop.target, item, trial);
        return evaluate(*loop.condition, trial).truthy();
      };
    loop_state::recursion recurse;
    if (loop.recursive)
      recurse = [&](const value& children) {
        text_builder nested;
        run_loop(loop, children, level + 1, here, nested);
        return value{nested.take()};
      };
    const auto state = std::make_shared<loop_state>(source, std::move(accepts), std::move(recurse), level);
    scope around{&here};
    around.set(loop_symbol, loop_state::variable(state));
    // Jinja runs the else block unless some turn reached the end of the body, so also after an early break.
    bool finished_a_turn = false;
    while (auto item = state->advance()) {
      scope turn{&around};
      assign(loop.target, *std::move(item), turn);
      const auto outcome = execute(loop.body, turn, out);
      if (outcome == flow::break_loop)
        break;
      finished_a_turn |= outcome == flow::onward;
    }
    scope last{&here};
    return finished_a_turn ? flow::onward : execute(loop.otherwise, last, out);
  }

  value close_over(const macro_statement& macro, scope& here) {
    return make_function([this, &macro, anchor = here.anchor()](const arguments& given) {
      const auto home = anchor.lock();
      if (!home)
        fail("calling '{}' after the block that defines it has ended is not supported", given.callee);
      const int call_line = line_;
      scope inner{*home};
      bind_parameters(macro, given, inner);
      text_builder out;
      execute(macro.body, inner, out);
      line_ = call_line;
      return value{out.take()};
    });
  }

  void bind_parameters(const macro_statement& macro, const arguments& given, scope& inner) {
    const auto count = std::min(macro.parameters.size(), given.positional.size());
    if (macro.takes_varargs)
      inner.set(varargs_symbol, {list(given.positional.begin() + count, given.positional.end()), kind::tuple});
    else if (count < given.positional.size())
      fail("'{}' takes at most {} arguments", given.callee, count);
    if (macro.takes_caller)
      inner.set(caller_symbol, value::undefined(program_.names[caller_symbol]));
    budget::spend(macro.parameters.size());
    for (std::size_t i = 0; i < macro.parameters.size(); ++i) {
      const auto name = macro.parameters[i].name;
      inner.set(name, i < count ? given.positional[i] : value::undefined(program_.names[name]));
    }
    const auto open = std::span{macro.parameters}.subspan(count);
    bind_named(macro, open, given, inner);
    for (const auto& [name, fallback] : open)
      if (fallback && !given.find(program_.names[name].text()))
        inner.set(name, evaluate(*fallback, inner));
  }

  void bind_named(const macro_statement& macro, std::span<const macro_statement::parameter> open,
                  const arguments& given, scope& inner) {
    dict surplus;
    for (const auto& [key, item] : given.named) {
      const auto match =
          std::find_if(open.begin(), open.end(), [&](const auto& p) { return equal(program_.names[p.name], key); });
      if (match != open.end())
        inner.set(match->name, item);
      else if (macro.takes_caller && key.text() == "caller")
        inner.set(caller_symbol, item);
      else if (macro.takes_kwargs)
        surplus.set(key, item);
      else
        fail("'{}' got the unexpected argument '{:.64}'", given.callee, key.text());
    }
    if (macro.takes_kwargs)
      inner.set(kwargs_symbol, std::move(surplus));
  }

  value evaluate(const expression& node, scope& here) {
    const depth_guard level;
    line_ = node.line;
    const auto operand = [&](std::size_t index) { return evaluate(node.operands[index], here); };
    switch (node.shape) {
      case form::constant:
        return node.constant;
      case form::variable:
        return here.get(node.variable);
      case form::attribute:
        return get_attribute(operand(0), node.constant);
      case form::item:
      case form::binary: {
        const auto left = operand(0);
        return node.shape == form::item ? get_item(left, operand(1)) : apply(node.op, left, operand(1));
      }
      case form::call:
      case form::filter:
      case form::test:
        return evaluate_call(node, here);
      case form::negative:
        return negate(operand(0));
      case form::positive:
        return negate(negate(operand(0)));
      case form::comparison:
        return evaluate_comparison(node, here);
      case form::logical_not:
        return !operand(0).truthy();
      case form::logical_and:
      case form::logical_or: {
        auto left = operand(0);
        return left.truthy() == (node.shape == form::logical_or) ? std::move(left) : operand(1);
      }
      case form::conditional:
        return operand(operand(1).truthy() ? 0 : 2);
      default:
        return evaluate_collection(node, here);
    }
  }

  /// A list, tuple, dict or slice.
  value evaluate_collection(const expression& node, scope& here) {
    list parts;
    parts.reserve(node.operands.size());
    for (const auto& operand : node.operands)
      parts.push_back(evaluate(operand, here));
    if (node.shape == form::slice)
      return get_slice(parts[0], parts[1], parts[2], parts[3]);
    if (node.shape != form::dict_literal)
      return {std::move(parts), node.shape == form::list_literal ? kind::list : kind::tuple};
    dict entries;
    for (std::size_t i = 0; i < parts.size(); i += 2)
      entries.set(parts[i], parts[i + 1]);
    return entries;
  }

  bool evaluate_comparison(const expression& node, scope& here) {
    auto left = evaluate(node.operands[0], here);
    for (const auto& link : std::span{node.operands}.subspan(1)) {
      auto right = evaluate(link.operands[0], here);
      if (!apply(link.op, left, right).truthy())
        return false;
      left = std::move(right);
    }
    return true;
  }

  value evaluate_call(const expression& node, scope& here) {
    const auto subject = evaluate(node.operands[0], here);
    const auto given = evaluate_arguments(node, here);
    line_ = node.line;
    if (node.shape == form::call)
      return subject.target().call(given);
    if (!node.function)
      fail("the {} '{:.64}' is not supported", node.shape == form::filter ? "filter" : "test", given.callee);
    return node.function(subject, given);
  }

  arguments evaluate_arguments(const expression& call, scope& here) {
    arguments given{.callee = call.constant.text()};
    for (const auto& argument : std::span{call.operands}.subspan(1)) {
      if (argument.shape == form::named) {
        given.named.emplace_back(argument.constant, evaluate(argument.operands[0], here));
      } else if (argument.shape == form::spread) {
        const auto all = evaluate(argument.operands[0], here).iterate();
        check_spread(given, all);
        given.positional.insert(given.positional.end(), all.items().begin(), all.items().end());
      } else if (argument.shape == form::spread_named) {
        const auto all = evaluate(argument.operands[0], here);
        check_spread(given, all);
        given.named.insert(given.named.end(), all.entries().begin(), all.entries().end());
      } else {
        given.positional.push_back(evaluate(argument, here));
      }
    }
    return given;
  }

  static void check_spread(const arguments& given, const value& more) {
    constexpr std::size_t max_arguments = 1000;
    const auto added = static_cast<std::size_t>(more.length());
    if (given.positional.size() + given.named.size() + added > max_arguments)
      fail("a call has more than the limit of {} arguments", max_arguments);
    budget::spend(added);
  }

  const program& program_;
  namespace_owner namespaces_;
  int line_ = 1;
};

}  // namespace

std::string render(const program& parsed, const dict& variables, std::chrono::system_clock::time_point now) {
  return evaluator{parsed}.run(variables, now);
}

}  // namespace dynamo::jinja
