#include "text/jinja/printing.hpp"

#include <algorithm>
#include <cmath>

#include "text/jinja/operators.hpp"
#include "text/jinja/unicode.hpp"

namespace dynamo::jinja {
namespace {

/// Copies `text`, asking `escape` about each character whose first byte is `suspect`. An empty answer keeps it.
template <class Suspect, class Escape>
void write_escaped(text_builder& out, std::string_view text, Suspect suspect, Escape escape) {
  while (!text.empty()) {
    const auto plain = static_cast<std::size_t>(std::find_if(text.begin(), text.end(), suspect) - text.begin());
    if (plain > 0) {
      out << text.substr(0, plain);
      text.remove_prefix(plain);
      continue;
    }
    const auto character = pop_character(text);
    const std::string replacement = escape(decode(character));
    out << (replacement.empty() ? character : replacement);
  }
}

std::string number_text(const value& number) {
  if (number.is(kind::integer))
    return fmt::format("{}", number.as_integer());
  if (std::isnan(number.as_real()))
    return "nan";
  // fmt picks the same shortest digits as Python, and turns to exponents at the same sizes.
  auto text = fmt::format("{}", number.as_real());
  return text.find_first_not_of("-0123456789") == std::string::npos ? text + ".0" : text;
}

void write_string_repr(text_builder& out, std::string_view text) {
  const std::string_view quote = text.find('\'') != text.npos && text.find('"') == text.npos ? "\"" : "'";
  const auto suspect = [&](char c) { return c < ' ' || c > '~' || c == '\\' || c == quote[0]; };
  out << quote;
  write_escaped(out, text, suspect, [](std::uint32_t c) -> std::string {
    if (const auto found = std::u32string_view{U"\n\r\t\\'\""}.find(c); found != std::u32string_view::npos)
      return {'\\', "nrt\\'\""[found]};
    if (is_printable(c))
      return {};
    if (c < 0x100)
      return fmt::format("\\x{:02x}", c);
    return c < 0x10000 ? fmt::format("\\u{:04x}", c) : fmt::format("\\U{:08x}", c);
  });
  out << quote;
}

void write_repr(text_builder& out, const value& item) {
  std::string_view separator;
  switch (item.type()) {
    case kind::undefined:
      out << "Undefined";
      break;
    case kind::none:
      out << "None";
      break;
    case kind::boolean:
      out << (item.truthy() ? "True" : "False");
      break;
    case kind::integer:
    case kind::real:
      out << number_text(item);
      break;
    case kind::string:
      write_string_repr(out << (item.is_markup() ? "Markup(" : ""), item.text());
      out << (item.is_markup() ? ")" : "");
      break;
    case kind::list:
    case kind::tuple:
      out << (item.is(kind::list) ? "[" : "(");
      for (const auto& element : item.items())
        write_repr(out << std::exchange(separator, ", "), element);
      out << (item.is(kind::list) ? "]" : item.length() == 1 ? ",)" : ")");
      break;
    case kind::dict:
      out << "{";
      for (const auto& [key, element] : item.entries()) {
        write_repr(out << std::exchange(separator, ", "), key);
        write_repr(out << ": ", element);
      }
      out << "}";
      break;
    default:
      fail("printing a {} is not supported", item.type_name());
  }
}

class json_writer {
public:
  json_writer(text_builder& out, const json_style& style) : out_{out}, style_{style} {}

  void write(const value& item) {
    if (item.is(kind::string))
      write_string(item.text());
    else if (item.is(kind::dict))
      write_object(item.entries());
    else if (item.is(kind::list) || item.is(kind::tuple))
      write_container("[", item.items(), "]", [&](const value& element) { write(element); });
    else
      out_ << scalar_text(item);
  }

private:
  static std::string scalar_text(const value& item) {
    if (item.is(kind::none))
      return "null";
    if (item.is(kind::boolean))
      return item.truthy() ? "true" : "false";
    if (!item.is_number())
      item.fail_as_not("a value that JSON can hold");
    if (std::isinf(item.as_real()))
      return item.as_real() < 0 ? "-Infinity" : "Infinity";
    return std::isnan(item.as_real()) ? "NaN" : number_text(item);
  }

  void write_string(std::string_view text) {
    const auto suspect = [&](unsigned char c) {
      return c < ' ' || c == '"' || c == '\\' || (c > '~' && style_.ascii_only);
    };
    out_ << "\"";
    write_escaped(out_, text, suspect, [](std::uint32_t c) -> std::string {
      if (const auto found = std::u32string_view{U"\n\r\t\b\f\\\""}.find(c); found != std::u32string_view::npos)
        return {'\\', "nrtbf\\\""[found]};
      if (c < 0x10000)
        return fmt::format("\\u{:04x}", c);
      return fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + ((c - 0x10000) >> 10), 0xDC00 + (c & 0x3FF));
    });
    out_ << "\"";
  }

  void write_object(const dict& entries) {
    std::vector<const dict::entry*> ordered;
    for (const auto& entry : entries)
      ordered.push_back(&entry);
    if (style_.sort_keys)
      std::stable_sort(ordered.begin(), ordered.end(), [](auto* a, auto* b) { return less(a->first, b->first); });
    write_container("{", ordered, "}", [&](const dict::entry* entry) {
      if (entry->first.is(kind::string))
        write_string(entry->first.text());
      else
        write_string(scalar_text(entry->first));
      out_ << style_.key_separator;
      write(entry->second);
    });
  }

  template <class Elements, class Write>
  void write_container(std::string_view open, const Elements& elements, std::string_view close, Write write_element) {
    out_ << open;
    ++level_;
    std::string_view separator;
    for (const auto& element : elements) {
      out_ << std::exchange(separator, style_.item_separator);
      break_line();
      write_element(element);
    }
    --level_;
    if (!elements.empty())
      break_line();
    out_ << close;
  }

  void break_line() {
    if (style_.indent)
      (out_ << "\n").repeat(*style_.indent, level_);
  }

  text_builder& out_;
  const json_style& style_;
  int level_ = 0;
};

}  // namespace

void print(text_builder& out, const value& item) {
  if (item.is(kind::string))
    out << item.text();
  else if (!item.is(kind::undefined))
    write_repr(out, item);
}

value to_string(const value& item) {
  if (item.is(kind::string))
    return item;
  return item.is(kind::undefined) ? value{""} : to_repr(item);
}

value to_repr(const value& item) {
  text_builder out;
  write_repr(out, item);
  return out.take();
}

value escape_html(const value& item) {
  if (item.is_markup())
    return item;
  text_builder out;
  const auto suspect = [](char c) { return c == '&' || c == '<' || c == '>' || c == '"' || c == '\''; };
  write_escaped(out, to_string(item).text(), suspect, [](std::uint32_t c) -> std::string {
    return c == '&' ? "&amp;" : c == '<' ? "&lt;" : c == '>' ? "&gt;" : fmt::format("&#{};", c);
  });
  return value{out.take()}.as_markup();
}

value to_json(const value& item, const json_style& style) {
  text_builder out;
  json_writer{out, style}.write(item);
  return out.take();
}

}  // namespace dynamo::jinja
