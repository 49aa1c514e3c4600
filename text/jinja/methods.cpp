#include <algorithm>

#include "text/jinja/builtins.hpp"
#include "text/jinja/formatting.hpp"
#include "text/jinja/unicode.hpp"

namespace dynamo::jinja {
namespace {

constexpr auto npos = std::string_view::npos;

std::string reversed_bytes(std::string_view text) {
  budget::spend(text.size() / 8);
  return {text.rbegin(), text.rend()};
}

template <side Ends>
value strip_method(const value& self, const arguments& given) {
  const auto characters = given.bind_one({"chars", value::none()});
  const auto kept = characters.is(kind::none) ? strip(self.text(), Ends) : strip(self.text(), Ends, characters.text());
  return kept.size() == self.text().size() ? self : kept;
}

template <casing Wanted>
value case_method(const value& self, const arguments& given) {
  given.expect_none();
  return change_case(self.text(), Wanted);
}

template <casing Wanted>
value is_case_method(const value& self, const arguments& given) {
  given.expect_none();
  return has_case(self.text(), Wanted);
}

template <bool (*Predicate)(char32_t)>
value consists_of(const value& self, const arguments& given) {
  given.expect_none();
  for (auto rest = self.text(); !rest.empty();)
    if (!Predicate(decode(pop_character(rest))))
      return false;
  return self.truthy();
}

/// The arguments of a search within `self[start:end]`.
struct search_request {
  search_request(const value& self, const arguments& given) : text{self.text()} {
    const auto [sub, start, end] = given.bind({{"sub"}, {"start", value::none()}, {"end", value::none()}});
    wanted = sub;
    if (start.is(kind::none) && end.is(kind::none))
      return;
    const auto resolve = [&](const value& bound) {
      return std::max<std::int64_t>(0, bound.as_index() + (bound.as_index() < 0 ? self.length() : 0));
    };
    first = start.is(kind::none) ? 0 : resolve(start);
    const auto last = end.is(kind::none) ? self.length() : std::min(resolve(end), self.length());
    text = first <= last ? std::optional{self.substring(first, last)} : std::nullopt;
  }

