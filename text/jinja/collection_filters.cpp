#include <algorithm>
#include <charconv>

#include "text/jinja/builtins.hpp"
#include "text/jinja/operators.hpp"
#include "text/jinja/printing.hpp"
#include "text/jinja/unicode.hpp"

namespace dynamo::jinja {
namespace {

/// The `attribute` argument of a filter: a key, a path such as "function.name" or "parts.0", or none for the item
/// itself.
class item_path {
public:
  explicit item_path(const value& attribute) {
    if (!attribute.is(kind::string)) {
      if (!attribute.is(kind::none))
        keys_.push_back(attribute);
      return;
    }
    const auto parts = call_method(attribute, "split", list(1, "."));
    for (const auto& part : parts.items()) {
      const auto text = part.text();
      std::uint32_t index = 0;
      const auto [end, problem] = std::from_chars(text.data(), text.data() + text.size(), index);
      keys_.push_back(problem == std::errc{} && end == text.data() + text.size() ? index : part);
    }
  }

  value follow(value item, const value& fallback = value::none()) const {
    budget::spend(1 + keys_.size());
    for (const auto& key : keys_) {
      item = get_item(item, key);
      if (item.is(kind::undefined) && !fallback.is(kind::none))
        item = fallback;
    }
    return item;
  }

private:
  list keys_;
};

value comparable(const value& key, const value& case_sensitive) {
  return key.is(kind::string) && !case_sensitive.truthy() ? change_case(key.text(), casing::lower) : key;
}

value sorted(const value& all, bool descending, const std::function<value(const value&)>& key_of) {
  const reservation memory{2 * all.items().size() * sizeof(dict::entry)};
  std::vector<dict::entry> keyed;
  for (const auto& item : all.items())
    keyed.emplace_back(key_of(item), item);
  std::stable_sort(keyed.begin(), keyed.end(), [&](const dict::entry& a, const dict::entry& b) {
    return descending ? less(b.first, a.first) : less(a.first, b.first);
  });
  list items;
  for (auto& entry : keyed)
    items.push_back(std::move(entry.second));
  return items;
}

value sort(const value& subject, const arguments& given) {
  const auto [descending, case_sensitive, attribute] =
      given.bind({{"reverse", false}, {"case_sensitive", false}, {"attribute", value::none()}});
  const auto names = attribute.is(kind::string) ? call_method(attribute, "split", list(1, ",")) : list(1, attribute);
  const std::vector<item_path> paths(names.items().begin(), names.items().end());
  return sorted(subject.iterate(), descending.truthy(), [&](const value& item) {
    list keys;
    for (const auto& path : paths)
      keys.push_back(comparable(path.follow(item), case_sensitive));
    return keys;
  });
}

value pairs_of(const value& subject) {
  if (!subject.is(kind::dict))
    subject.fail_as_not("a dict");
  return call_method(subject, "items");
}

value dictsort(const value& subject, const arguments& given) {
  const auto [case_sensitive, by, descending] =
      given.bind({{"case_sensitive", false}, {"by", "key"}, {"reverse", false}});
  if (by.text() != "key" && by.text() != "value")
    fail("'dictsort' sorts by key or by value");
  return sorted(pairs_of(subject), descending.truthy(),
                [&](const value& pair) { return comparable(pair.items()[by.text() == "value"], case_sensitive); });
}

value items(const value& subject, const arguments& given) {
  given.expect_none();
  return {subject.is(kind::undefined) ? list{} : pairs_of(subject).items(), kind::generator};
}

value unique(const value& subject, const arguments& given) {
  const auto [case_sensitive, attribute] = given.bind({{"case_sensitive", false}, {"attribute", value::none()}});
  const item_path path{attribute};
  const auto all = subject.iterate();
  dict seen;
  list kept;
  for (const auto& item : all.items()) {
    seen.set(comparable(path.follow(item), case_sensitive), {});
    if (seen.size() > kept.size())
      kept.push_back(item);
  }
  return {std::move(kept), kind::generator};
}

template <operation Beats>
value extreme(const value& subject, const arguments& given) {
  const auto [case_sensitive, attribute] = given.bind({{"case_sensitive", false}, {"attribute", value::none()}});
  const item_path path{attribute};
  const auto all = subject.iterate();
  std::optional<dict::entry> best;
  for (const auto& item : all.items())
    if (auto key = comparable(path.follow(item), case_sensitive); !best || apply(Beats, key, best->first).truthy())
      best.emplace(std::move(key), item);
  return best ? best->second : value{};
}

value sum(const value& subject, const arguments& given) {
  auto [attribute, total] = given.bind({{"attribute", value::none()}, {"start", 0}});
  const item_path path{attribute};
  const auto all = subject.iterate();
  for (const auto& item : all.items())
    total = apply(operation::add, total, path.follow(item));
  return total;
}

value join(const value& subject, const arguments& given) {
  const auto [glue, attribute] = given.bind({{"d", ""}, {"attribute", value::none()}});
  const item_path path{attribute};
  const auto all = subject.iterate();
  const auto between = to_string(glue);
  text_builder out;
  std::string_view separator;
  for (const auto& item : all.items())
    print(out << std::exchange(separator, between.text()), path.follow(item));
  return out.take();
}

/// A filter or test that the argument at `position` names, with the arguments after it.
class delegate {
public:
  delegate(const arguments& given, std::size_t position, builtin (*find)(std::string_view), std::string_view noun) {
    if (given.positional.size() <= position)
      fail("'{}' needs the name of a {}", given.callee, noun);
    arguments_.callee = given.positional[position].text();
    arguments_.positional.assign(given.positional.begin() + position + 1, given.positional.end());
    arguments_.named = given.named;
    function_ = find(arguments_.callee);
    if (!function_)
      fail("the {} '{:.64}' is not supported", noun, arguments_.callee);
  }

