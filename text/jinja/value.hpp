#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "text/jinja/budget.hpp"

namespace dynamo::jinja {

/// Wide enough for arithmetic on any integer that JSON brings, signed or not. A value holds magnitudes below 2^64.
__extension__ using wide_int = __int128;

/// Python's types. All from `list` to `generator` hold their items, and differ in what they allow: a view of a dict has
/// no subscripts, and a generator has no length either and yields each item once.
enum class kind : std::uint8_t {
  undefined,
  none,
  boolean,
  integer,
  real,
  string,
  list,
  tuple,
  range,
  view,
  generator,
  dict,
  object
};

class dict;
class object;
class value;
struct arguments;

using list = std::vector<value>;

/// An immutable Python value, cheap to copy. The accessors fail, as a template's error, on a value of another kind.
class value {
public:
  value() = default;
  value(bool truth) : kind_{kind::boolean}, bits_{truth} {}
  value(wide_int number);
  template <std::integral T>
  value(T number) : value{static_cast<wide_int>(number)} {}
  value(double number);
  value(std::string text);
  value(std::string_view text);
  value(const char* text) : value{std::string_view{text}} {}
  value(list items, kind as = kind::list);
  value(dict entries);
  value(std::shared_ptr<const object> target);

  static value none();
  /// What looking up `name` in vain gives. It prints as nothing, and most other uses fail with that name.
  static value undefined(const value& name);
  /// Jinja's sandbox hides the methods that would change a list or a dict.
  static value forbidden(const value& name);

  kind type() const { return kind_; }
  bool is(kind wanted) const { return kind_ == wanted; }
  bool is_integral() const { return is(kind::boolean) || is(kind::integer); }
  bool is_number() const { return is_integral() || is(kind::real); }
  bool has_items() const { return kind_ >= kind::list && kind_ <= kind::generator; }
  bool is_indexable() const { return kind_ >= kind::string && kind_ <= kind::range; }
  bool is_iterable() const { return is(kind::undefined) || (kind_ >= kind::string && kind_ <= kind::dict); }
  std::string_view type_name() const;

  /// Markup is a string that `safe` or `escape` has passed. It escapes for HTML whatever is added to it.
  bool is_markup() const { return is(kind::string) && flag_; }
  value as_markup(bool markup = true) const;

  bool truthy() const;
  wide_int as_integer() const;
  /// Clamped far beyond any length, so that sums of two do not overflow.
  std::int64_t as_index() const;
  double as_real() const;
  std::string_view text() const;
  const list& items() const;
  const dict& entries() const;
  const object& target() const;

  /// Python's `len`, which counts the code points of a string.
  std::int64_t length() const;
  /// Code points `from` up to `to` of a string, found in constant time. Both lie within the length.
  std::string_view substring(std::int64_t from, std::int64_t to) const;

  /// What a loop would visit, as a value with items. This uses up a generator.
  value iterate() const;
  /// Takes one item from a generator; null at its end.
  const value* next() const;

  /// Python's `is`.
  bool same_as(const value& other) const;
  /// Levels of containers, 0 for a scalar.
  int depth() const;

  /// Fails if this is undefined.
  void require_defined() const;
  /// Fails with "expected <wanted>, not <this type>".
  [[noreturn]] void fail_as_not(std::string_view wanted) const;

private:
  template <class T>
  const T& payload() const {
    return *static_cast<const T*>(payload_.get());
  }

  kind kind_ = kind::undefined;
  bool flag_ = false;  // A negative wide_int, a string that is markup, or an undefined that is forbidden.
  std::uint64_t bits_ = 0;
  std::shared_ptr<const void> payload_;
};

/// Python's `==`.
bool equal(const value& left, const value& right);

inline value make_pair(value first, value second) {
  return {list{std::move(first), std::move(second)}, kind::tuple};
}

/// Keeps its entries in the order of their arrival, and finds one in constant time.
class dict {
public:
  using entry = std::pair<value, value>;

  const value* find(const value& key) const;
  void set(const value& key, value item);

  std::size_t size() const { return entries_.size(); }
  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }
  int depth() const { return depth_; }

private:
  std::size_t position_of(const value& key) const;

  std::vector<entry> entries_;
  std::unordered_multimap<std::size_t, std::size_t> positions_by_hash_;  // Empty while a search is quicker.
  int depth_ = 1;
  reservation memory_{sizeof(dict)};
};

/// A value with behaviour: a function, a macro, a namespace or a loop.
class object {
public:
  /// `depth` is one more than that of the values that the object owns.
  explicit object(int depth = 1) : depth_{depth} {}
  virtual ~object() = default;

  virtual std::string_view type_name() const = 0;
  virtual value attribute(const value& name) const { return value::undefined(name); }
  virtual bool is_callable() const { return false; }
  virtual value call(const arguments& given) const;
  int depth() const { return depth_; }

private:
  static constexpr std::size_t typical_bytes = 192;

  int depth_;
  reservation memory_{typical_bytes};
};

}  // namespace dynamo::jinja
