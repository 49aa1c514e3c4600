#include <algorithm>
#include <charconv>
#include <cmath>

#include "text/jinja/builtins.hpp"
#include "text/jinja/operators.hpp"
#include "text/jinja/printing.hpp"
#include "text/jinja/unicode.hpp"

namespace dynamo::jinja {
namespace {

template <value (*Convert)(const value&)>
value plain(const value& subject, const arguments& given) {
  given.expect_none();
  return Convert(subject);
}

value fallback(const value& subject, const arguments& given) {
  const auto [other, when_false] = given.bind({{"default_value", ""}, {"boolean", false}});
  return subject.is(kind::undefined) || (when_false.truthy() && !subject.truthy()) ? other : subject;
}

value attribute(const value& subject, const arguments& given) {
  const auto name = given.bind_one({"name"});
  if (subject.is(kind::dict))
    return find_method(subject, name).value_or(value::undefined(name));
  return get_attribute(subject, name);
}

value safe(const value& subject) {
  return to_string(subject).as_markup();
}

value force_escape(const value& subject) {
  return escape_html(subject.as_markup(false));
}

template <casing Wanted>
value recase(const value& subject) {
  return value{change_case(to_string(subject).text(), Wanted)}.as_markup(subject.is_markup());
}

/// Unlike the method of the same name, this starts no word after an apostrophe or an underscore.
value title(const value& subject) {
  const auto text = to_string(subject);
  text_builder out;
  bool starts_word = true;
  for (auto rest = text.text(); !rest.empty();) {
    const auto character = pop_character(rest);
    out << change_case(character, starts_word ? casing::upper : casing::lower);
    starts_word = is_space(decode(character)) || character.find_first_of("-({[<") == 0;
  }
  return out.take();
}

value count_words(const value& subject) {
  const auto text = to_string(subject);
  std::int64_t words = 0;
  bool in_word = false;
  for (auto rest = text.text(); !rest.empty();) {
    const auto code_point = decode(pop_character(rest));
    const bool was_in_word = std::exchange(in_word, code_point == '_' || is_letter_or_number(code_point));
    words += in_word && !was_in_word;
  }
  return words;
}

value trim(const value& subject, const arguments& given) {
  return call_method(to_string(subject), "strip", list(1, given.bind_one({"chars", value::none()})));
}

value center(const value& subject, const arguments& given) {
  return call_method(to_string(subject), "center", list(1, given.bind_one({"width", 80})));
}

value replace(const value& subject, const arguments& given) {
  const auto [old_text, new_text, count] = given.bind({{"old"}, {"new"}, {"count", value::none()}});
  return call_method(to_string(subject).as_markup(false), "replace",
                     {to_string(old_text), to_string(new_text), count.is(kind::none) ? -1 : count});
}

value format(const value& subject, const arguments& given) {
  if (given.named.empty())
    return apply(operation::modulo, to_string(subject), {given.positional, kind::tuple});
  if (!given.positional.empty())
    fail("'format' takes arguments with names or without, not both");
  dict fields;
  for (const auto& [name, item] : given.named)
    fields.set(name, item);
  return apply(operation::modulo, to_string(subject), std::move(fields));
}

/// A string as it is, or that many spaces.
value indentation(const value& width) {
  return width.is(kind::string) ? width : apply(operation::multiply, " ", width);
}

value indent(const value& subject, const arguments& given) {
  const auto [width, first, blank] = given.bind({{"width", 4}, {"first", false}, {"blank", false}});
  const auto prefix = indentation(width);
  const auto text = std::string{subject.text()} + "\n";
  text_builder out;
  std::string_view separator;
  for (const auto line : split_lines(text, false)) {
    const bool indented = separator.empty() ? first.truthy() : blank.truthy() || !line.empty();
    out << std::exchange(separator, "\n") << (indented ? prefix.text() : "") << line;
  }
  return value{out.take()}.as_markup(subject.is_markup());
}

value shorten(const value& subject, const arguments& given) {
  const auto [length, cut_words, end, leeway] =
      given.bind({{"length", 255}, {"killwords", false}, {"end", "..."}, {"leeway", value::none()}});
  const auto allowance = leeway.is(kind::none) ? 5 : leeway.as_index();
  if (length.as_index() < end.length() || allowance < 0)
    fail("'truncate' needs a length that holds its ending, and a leeway that is not negative");
  if (subject.length() <= length.as_index() + allowance)
    return subject;
  const auto kept = subject.substring(0, length.as_index() - end.length());
  const value head = cut_words.truthy() ? kept : kept.substr(0, kept.rfind(' '));
  budget::spend_on_bytes(kept.size());
  return apply(operation::add, head.as_markup(subject.is_markup()), end);
}

value tojson(const value& subject, const arguments& given) {
  const auto [ascii_only, width, separators, sort_keys] = given.bind(
      {{"ensure_ascii", false}, {"indent", value::none()}, {"separators", value::none()}, {"sort_keys", false}});
  const bool indented = !width.is(kind::none);
  const auto prefix = indented ? indentation(width) : value{};
  const auto pair = separators.is(kind::none) ? make_pair(indented ? "," : ", ", ": ") : separators.iterate();
  if (pair.length() != 2)
    fail("'tojson' needs two separators");
  return to_json(subject, {.ascii_only = ascii_only.truthy(),
                           .sort_keys = sort_keys.truthy(),
                           .indent = indented ? std::optional{prefix.text()} : std::nullopt,
                           .item_separator = pair.items()[0].text(),
                           .key_separator = pair.items()[1].text()});
}

/// A number's text as from_chars wants it: without the spaces, plus sign and underscores that Python allows.
std::string bare_number(std::string_view text) {
  budget::spend(text.size());
  text = strip(text, side::both);
  std::string bare{text.substr(text.starts_with('+') && !text.starts_with("+-"))};
  if (!bare.starts_with('_') && !bare.ends_with('_') && bare.find("__") == std::string::npos)
    std::erase(bare, '_');
  return bare;
}

template <class Number, class... Base>
std::optional<Number> parse_whole(std::string_view text, Base... base) {
  Number number{};
  const auto [end, problem] = std::from_chars(text.data(), text.data() + text.size(), number, base...);
  return problem == std::errc{} && end == text.data() + text.size() ? std::optional{number} : std::nullopt;
}

std::optional<double> real_of(const value& subject) {
  subject.require_defined();
  if (subject.is(kind::string))
    return parse_whole<double>(bare_number(subject.text()));
  return subject.is_number() ? std::optional{subject.as_real()} : std::nullopt;
}

std::optional<wide_int> parse_integer(std::string_view text, std::int64_t base) {
  const auto bare = bare_number(text);
  const bool negative = bare.starts_with('-');
  auto digits = std::string_view{bare}.substr(negative);
  if (digits.starts_with(base == 16 ? "0x" : base == 8 ? "0o" : "0b") && (base == 16 || base == 8 || base == 2))
    digits.remove_prefix(2);
  const auto magnitude = base >= 2 && base <= 36 ? parse_whole<std::uint64_t>(digits, int(base)) : std::nullopt;
  if (!magnitude)
    return std::nullopt;
  return negative ? -wide_int{*magnitude} : wide_int{*magnitude};
}

value to_float(const value& subject, const arguments& given) {
  const auto otherwise = given.bind_one({"default", 0.0});
  const auto number = real_of(subject);
  return number ? *number : otherwise;
}

value to_int(const value& subject, const arguments& given) {
  const auto [otherwise, base] = given.bind({{"default", 0}, {"base", 10}});
  if (subject.is_integral())
    return subject.as_integer();
  if (subject.is(kind::string))
    if (const auto number = parse_integer(subject.text(), base.as_index()))
      return *number;
  const auto number = real_of(subject);
  return number && std::isfinite(*number) ? truncate(*number) : otherwise;
}

value absolute(const value& subject) {
  return std::signbit(subject.as_real()) ? negate(subject) : apply(operation::add, subject, 0);
}

value round(const value& subject, const arguments& given) {
  const auto [precision, method] = given.bind({{"precision", 0}, {"method", "common"}});
  const auto digits = static_cast<int>(std::clamp<std::int64_t>(precision.as_index(), -300, 300));
  const auto number = subject.as_real();
  const auto scale = std::pow(10.0, digits);
  // Python passes through an integer here, which has no negative zero.
  if (method.text() == "ceil" || method.text() == "floor")
    return ((method.text() == "ceil" ? std::ceil(number * scale) : std::floor(number * scale)) + 0.0) / scale;
  if (method.text() != "common")
    fail("'round' knows the methods common, ceil and floor");
  if (digits < 0) {
    const auto unit = std::pow(10.0, -digits);
    const value rounded = std::nearbyint(number / unit) * unit;
    return subject.is_integral() ? truncate(rounded) : rounded;
  }
  budget::spend(digits);
  // Printing rounds the exact decimal expansion, as Python does; scaling would round twice.
  return subject.is_integral() ? truncate(subject) : real_of(fmt::format("{:.{}f}", number, digits)).value_or(number);
}

constexpr named_builtin filters[] = {
    {"abs", plain<absolute>},
    {"attr", attribute},
    {"capitalize", plain<recase<casing::capitalized>>},
    {"center", center},
    {"d", fallback},
    {"default", fallback},
    {"e", plain<escape_html>},
    {"escape", plain<escape_html>},
    {"float", to_float},
    {"forceescape", plain<force_escape>},
    {"format", format},
    {"indent", indent},
    {"int", to_int},
    {"lower", plain<recase<casing::lower>>},
    {"replace", replace},
    {"round", round},
    {"safe", plain<safe>},
    {"string", plain<to_string>},
    {"title", plain<title>},
    {"tojson", tojson},
    {"trim", trim},
    {"truncate", shorten},
    {"upper", plain<recase<casing::upper>>},
    {"wordcount", plain<count_words>},
};

}  // namespace

builtin find_filter(std::string_view name) {
  const auto found = find_in(filters, name);
  return found ? found : find_collection_filter(name);
}

}  // namespace dynamo::jinja