  value operator()(const value& item) const {
    const depth_guard level;
    return function_(item, arguments_);
  }

private:
  builtin function_;
  arguments arguments_;
};

/// Jinja's map and select treat anything false, such as none, as empty.
value items_if_any(const value& subject) {
  return subject.truthy() ? subject.iterate() : list{};
}

value map(const value& subject, const arguments& given) {
  const auto all = items_if_any(subject);
  list mapped;
  if (given.positional.empty()) {
    const auto [attribute, fallback] = given.bind({{"attribute"}, {"default", value::none()}});
    const item_path path{attribute};
    for (const auto& item : all.items())
      mapped.push_back(path.follow(item, fallback));
  } else if (all.truthy()) {
    const delegate filter{given, 0, find_filter, "filter"};
    for (const auto& item : all.items())
      mapped.push_back(filter(item));
  }
  return {std::move(mapped), kind::generator};
}

template <bool Keep, bool ByAttribute>
value select(const value& subject, const arguments& given) {
  if (ByAttribute && given.positional.empty())
    fail("'{}' needs the name of an attribute", given.callee);
  const auto all = items_if_any(subject);
  const item_path path{ByAttribute ? given.positional[0] : value::none()};
  constexpr std::size_t test_position = ByAttribute ? 1 : 0;
  std::optional<delegate> test;
  if (given.positional.size() > test_position && all.truthy())
    test.emplace(given, test_position, find_test, "test");
  list kept;
  for (const auto& item : all.items())
    if (const auto tested = path.follow(item); (test ? (*test)(tested) : tested).truthy() == Keep)
      kept.push_back(item);
  return {std::move(kept), kind::generator};
}

value length(const value& subject, const arguments& given) {
  given.expect_none();
  return subject.length();
}

value to_list(const value& subject, const arguments& given) {
  given.expect_none();
  const auto all = subject.iterate();
  return all.is(kind::list) ? all : all.items();
}

value item_at_end(const value& subject, int index) {
  return get_item(subject.is_indexable() ? subject : to_list(subject, {}), index);
}

value first(const value& subject, const arguments& given) {
  given.expect_none();
  if (!subject.is(kind::generator))
    return item_at_end(subject, 0);
  const auto* item = subject.next();
  return item ? *item : value{};
}

value last(const value& subject, const arguments& given) {
  given.expect_none();
  if (subject.is(kind::generator))
    subject.fail_as_not("a list");
  return item_at_end(subject, -1);
}

value reverse(const value& subject, const arguments& given) {
  given.expect_none();
  if (subject.is(kind::string))
    return get_slice(subject, value::none(), value::none(), -1);
  const auto all = subject.iterate();
  return {list(all.items().rbegin(), all.items().rend()), subject.is(kind::generator) ? kind::list : kind::generator};
}

value padded(const value& row, std::int64_t size, const value& filler) {
  if (filler.is(kind::none))
    return row;
  return apply(operation::add, row, apply(operation::multiply, list(1, filler), size - row.length()));
}

value batch(const value& subject, const arguments& given) {
  const auto [row_size, filler] = given.bind({{"linecount"}, {"fill_with", value::none()}});
  const auto size = row_size.as_index();
  if (size < 1)
    fail("'batch' needs a positive size");
  const auto all = to_list(subject, {});
  list rows;
  for (std::int64_t start = 0; start < all.length(); start += size)
    rows.push_back(padded(get_slice(all, start, start + size, 1), size, filler));
  return {std::move(rows), kind::generator};
}

value slice(const value& subject, const arguments& given) {
  const auto [column_count, filler] = given.bind({{"slices"}, {"fill_with", value::none()}});
  const auto count = column_count.as_index();
  if (count < 1)
    fail("'slice' needs a positive count");
  const auto all = to_list(subject, {});
  const auto size = all.length() / count;
  const auto start_of = [&](std::int64_t column) { return column * size + std::min(column, all.length() % count); };
  list columns;
  for (std::int64_t column = 0; column < count; ++column)
    columns.push_back(padded(get_slice(all, start_of(column), start_of(column + 1), 1), size + 1, filler));
  return {std::move(columns), kind::generator};
}

constexpr named_builtin filters[] = {
    {"batch", batch},
    {"count", length},
    {"dictsort", dictsort},
    {"first", first},
    {"items", items},
    {"join", join},
    {"last", last},
    {"length", length},
    {"list", to_list},
    {"map", map},
    {"max", extreme<operation::greater>},
    {"min", extreme<operation::less>},
    {"reject", select<false, false>},
    {"rejectattr", select<false, true>},
    {"reverse", reverse},
    {"select", select<true, false>},
    {"selectattr", select<true, true>},
    {"slice", slice},
    {"sort", sort},
    {"sum", sum},
    {"unique", unique},
};

}  // namespace

builtin find_collection_filter(std::string_view name) {
  return find_in(filters, name);
}

}  // namespace dynamo::jinja