  value wanted;
  std::int64_t first = 0;
  std::optional<std::string_view> text;  // Nothing if the bounds cross, where not even "" is found.
};

template <side End>
bool has_affix(std::string_view text, std::string_view affix) {
  budget::spend_on_bytes(affix.size());
  return End == side::left ? text.starts_with(affix) : text.ends_with(affix);
}

template <side End>
value affix_method(const value& self, const arguments& given) {
  const search_request request{self, given};
  const auto matches = [&](const value& affix) { return request.text && has_affix<End>(*request.text, affix.text()); };
  if (!request.wanted.is(kind::tuple))
    return matches(request.wanted);
  return std::any_of(request.wanted.items().begin(), request.wanted.items().end(), matches);
}

template <side End>
value remove_affix(const value& self, const arguments& given) {
  const auto affix = given.bind_one({"affix"});
  if (!has_affix<End>(self.text(), affix.text()))
    return self;
  return self.text().substr(End == side::left ? affix.text().size() : 0, self.text().size() - affix.text().size());
}

template <side From>
std::size_t search_from(std::string_view text, std::string_view needle) {
  if (From == side::left)
    return find_bytes(text, needle);
  const auto found = find_bytes(reversed_bytes(text), reversed_bytes(needle));
  return found == npos ? npos : text.size() - found - needle.size();
}

template <side From, bool Required>
value find_text(const value& self, const arguments& given) {
  const search_request request{self, given};
  const auto offset = request.text ? search_from<From>(*request.text, request.wanted.text()) : npos;
  if (offset == npos && Required)
    fail("'{}' did not find the text", given.callee);
  return offset == npos ? -1 : request.first + value{request.text->substr(0, offset)}.length();
}

value count_text(const value& self, const arguments& given) {
  const search_request request{self, given};
  const auto needle = request.wanted.text();
  if (!request.text || needle.empty())
    return request.text ? value{*request.text}.length() + 1 : 0;
  std::int64_t count = 0;
  for (auto at = find_bytes(*request.text, needle); at != npos;
       at = find_bytes(*request.text, needle, at + needle.size()))
    ++count;
  return count;
}

std::string_view separator_text(const value& separator) {
  if (separator.text().empty())
    fail("a separator cannot be empty");
  return separator.text();
}

template <side From>
value partition(const value& self, const arguments& given) {
  const auto separator = given.bind_one({"sep"});
  const auto text = self.text();
  const auto at = search_from<From>(text, separator_text(separator));
  if (at == npos)
    return {From == side::left ? list{self, "", ""} : list{"", "", self}, kind::tuple};
  return {list{text.substr(0, at), separator, text.substr(at + separator.text().size())}, kind::tuple};
}

/// These two return the pieces in the order in which they are cut off. A negative `cuts` never runs out.
template <side From>
list split_at_spaces(std::string_view text, std::int64_t cuts) {
  list words;
  for (text = strip(text, From); !text.empty(); text = strip(text, From)) {
    auto rest = cuts-- == 0 ? std::string_view{} : text;
    while (!rest.empty()) {
      const auto character = From == side::left ? first_character(rest) : last_character(rest);
      budget::spend_on_bytes(character.size());
      if (is_space(decode(character)))
        break;
      rest = rest.substr(From == side::left ? character.size() : 0, rest.size() - character.size());
    }
    words.emplace_back(text.substr(From == side::left ? 0 : rest.size(), text.size() - rest.size()));
    text = rest;
  }
  return words;
}

template <side From>
list split_at(std::string_view text, std::string_view separator, std::int64_t cuts) {
  const auto mirrored_text = reversed_bytes(From == side::right ? text : "");
  const auto mirrored_separator = reversed_bytes(From == side::right ? separator : "");
  list pieces;
  for (std::size_t start = 0; start <= text.size();) {
    auto end = text.size();
    if (cuts-- != 0)
      end = std::min(end, From == side::left ? find_bytes(text, separator, start)
                                             : find_bytes(mirrored_text, mirrored_separator, start));
    pieces.emplace_back(text.substr(From == side::left ? start : text.size() - end, end - start));
    start = end + separator.size();
  }
  return pieces;
}

template <side From>
value split(const value& self, const arguments& given) {
  const auto [separator, cuts] = given.bind({{"sep", value::none()}, {"maxsplit", -1}});
  auto pieces = separator.is(kind::none) ? split_at_spaces<From>(self.text(), cuts.as_index())
                                         : split_at<From>(self.text(), separator_text(separator), cuts.as_index());
  if (From == side::right)
    std::reverse(pieces.begin(), pieces.end());
  return pieces;
}

value splitlines(const value& self, const arguments& given) {
  list lines;
  for (const auto line : split_lines(self.text(), given.bind_one({"keepends", false}).truthy()))
    lines.emplace_back(line);
  return lines;
}

value replace(const value& self, const arguments& given) {
  const auto [old_text, new_text, count] = given.bind({{"old"}, {"new"}, {"count", -1}});
  const auto replacement = new_text.text();
  auto rest = self.text();
  text_builder out;
  for (auto left = count.as_index(); left != 0; --left) {
    const auto at = find_bytes(rest, old_text.text());
    if (at == npos)
      break;
    out << rest.substr(0, at) << replacement;
    if (rest.empty())
      break;
    rest.remove_prefix(at + old_text.text().size());
    if (old_text.text().empty())
      out << pop_character(rest);
  }
  return (out << rest).take();
}

value join(const value& self, const arguments& given) {
  const auto pieces = given.bind_one({"iterable"}).iterate();
  text_builder out;
  std::string_view separator;
  for (const auto& piece : pieces.items())
    out << std::exchange(separator, self.text()) << piece.text();
  return out.take();
}

template <side Padded>
value pad(const value& self, const arguments& given) {
  const auto [width, fill] = given.bind({{"width"}, {"fillchar", " "}});
  if (fill.length() != 1)
    fail("'{}' fills with exactly one character", given.callee);
  const auto missing = std::max<std::int64_t>(0, width.as_index() - self.length());
  const auto centred = missing / 2 + (missing & width.as_index() & 1);
  const auto before = Padded == side::left ? missing : Padded == side::right ? 0 : centred;
  text_builder out;
  out.repeat(fill.text(), before);
  (out << self.text()).repeat(fill.text(), missing - before);
  return out.take();
}

value zfill(const value& self, const arguments& given) {
  const auto text = self.text();
  const std::size_t sign_size = text.starts_with('-') || text.starts_with('+');
  text_builder out;
  (out << text.substr(0, sign_size)).repeat("0", given.bind_one({"width"}).as_index() - self.length());
  return (out << text.substr(sign_size)).take();
}

value format(const value& self, const arguments& given) {
  return format_braces(self.text(), given);
}

constexpr named_builtin string_methods[] = {
    {"strip", strip_method<side::both>},
    {"lstrip", strip_method<side::left>},
    {"rstrip", strip_method<side::right>},
    {"startswith", affix_method<side::left>},
    {"endswith", affix_method<side::right>},
    {"removeprefix", remove_affix<side::left>},
    {"removesuffix", remove_affix<side::right>},
    {"split", split<side::left>},
    {"rsplit", split<side::right>},
    {"splitlines", splitlines},
    {"partition", partition<side::left>},
    {"rpartition", partition<side::right>},
    {"find", find_text<side::left, false>},
    {"rfind", find_text<side::right, false>},
    {"index", find_text<side::left, true>},
    {"rindex", find_text<side::right, true>},
    {"count", count_text},
    {"replace", replace},
    {"join", join},
    {"format", format},
    {"lower", case_method<casing::lower>},
    {"upper", case_method<casing::upper>},
    {"capitalize", case_method<casing::capitalized>},
    {"title", case_method<casing::title>},
    {"islower", is_case_method<casing::lower>},
    {"isupper", is_case_method<casing::upper>},
    {"isspace", consists_of<is_space>},
    {"isalpha", consists_of<is_letter>},
    {"isalnum", consists_of<is_letter_or_number>},
    {"isdigit", consists_of<is_digit>},
    {"isdecimal", consists_of<is_digit>},
    {"ljust", pad<side::right>},
    {"rjust", pad<side::left>},
    {"center", pad<side::both>},
    {"zfill", zfill},
};

value copy(const value& self, const arguments& given) {
  given.expect_none();
  return self;
}

value count_items(const value& self, const arguments& given) {
  const auto wanted = given.bind_one({"value"});
  return std::count_if(self.items().begin(), self.items().end(), [&](const value& v) { return equal(v, wanted); });
}

value index_of_item(const value& self, const arguments& given) {
  const auto wanted = given.bind_one({"value"});
  const auto& items = self.items();
  const auto found = std::find_if(items.begin(), items.end(), [&](const value& v) { return equal(v, wanted); });
  if (found == items.end())
    fail("'index' did not find the item");
  return found - items.begin();
}

constexpr named_builtin list_methods[] = {{"count", count_items}, {"index", index_of_item}, {"copy", copy}};

value get(const value& self, const arguments& given) {
  const auto [key, fallback] = given.bind({{"key"}, {"default", value::none()}});
  const auto* found = self.entries().find(key);
  return found ? *found : fallback;
}

template <bool Keys, bool Values>
value view(const value& self, const arguments& given) {
  given.expect_none();
  list items;
  for (const auto& [key, item] : self.entries())
    items.push_back(Keys && Values ? make_pair(key, item) : Keys ? key : item);
  return {std::move(items), kind::view};
}

constexpr named_builtin dict_methods[] = {
    {"get", get},   {"items", view<true, true>}, {"keys", view<true, false>}, {"values", view<false, true>},
    {"copy", copy},
};

builtin find_unbound(const value& subject, std::string_view name) {
  if (subject.is(kind::string))
    return find_in(string_methods, name);
  if (subject.is(kind::dict))
    return find_in(dict_methods, name);
  return subject.is_indexable() ? find_in(list_methods, name) : nullptr;
}

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

bool is_unsupported(const value& subject, std::string_view name) {
  return subject.is(kind::string) &&
         is_among(name, {"casefold", "encode", "expandtabs", "format_map", "isascii", "isidentifier", "isnumeric",
                         "isprintable", "istitle", "maketrans", "swapcase", "translate"});
}

bool would_modify(const value& subject, std::string_view name) {
  if (subject.is(kind::dict))
    return is_among(name, {"clear", "pop", "popitem", "setdefault", "update"});
  return subject.is(kind::list) &&
         is_among(name, {"append", "clear", "extend", "insert", "pop", "remove", "reverse", "sort"});
}

/// What a method makes of markup is markup too.
value invoke(builtin method, const value& subject, const arguments& given) {
  if (!subject.is_markup())
    return method(subject, given);
  if (method == format || method == join || method == replace)
    fail("'{}' on a string marked as safe is not supported", given.callee);
  const auto result = method(subject, given);
  if (!result.has_items())
    return result.as_markup();
  list pieces;
  for (const auto& piece : result.items())
    pieces.push_back(piece.as_markup());
  return {std::move(pieces), result.type()};
}

}  // namespace

std::optional<value> find_method(const value& subject, const value& name) {
  if (const auto method = find_unbound(subject, name.text()))
    return make_function([=](const arguments& given) { return invoke(method, subject, given); }, subject.depth());
  if (would_modify(subject, name.text()))
    return value::forbidden(name);
  if (is_unsupported(subject, name.text()))
    return make_unsupported(name);
  return std::nullopt;
}

value call_method(const value& subject, std::string_view name, list positional) {
  return invoke(find_unbound(subject, name), subject, {.callee = name, .positional = std::move(positional)});
}

}  // namespace dynamo::jinja
