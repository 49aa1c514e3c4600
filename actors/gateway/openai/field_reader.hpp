/// Reads the fields of a JSON body, with errors that name them.
#pragma once

#include <charconv>
#include <cmath>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "actors/gateway/frontend/text_request.hpp"

namespace dynamo::openai {

/// The body, which must be one object within the limits.
absl::StatusOr<std::shared_ptr<const json>> parse_body(std::string_view body, int max_depth);

/// Converts a JSON value to `T`. `expected` completes "must be ...".
template <class T>
struct field_type;

template <>
struct field_type<bool> {
  static constexpr std::string_view expected = "true or false";
  static std::optional<bool> from(const json& value) {
    return value.is_boolean() ? std::optional{value.get<bool>()} : std::nullopt;
  }
};

template <>
struct field_type<double> {
  static constexpr std::string_view expected = "a number";
  static std::optional<double> from(const json& value) {
    return value.is_number() ? std::optional{value.get<double>()} : std::nullopt;
  }
};

template <>
struct field_type<std::string> {
  static constexpr std::string_view expected = "a string";
  static std::optional<std::string> from(const json& value) {
    return value.is_string() ? std::optional{value.get<std::string>()} : std::nullopt;
  }
};

/// Some languages write 16 as 16.0.
template <>
struct field_type<std::int64_t> {
  static constexpr std::string_view expected = "an integer of at most 64 bits";
  static std::optional<std::int64_t> from(const json& value) {
    if (value.is_number_float()) {
      const auto number = value.get<double>();
      const bool fits = std::trunc(number) == number && std::abs(number) < 0x1p63;
      return fits ? std::optional{static_cast<std::int64_t>(number)} : std::nullopt;
    }
    if (value.is_number_unsigned() && !std::in_range<std::int64_t>(value.get<std::uint64_t>()))
      return std::nullopt;
    return value.is_number() ? std::optional{value.get<std::int64_t>()} : std::nullopt;
  }
};

/// A seed is any 64 bits, spelled with a sign or without.
template <>
struct field_type<std::uint64_t> {
  static constexpr std::string_view expected = field_type<std::int64_t>::expected;
  static std::optional<std::uint64_t> from(const json& value) {
    if (value.is_number_unsigned())
      return value.get<std::uint64_t>();
    return field_type<std::int64_t>::from(value);
  }
};

template <class T>
struct field_type<std::optional<T>> : field_type<T> {};

template <class T>
std::optional<std::vector<T>> list_from(const json& value) {
  if (!value.is_array())
    return std::nullopt;
  std::vector<T> list;
  for (const auto& element : value) {
    auto converted = field_type<T>::from(element);
    if (!converted)
      return std::nullopt;
    list.push_back(*std::move(converted));
  }
  return list;
}

template <>
struct field_type<std::vector<std::int64_t>> {
  static constexpr std::string_view expected = "a list of token ids";
  static auto from(const json& value) { return list_from<std::int64_t>(value); }
};

template <>
struct field_type<std::vector<std::string>> {
  static constexpr std::string_view expected = "a string or a list of strings";
  static std::optional<std::vector<std::string>> from(const json& value) {
    if (value.is_string())
      return std::vector{value.get<std::string>()};
    return list_from<std::string>(value);
  }
};

template <>
struct field_type<raw_prompt> {
  static std::optional<raw_prompt> from(const json& value) {
    if (value.is_string())
      return value.get<std::string>();
    return list_from<std::int64_t>(value);
  }
};

template <>
struct field_type<std::vector<raw_prompt>> {
  static constexpr std::string_view expected = "a string, a list of token ids, or a list of either";
  static std::optional<std::vector<raw_prompt>> from(const json& value) {
    if (auto single = field_type<raw_prompt>::from(value))
      return std::vector{*std::move(single)};
    return list_from<raw_prompt>(value);
  }
};

template <>
struct field_type<std::map<std::int64_t, double>> {
  static constexpr std::string_view expected = "an object that maps token ids to numbers";
  static std::optional<std::map<std::int64_t, double>> from(const json& value) {
    if (!value.is_object())
      return std::nullopt;
    std::map<std::int64_t, double> biases;
    for (const auto& [key, bias] : value.get_ref<const json::object_t&>()) {
      std::int64_t id = 0;
      const auto [end, error] = std::from_chars(key.data(), key.data() + key.size(), id);
      if (error != std::errc{} || end != key.data() + key.size() || !bias.is_number())
        return std::nullopt;
      biases[id] = bias.get<double>();
    }
    return biases;
  }
};

/// Reads the members of one object, where null means absent. The first error is kept in `outcome`.
class field_reader {
public:
  field_reader(const json* object, std::string prefix, absl::Status& outcome)
      : object_{object}, prefix_{std::move(prefix)}, outcome_{outcome} {}

  const json* find(const char* key) const {
    if (object_ == nullptr)
      return nullptr;
    const auto found = object_->find(key);
    return found == object_->end() || found->is_null() ? nullptr : &*found;
  }

  /// Leaves `target` alone, and returns false, if the field is absent.
  template <class T>
  bool read(const char* key, T& target) const {
    const auto* value = find(key);
    if (value == nullptr)
      return false;
    if (auto converted = field_type<T>::from(*value))
      target = *std::move(converted);  // NOLINT(bugprone-optional-value-conversion): only some targets are optional.
    else
      fail(key, fmt::format("must be {}", field_type<T>::expected));
    return true;
  }

  template <class T>
  T get(const char* key, T fallback = {}) const {
    read(key, fallback);
    return fallback;
  }

  const json* find_object(const char* key) const {
    const auto* value = find(key);
    if (value == nullptr || value->is_object())
      return value;
    fail(key, "must be an object");
    return nullptr;
  }

  field_reader nested(const char* key) const { return {find_object(key), prefix_ + key + ".", outcome_}; }

  template <class T>
  T require(const char* key) const {
    T value{};
    if (!read(key, value))
      fail(key, "is required");
    return value;
  }

  /// Calls `visit` with a reader for each object of a list, until something is wrong.
  template <class Visit>
  void for_each(const char* key, const Visit& visit) const {
    const auto* list = find(key);
    if (list != nullptr && !list->is_array())
      return fail(key, "must be a list");
    for (std::size_t i = 0; list != nullptr && i < list->size() && outcome_.ok(); ++i) {
      const auto name = fmt::format("{}[{}]", name_of(key), i);
      if ((*list)[i].is_object())
        visit(field_reader{&(*list)[i], name + ".", outcome_});
      else
        outcome_.Update(bad_field(name, "must be an object"));
    }
  }

  bool is_text(const char* key) const {
    const auto* value = find(key);
    return value != nullptr && value->is_string();
  }

  /// Whether the field asks for anything. Clients send "", [], {} and false for what they do not use.
  bool in_use(const char* key) const {
    const auto* value = find(key);
    return value != nullptr && !value->empty() && *value != false && *value != "";
  }

  void refuse_if_used(std::initializer_list<const char*> keys) const {
    for (const auto* key : keys)
      if (in_use(key))
        fail(key, "is not supported");
  }

  /// With the objects that it is in: "nvext.agent_hints.osl".
  std::string name_of(const char* key) const { return prefix_ + key; }

  void fail(const char* key, std::string_view complaint) const { outcome_.Update(bad_field(name_of(key), complaint)); }

private:
  const json* object_;
  std::string prefix_;
  absl::Status& outcome_;
};

}  // namespace dynamo::openai
