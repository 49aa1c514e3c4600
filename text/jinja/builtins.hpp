#pragma once

#include <chrono>
#include <optional>
#include <span>
#include <string_view>

#include "text/jinja/objects.hpp"
#include "text/jinja/value.hpp"

/// All that a template can call by name.
namespace dynamo::jinja {

/// A filter, a test or a method.
using builtin = value (*)(const value& subject, const arguments& given);

struct named_builtin {
  std::string_view name;
  builtin function;
};

/// The `find_` functions that return a builtin return null for an unknown name.
inline builtin find_in(std::span<const named_builtin> table, std::string_view name) {
  for (const auto& entry : table)
    if (entry.name == name)
      return entry.function;
  return nullptr;
}

builtin find_filter(std::string_view name);
/// The part of `find_filter` that works on the items of a collection.
builtin find_collection_filter(std::string_view name);
builtin find_test(std::string_view name);

/// The method of a string, list or dict, bound to it.
std::optional<value> find_method(const value& subject, const value& name);
/// `name` is a method that `subject` has.
value call_method(const value& subject, std::string_view name, list positional = {});

/// A global function, or undefined. `namespaces` must outlive its use.
value find_global(const value& name, namespace_owner& namespaces, std::chrono::system_clock::time_point now);

}  // namespace dynamo::jinja
