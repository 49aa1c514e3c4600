#include "text/jinja/formatting.hpp"

#include <algorithm>
#include <cmath>
#include <optional>

#include "text/jinja/operators.hpp"
#include "text/jinja/printing.hpp"
#include "text/jinja/unicode.hpp"

namespace dynamo::jinja {
namespace {

constexpr int max_number_precision = 100;

/// What both of Python's format languages can ask of one value. A zero character means that nothing was asked.
struct field_format {
  std::string_view fill = " ";
  char align = 0;
  char sign = 0;
  char grouping = 0;
  char type = 0;
  std::int64_t width = 0;
  std::optional<std::int64_t> precision;
};

/// Removes and returns the first character of `text` if it is one of `choices`.
char take_one_of(std::string_view& text, std::string_view choices) {
  if (text.empty() || choices.find(text[0]) == std::string_view::npos)
    return 0;
  return std::exchange(text, text.substr(1))[0];
}

std::int64_t take_number(std::string_view& text) {
  std::int64_t number = 0;
  while (const char digit = take_one_of(text, "0123456789"))
    number = std::min(number * 10 + (digit - '0'), std::int64_t{1} << 40);
  return number;
}

/// Removes and returns all before the first of `stops`.
std::string_view take_until(std::string_view& text, std::string_view stops) {
  const auto taken = text.substr(0, text.find_first_of(stops));
  budget::spend(1 + taken.size());
  text.remove_prefix(taken.size());
  return taken;
}

void write_padded(text_builder& out, std::string_view sign, const value& body, const field_format& format, char align) {
  const auto missing = format.width - std::ssize(sign) - body.length();
  const auto before = align == '<' ? 0 : align == '^' ? missing / 2 : missing;
  (out << (align == '=' ? sign : "")).repeat(format.fill, before);
  (out << (align == '=' ? "" : sign) << body.text()).repeat(format.fill, missing - before);
}

std::string unsigned_digits(const value& number, const field_format& format) {
  if (format.precision > max_number_precision)
    fail("a precision is larger than the limit of {} digits", max_number_precision);
  const auto precision = static_cast<int>(format.precision.value_or(6));
  const auto is_one_of = [&](std::string_view types) { return types.find(format.type) != std::string_view::npos; };
  if (is_one_of("dboxX")) {
    const auto whole = number.as_integer();
    return fmt::format(fmt::runtime(std::string{"{:"} + format.type + "}"), whole < 0 ? -whole : whole);
  }
  const auto magnitude = std::abs(number.as_real());
  if (is_one_of("eEfFgG"))
    return fmt::format(fmt::runtime(std::string{"{:.{}"} + format.type + "}"), magnitude, precision);
  if (format.type == '%')
    return fmt::format("{:.{}f}%", magnitude * 100, precision);
  if (format.type != 0 || format.precision)
    fail("this format is not supported for numbers");
  const auto text = to_string(number.is(kind::real) ? number : value{number.as_integer()});
  return std::string{strip(text.text(), side::left, "-")};
}

void write_number(text_builder& out, const value& number, const field_format& format) {
  auto digits = unsigned_digits(number, format);
  if (format.grouping)
    for (auto end = std::min(digits.find_first_not_of("0123456789"), digits.size()); end > 3; end -= 3)
      digits.insert(end - 3, 1, format.grouping);
  const auto* sign = std::signbit(number.as_real()) ? "-" : format.sign == '+' ? "+" : format.sign == ' ' ? " " : "";
  write_padded(out, sign, digits, format, format.align ? format.align : '>');
}

void write_text(text_builder& out, const value& text, const field_format& format, char align) {
  const auto shown = format.precision ? value{text.substring(0, std::min(*format.precision, text.length()))} : text;
  write_padded(out, "", shown, format, align);
}

field_format take_percent_format(std::string_view& pattern) {
  field_format format{.align = '>'};
  bool zeros = false;
  while (const char flag = take_one_of(pattern, "-+ 0")) {
    zeros |= flag == '0';
    if (flag == '-')
      format.align = '<';
    else if (flag != '0' && format.sign != '+')
      format.sign = flag;
  }
  format.width = take_number(pattern);
  if (take_one_of(pattern, "."))
    format.precision = take_number(pattern);
  format.type = take_one_of(pattern, "srdioxXeEfFgG");
  if (!format.type)
    fail("the format character '{}' is not supported", pattern.empty() ? "%" : first_character(pattern));
  if (zeros && format.align == '>' && format.type != 's' && format.type != 'r') {
    format.fill = "0";
    format.align = '=';
  }
  return format;
}

field_format parse_brace_format(std::string_view text) {
  field_format format;
  if (auto rest = text; !rest.empty()) {
    const auto fill = pop_character(rest);
    format.align = take_one_of(rest, "<>^=");
    if (format.align) {
      format.fill = fill;
      text = rest;
    } else {
      format.align = take_one_of(text, "<>^=");
    }
  }
  format.sign = take_one_of(text, "+- ");
  if (take_one_of(text, "0")) {
    format.fill = "0";
    format.align = format.align ? format.align : '=';
  }
  format.width = take_number(text);
  format.grouping = take_one_of(text, ",_");
  if (take_one_of(text, "."))
    format.precision = take_number(text);
  format.type = take_one_of(text, "sdboxXeEfFgG%");
  if (!text.empty())
    fail("the format character '{}' is not supported", first_character(text));
  return format;
}

bool is_index(std::string_view name) {
  return !name.empty() && name.find_first_not_of("0123456789") == std::string_view::npos;
}

/// Resolves a field such as `0`, `user.name` or `items[2]`.
value take_field(std::string_view& field, const arguments& given, std::size_t& next_position) {
  auto name = take_until(field, ".[!:");
  const value* found = nullptr;
  if (name.empty() || is_index(name)) {
    const auto position = name.empty() ? next_position++ : static_cast<std::size_t>(take_number(name));
    found = position < given.positional.size() ? &given.positional[position] : nullptr;
  } else {
    found = given.find(name);
  }
  if (!found)
    fail("the format has a field without an argument");
  auto item = *found;
  while (const char step = take_one_of(field, ".[")) {
    auto key = take_until(field, step == '.' ? ".[!:" : "]");
    take_one_of(field, "]");
    item = step == '.' ? get_attribute(item, key) : get_item(item, is_index(key) ? value{take_number(key)} : key);
  }
  return item;
}

void write_field(text_builder& out, std::string_view field, const arguments& given, std::size_t& next_position) {
  auto item = take_field(field, given, next_position);
  if (field.starts_with("!r") || field.starts_with("!s")) {
    item = field[1] == 'r' ? to_repr(item) : to_string(item);
    field.remove_prefix(2);
  }
  take_one_of(field, ":");
  if (field.empty())
    return print(out, item);
  const auto format = parse_brace_format(field);
  if (item.is(kind::string) && (format.type == 0 || format.type == 's'))
    write_text(out, item, format, format.align && format.align != '=' ? format.align : '<');
  else
    write_number(out, item, format);
}

}  // namespace

value format_percent(std::string_view pattern, const value& operand) {
  budget::spend(pattern.size());
  const auto operands = operand.is(kind::tuple) ? operand : value{list(1, operand)};
  std::size_t used = 0;
  text_builder out;
  for (out << take_until(pattern, "%"); take_one_of(pattern, "%"); out << take_until(pattern, "%")) {
    if (take_one_of(pattern, "%")) {
      out << "%";
      continue;
    }
    const value* item = nullptr;
    if (take_one_of(pattern, "(")) {
      item = operand.entries().find(take_until(pattern, ")"));
      take_one_of(pattern, ")");
    } else if (used < operands.items().size()) {
      item = &operands.items()[used++];
    }
    if (!item)
      fail("the format has a field without an argument");
    auto format = take_percent_format(pattern);
    if (format.type == 's' || format.type == 'r') {
      write_text(out, format.type == 's' ? to_string(*item) : to_repr(*item), format, format.align);
    } else if (format.type == 'd' || format.type == 'i') {
      format.type = 'd';
      write_number(out, truncate(*item), format);
    } else {
      write_number(out, *item, format);
    }
  }
  // Python lets anything with subscripts stand for a mapping, whose entries need not all be used.
  const bool as_mapping = operand.is(kind::dict) || operand.is(kind::list) || operand.is(kind::undefined);
  if (used < operands.items().size() && !as_mapping)
    fail("the format has fewer fields than arguments");
  return out.take();
}

value format_braces(std::string_view pattern, const arguments& given) {
  std::size_t next_position = 0;
  text_builder out;
  for (out << take_until(pattern, "{}"); !pattern.empty(); out << take_until(pattern, "{}")) {
    if (pattern.starts_with("{{") || pattern.starts_with("}}")) {
      out << pattern.substr(0, 1);
      pattern.remove_prefix(2);
      continue;
    }
    const bool opened = take_one_of(pattern, "{");
    const auto field = take_until(pattern, "{}");
    if (!opened || !take_one_of(pattern, "}"))
      fail("the format has a brace that is unmatched, or nested, which is not supported");
    write_field(out, field, given, next_position);
  }
  return out.take();
}

}  // namespace dynamo::jinja
