#include "text/jinja/operators.hpp"

#include <algorithm>
#include <cmath>
#include <compare>
#include <tuple>

#include "text/jinja/builtins.hpp"
#include "text/jinja/formatting.hpp"
#include "text/jinja/printing.hpp"
#include "text/jinja/unicode.hpp"

namespace dynamo::jinja {
namespace {

[[noreturn]] void fail_on_operands(std::string_view verb, const value& left, const value& right) {
  left.require_defined();
  right.require_defined();
  fail("cannot {} {} and {}", verb, left.type_name(), right.type_name());
}

bool is_list_or_tuple(const value& item) {
  return item.is(kind::list) || item.is(kind::tuple);
}

value multiply_integers(wide_int left, wide_int right) {
  wide_int product = 0;
  // The stand-in for an overflow is refused like any other integer beyond 64 bits.
  return __builtin_mul_overflow(left, right, &product) ? wide_int{1} << 100 : product;
}

value integer_power(wide_int base, wide_int exponent) {
  value result = 1;
  for (; exponent > 0; exponent /= 2) {
    budget::spend();
    if (exponent % 2 == 1)
      result = multiply_integers(result.as_integer(), base);
    if (exponent > 1)
      base = multiply_integers(base, base).as_integer();
  }
  return result;
}

value integer_arithmetic(operation op, wide_int left, wide_int right) {
  switch (op) {
    case operation::add:
      return left + right;
    case operation::subtract:
      return left - right;
    case operation::multiply:
      return multiply_integers(left, right);
    case operation::power:
      return integer_power(left, right);
    default:
      // Python rounds a quotient down, where C++ rounds it towards zero.
      const wide_int quotient = left / right - (left % right != 0 && (left < 0) != (right < 0));
      return op == operation::floor_divide ? quotient : left - quotient * right;
  }
}

value real_arithmetic(operation op, double left, double right) {
  switch (op) {
    case operation::add:
      return left + right;
    case operation::subtract:
      return left - right;
    case operation::multiply:
      return left * right;
    case operation::divide:
      return left / right;
    case operation::power:
      if (const auto power = std::pow(left, right); std::isfinite(power))
        return power;
      fail("a power is out of range");
    default:
      auto remainder = std::fmod(left, right);
      if (remainder != 0 && (remainder < 0) != (right < 0))
        remainder += right;
      return op == operation::modulo ? std::copysign(remainder, right) : std::round((left - remainder) / right);
  }
}

value arithmetic(operation op, const value& left, const value& right) {
  if (!left.is_number() || !right.is_number())
    fail_on_operands(op == operation::add ? "add" : "do arithmetic on", left, right);
  if ((op == operation::divide || op == operation::floor_divide || op == operation::modulo) && !right.truthy())
    fail("division by zero");
  if (left.is_integral() && right.is_integral() && op != operation::divide &&
      (op != operation::power || right.as_integer() >= 0))
    return integer_arithmetic(op, left.as_integer(), right.as_integer());
  return real_arithmetic(op, left.as_real(), right.as_real());
}

value join_texts(std::string_view left, std::string_view right) {
  budget::check_text(left.size() + right.size());
  std::string joined;
  joined.reserve(left.size() + right.size());
  joined.append(left).append(right);
  return joined;
}

value add(const value& left, const value& right) {
  if (left.is(kind::string) && right.is(kind::string)) {
    if (left.is_markup() || right.is_markup())
      return join_texts(escape_html(left).text(), escape_html(right).text()).as_markup();
    return join_texts(left.text(), right.text());
  }
  if (!is_list_or_tuple(left) || left.type() != right.type())
    return arithmetic(operation::add, left, right);
  const auto count = left.items().size() + right.items().size();
  budget::check_memory(count * sizeof(value));
  list joined;
  joined.reserve(count);
  joined.insert(joined.end(), left.items().begin(), left.items().end());
  joined.insert(joined.end(), right.items().begin(), right.items().end());
  return {std::move(joined), left.type()};
}

value repeat(const value& sequence, std::int64_t count) {
  if (sequence.is(kind::string)) {
    text_builder out;
    out.repeat(sequence.text(), count);
    return value{out.take()}.as_markup(sequence.is_markup());
  }
  const auto& items = sequence.items();
  const auto total = items.size() * static_cast<std::size_t>(std::clamp<std::int64_t>(count, 0, INT32_MAX));
  budget::check_memory(total * sizeof(value));
  list repeated;
  repeated.reserve(total);
  while (repeated.size() < total)
    repeated.insert(repeated.end(), items.begin(), items.end());
  return {std::move(repeated), sequence.type()};
}

value multiply(const value& left, const value& right) {
  const auto& [sequence, count] = left.is_integral() ? std::tie(right, left) : std::tie(left, right);
  if (count.is_integral() && (sequence.is(kind::string) || is_list_or_tuple(sequence)))
    return repeat(sequence, count.as_index());
  return arithmetic(operation::multiply, left, right);
}

std::partial_ordering order(const value& left, const value& right) {
  budget::spend();
  if (left.is_integral() && right.is_integral())
    return left.as_integer() <=> right.as_integer();
  if (left.is_number() && right.is_number())
    return left.as_real() <=> right.as_real();
  if (left.is(kind::string) && right.is(kind::string)) {
    budget::spend_on_bytes(std::min(left.text().size(), right.text().size()));
    return left.text() <=> right.text();
  }
  if (!is_list_or_tuple(left) || left.type() != right.type())
    fail_on_operands("order", left, right);
  const auto& a = left.items();
  const auto& b = right.items();
  const auto [in_a, in_b] = std::mismatch(a.begin(), a.end(), b.begin(), b.end(), equal);
  if (in_a == a.end() || in_b == b.end())
    return a.size() <=> b.size();
  return order(*in_a, *in_b);
}

bool contains(const value& container, const value& wanted) {
  if (container.is(kind::string))
    return find_bytes(container.text(), wanted.text()) != std::string_view::npos;
  if (container.is(kind::dict))
    return container.entries().find(wanted) != nullptr;
  if (container.is(kind::generator)) {
    while (const auto* item = container.next())
      if (equal(*item, wanted))
        return true;
    return false;
  }
  const auto all = container.iterate();
  return std::any_of(all.items().begin(), all.items().end(), [&](const value& item) { return equal(item, wanted); });
}

}  // namespace

value apply(operation op, const value& left, const value& right) {
  switch (op) {
    case operation::add:
      return add(left, right);
    case operation::multiply:
      return multiply(left, right);
    case operation::modulo:
      if (left.is_markup())
        fail("formatting a string marked as safe is not supported");
      return left.is(kind::string) ? format_percent(left.text(), right) : arithmetic(op, left, right);
    case operation::concatenate:
      return join_texts(to_string(left).text(), to_string(right).text());
    case operation::equal:
      return equal(left, right);
    case operation::not_equal:
      return !equal(left, right);
    case operation::less:
      return std::is_lt(order(left, right));
    case operation::less_equal:
      return std::is_lteq(order(left, right));
    case operation::greater:
      return std::is_gt(order(left, right));
    case operation::greater_equal:
      return std::is_gteq(order(left, right));
    case operation::in:
      return contains(right, left);
    case operation::not_in:
      return !contains(right, left);
    default:
      return arithmetic(op, left, right);
  }
}

bool less(const value& left, const value& right) {
  return std::is_lt(order(left, right));
}

value negate(const value& number) {
  return number.is_integral() ? value{-number.as_integer()} : value{-number.as_real()};
}

value truncate(const value& number) {
  if (number.is_integral())
    return number.as_integer();
  if (std::isnan(number.as_real()))
    fail("NaN is not an integer");
  return static_cast<wide_int>(std::clamp(number.as_real(), -1e30, 1e30));
}

value get_attribute(const value& subject, const value& name) {
  subject.require_defined();
  if (subject.is(kind::object))
    return subject.target().attribute(name);
  if (auto method = find_method(subject, name))
    return *std::move(method);
  const auto* item = subject.is(kind::dict) ? subject.entries().find(name) : nullptr;
  return item ? *item : value::undefined(name);
}

value get_item(const value& subject, const value& key) {
  subject.require_defined();
  if (subject.is(kind::dict) && !key.is(kind::list) && !key.is(kind::dict))
    if (const auto* item = subject.entries().find(key))
      return *item;
  if (key.is(kind::string))
    return get_attribute(subject, key);
  if (!subject.is_indexable() || !key.is_integral())
    return {};
  const auto index = key.as_index() + (key.as_index() < 0 ? subject.length() : 0);
  if (index < 0 || index >= subject.length())
    return {};
  if (subject.is(kind::string))
    return value{subject.substring(index, index + 1)}.as_markup(subject.is_markup());
  return subject.items()[index];
}

value get_slice(const value& subject, const value& start, const value& stop, const value& step) {
  if (!subject.is_indexable())
    subject.fail_as_not("a string or a list to slice");
  const auto length = subject.length();
  const auto stride = step.is(kind::none) ? 1 : step.as_index();
  if (stride == 0)
    fail("the step of a slice cannot be zero");
  const std::int64_t lowest = stride > 0 ? 0 : -1;
  const std::int64_t highest = lowest + length;
  const auto resolve = [&](const value& bound, std::int64_t fallback) {
    if (bound.is(kind::none))
      return fallback;
    return std::clamp(bound.as_index() + (bound.as_index() < 0 ? length : 0), lowest, highest);
  };
  const auto from = resolve(start, stride > 0 ? lowest : highest);
  const auto to = resolve(stop, stride > 0 ? highest : lowest);
  const auto inside = [&](std::int64_t index) { return stride > 0 ? index < to : index > to; };
  if (!subject.is(kind::string)) {
    list chosen;
    for (auto index = from; inside(index); index += stride)
      chosen.push_back(subject.items()[index]);
    return {std::move(chosen), subject.type()};
  }
  text_builder out;
  if (stride == 1)
    out << subject.substring(from, to);
  else
    for (auto index = from; inside(index); index += stride)
      out << subject.substring(index, index + 1);
  return value{out.take()}.as_markup(subject.is_markup());
}

}  // namespace dynamo::jinja
