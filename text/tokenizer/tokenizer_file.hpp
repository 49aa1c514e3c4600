#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.hpp"
#include "base/status.hpp"
#include "base/types.hpp"
#include "text/tokenizer/vocabulary.hpp"

namespace dynamo::tokenizing {

/// A view of one value in tokenizer.json, which knows its path for the sake of errors. Null counts as absent.
class section {
public:
  section(const json* value, std::string path);

  bool present() const { return value_ != nullptr; }
  const std::string& path() const { return path_; }
  section operator[](std::string_view key) const;

  // An absent value is an error unless there is a fallback.
  absl::StatusOr<bool> flag(bool fallback) const;
  absl::StatusOr<std::string> text(std::optional<std::string_view> fallback = {}) const;
  absl::StatusOr<std::string> character() const;
  absl::StatusOr<std::size_t> count() const;
  absl::StatusOr<std::vector<section>> items() const;
  bool is_zero() const;

  /// The "type" of a component, or an empty string.
  std::string type() const;

  /// The components that this one stands for, in order: none if it is absent, and for a Sequence those under
  /// `list_key`.
  absl::StatusOr<std::vector<section>> steps(std::string_view list_key) const;

  /// The error that refuses this component by its type.
  absl::Status unsupported() const;

private:
  absl::Status expected(std::string_view what) const;

  const json* value_;
  std::string path_;
};

/// tokenizer.json with its two large tables kept out of the JSON tree, where they would take ten times the memory.
struct tokenizer_file {
  static absl::StatusOr<tokenizer_file> parse(std::string_view text);

  section root() const { return {settings.get(), ""}; }

  std::shared_ptr<const json> settings;
  string_table spellings;
  table<token_id> ids;        // One for each spelling.
  string_table merge_halves;  // Left, right, left, right and so on, in order of rank.
};

}  // namespace dynamo::tokenizing
