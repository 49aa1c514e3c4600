#include <array>
#include <ctime>

#include "text/jinja/builtins.hpp"
#include "text/jinja/printing.hpp"

namespace dynamo::jinja {
namespace {

value range(const arguments& given) {
  auto [start, stop, step] = given.bind({{"start"}, {"stop", 0}, {"step", 1}});
  if (given.positional.size() == 1)
    std::swap(start, stop);
  const auto stride = step.as_integer();
  if (stride == 0)
    fail("the step of a range cannot be zero");
  const auto first = start.as_integer();
  const auto count = std::max<wide_int>(0, (stop.as_integer() - first + stride + (stride > 0 ? -1 : 1)) / stride);
  if (count > max_range_items)
    fail("a range is longer than the limit of {} items", max_range_items);
  list numbers;
  numbers.reserve(static_cast<std::size_t>(count));
  for (wide_int i = 0; i < count; ++i)
    numbers.emplace_back(first + i * stride);
  return {std::move(numbers), kind::range};
}

/// Python's `dict(...)`.
dict collect(const arguments& given) {
  if (given.positional.size() > 1)
    fail("'{}' takes at most one argument without a name", given.callee);
  dict entries;
  for (const auto& source : given.positional) {
    source.require_defined();
    const auto pairs = source.is(kind::dict) ? call_method(source, "items") : source.iterate();
    for (const auto& element : pairs.items()) {
      const auto pair = element.iterate();
      if (pair.length() != 2)
        fail("'{}' needs pairs of a key and a value", given.callee);
      entries.set(pair.items()[0], pair.items()[1]);
    }
  }
  for (const auto& [key, item] : given.named)
    entries.set(key, item);
  return entries;
}

value raise_exception(const arguments& given) {
  throw raised_error{std::string{to_string(given.bind_one({"message"})).text()}};
}

/// Python's `strftime` of a local time without a zone.
value format_time(std::string_view format, std::chrono::system_clock::time_point now) {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(now);
  const auto since_epoch = std::chrono::system_clock::to_time_t(seconds);
  std::tm local{};
  ::localtime_r(&since_epoch, &local);
  budget::spend(100 + format.size());
  std::string pattern = " ";  // So that an empty result can only mean one that did not fit.
  while (!format.empty()) {
    const auto piece = format.substr(0, format[0] == '%' ? 2 : 1);
    format.remove_prefix(piece.size());
    if (piece == "%f")
      pattern += fmt::format("{:06}", (now - seconds) / std::chrono::microseconds{1});
    else if (piece != "%z" && piece != "%Z")
      pattern += piece;
  }
  std::array<char, 4096> buffer{};
  const auto size = std::strftime(buffer.data(), buffer.size(), pattern.c_str(), &local);
  if (size == 0)
    fail("a formatted time is longer than the limit of {} bytes", buffer.size());
  return std::string_view{buffer.data() + 1, size - 1};
}

value joiner(const arguments& given) {
  const auto separator = given.bind_one({"sep", ", "});
  auto next = [separator, used = false](const arguments& /*given*/) mutable {
    return std::exchange(used, true) ? separator : value{""};
  };
  return make_function(std::move(next), separator.depth());
}

}  // namespace

value find_global(const value& name, namespace_owner& namespaces, std::chrono::system_clock::time_point now) {
  if (name.text() == "range")
    return make_function(range);
  if (name.text() == "dict")
    return make_function(collect);
  if (name.text() == "namespace")
    return make_function([&namespaces](const arguments& given) { return namespaces.make(collect(given)); });
  if (name.text() == "joiner")
    return make_function(joiner);
  if (name.text() == "raise_exception")
    return make_function(raise_exception);
  if (name.text() == "strftime_now")
    return make_function([now](const arguments& given) { return format_time(given.bind_one({"format"}).text(), now); });
  if (name.text() == "cycler" || name.text() == "lipsum")
    return make_unsupported(name);
  return value::undefined(name);
}

}  // namespace dynamo::jinja
