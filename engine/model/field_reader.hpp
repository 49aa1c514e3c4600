#pragma once

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "base/json.hpp"

namespace dynamo {

/// Reads typed fields of one JSON object, in which null means absent. A bad field leaves its error in `status`, unless
/// one is there already, and reads as a harmless value, so that callers check once at the end.
class field_reader {
public:
  field_reader(const json& object, absl::Status& status) : object_{object}, status_{status} {}

  bool mentions(const char* key) const { return object_.contains(key); }

  const json* find(const char* key) const {
    const auto field = object_.find(key);
    return field == object_.end() || field->is_null() ? nullptr : &*field;
  }

  int integer(const char* key, int lowest, int highest, std::optional<int> fallback = {}) const {
    const auto* field = find(key);
    if (field == nullptr && fallback)
      return *fallback;
    if (field != nullptr && field->is_number_integer() && *field >= lowest && field->get<double>() <= highest)
      return field->get<int>();
    refuse(invalid("{} must be a whole number from {} to {}", key, lowest, highest));
    return lowest;
  }

  std::vector<int> integers(const char* key, int lowest, int highest, std::vector<int> fallback) const {
    const auto* field = find(key);
    if (field == nullptr)
      return fallback;
    const auto fits = [&](const json& each) {
      return each.is_number_integer() && each >= lowest && each.get<double>() <= highest;
    };
    if (field->is_array() && std::all_of(field->begin(), field->end(), fits))
      return field->get<std::vector<int>>();
    refuse(invalid("{} must list whole numbers from {} to {}", key, lowest, highest));
    return fallback;
  }

  double positive(const char* key, std::optional<double> fallback = {}) const {
    const auto* field = find(key);
    if (field == nullptr && fallback)
      return *fallback;
    if (field != nullptr && field->is_number() && *field >= std::numeric_limits<float>::min() &&
        *field <= std::numeric_limits<float>::max())
      return field->get<double>();
    refuse(invalid("{} must be a positive number", key));
    return 1;
  }

  bool flag(const char* key, bool fallback = false) const {
    const auto* field = find(key);
    if (field != nullptr && !field->is_boolean())
      refuse(invalid("{} must be true or false", key));
    return field == nullptr ? fallback : *field == true;
  }

  std::string text(const char* key, const std::string& fallback) const {
    const auto* field = find(key);
    if (field != nullptr && !field->is_string())
      refuse(invalid("{} must be a string", key));
    return field != nullptr && field->is_string() ? field->get<std::string>() : fallback;
  }

  /// The fields of a nested object; none if it is absent.
  field_reader nested(const char* key) const {
    static const json nothing = json::object();
    const auto* field = find(key);
    if (field != nullptr && !field->is_object())
      refuse(invalid("{} must be an object", key));
    return {field != nullptr && field->is_object() ? *field : nothing, status_};
  }

  /// For reading `other` as a part of the same file.
  field_reader of(const json& other) const { return {other, status_}; }

  const json& object() const { return object_; }
  bool empty() const { return object_.empty(); }
  void refuse(const absl::Status& error) const { status_.Update(error); }

private:
  const json& object_;
  absl::Status& status_;
};

/// Text from the file, quoted and escaped so that it stays on one line.
inline std::string in_quotes(const json& value) {
  return dump_json(value).substr(0, 100);
}

}  // namespace dynamo
