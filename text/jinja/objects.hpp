#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "text/jinja/value.hpp"

namespace dynamo::jinja {

struct parameter {
  std::string_view name;
  /// Without one, the argument is required.
  std::optional<value> fallback;
};

struct arguments {
  /// For error messages.
  std::string_view callee;
  list positional;
  std::vector<dict::entry> named;

  /// The value of each parameter, as Python matches them.
  template <std::size_t N>
  std::array<value, N> bind(const parameter (&parameters)[N]) const {
    std::array<value, N> values;
    bind(parameters, values);
    return values;
  }
  value bind_one(const parameter& only) const { return bind({only})[0]; }
  void expect_none() const { bind({}, {}); }
  const value* find(std::string_view name) const;

private:
  void bind(std::span<const parameter> parameters, std::span<value> values) const;
};

/// `depth` is that of the deepest value that `body` captures.
value make_function(std::function<value(const arguments&)> body, int depth = 0);
/// A function that exists in Jinja or Python, and here only fails with its name.
value make_unsupported(const value& name);

/// Namespaces are the only values that change, and so the only ones that could form a cycle or an endless chain. Their
/// owner holds each of them until nothing else does, and empties the rest when it dies.
class namespace_owner {
public:
  namespace_owner() = default;
  namespace_owner(const namespace_owner&) = delete;
  namespace_owner& operator=(const namespace_owner&) = delete;
  ~namespace_owner();

  value make(dict attributes);
  static void assign(const value& target, const value& name, value item);

private:
  class instance;

  std::vector<std::shared_ptr<instance>> instances_;
  std::size_t next_sweep_size_ = 0;
};

/// The progress of a for loop. Its filter runs only when an item is needed, since it may read what the body writes.
class loop_state {
public:
  using item_filter = std::function<bool(const value&)>;
  using recursion = std::function<value(const value&)>;

  /// `accepts` is empty for a loop without a filter, and `recurse` for one that is not recursive.
  loop_state(const value& source, item_filter accepts, recursion recurse, int level);

  /// Moves to the next item and returns it; nothing at the end.
  std::optional<value> advance();

  /// The `loop` variable. It does not keep the state alive, because the state can come to hold it.
  static value variable(const std::shared_ptr<loop_state>& state);

private:
  class handle;

  const list& items() const { return accepts_ ? accepted_ : source_.items(); }
  bool reaches(std::int64_t index);
  std::int64_t length();

  value source_;
  item_filter accepts_;
  recursion recurse_;
  int level_;
  list accepted_;
  reservation memory_;
  std::size_t examined_ = 0;
  std::int64_t index_ = -1;
  value last_changed_;
};

}  // namespace dynamo::jinja
