/// The forms that the value of a key can take.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/status.hpp"
#include "graph/file/description.hpp"
#include "graph/file/wording.hpp"

namespace dynamo::graph_file {

/// How JSON shows a value.
enum class value_type : std::uint8_t { text, number, real, boolean };

struct value {
  std::string text;
  std::uint64_t number = 0;  ///< A count, bytes, milliseconds, 0 or 1, or the position of a choice.
  value_type type = value_type::text;
  double real = 0;

  /// For a value whose reader keeps it within 32 bits.
  std::uint32_t count() const { return static_cast<std::uint32_t>(number); }
};

/// What a reader takes, as far as a schema can say. If nothing is set, it takes text that only it can judge.
struct value_form {
  struct range {
    double least = 0;
    double most = 0;
    bool is_whole = true;
  };

  names words;
  std::optional<range> numbers;
  names units;  ///< Any of these after a number.
};

/// Its errors name the key but not the place.
class value_reader {
public:
  template <std::invocable<const setting&> Read>
    requires(!std::same_as<Read, value_reader>)
  value_reader(Read read, value_form form = {}) : read_{std::move(read)}, form_{std::move(form)} {}

  absl::StatusOr<value> operator()(const setting& written) const { return read_(written); }

  const value_form& form() const { return form_; }

private:
  std::function<absl::StatusOr<value>(const setting&)> read_;
  value_form form_;
};

/// Refuses a list, a map, a missing value and bad UTF-8, then calls `reader`. Errors start with the place.
absl::StatusOr<value> read_value(const setting& written, const value_reader& reader);

value_reader count(std::uint32_t least, std::uint32_t most);

/// "auto" gives 0.
value_reader count_or_auto(std::uint32_t least, std::uint32_t most);

value_reader power_of_two(std::uint32_t least, std::uint32_t most);

/// From 0 to `most`.
value_reader real(double most);

/// One of a few numbers.
value_reader count_among(names choices);

/// The bounds are spelled as in a graph file.
value_reader size(std::string_view least, std::string_view most);
value_reader duration(std::string_view least, std::string_view most);

/// Zero needs no unit.
value_reader size_or_zero(std::string_view most);

/// As `size_or_zero`. Only the text tells "auto" from zero.
value_reader size_or_auto(std::string_view most);

/// Likewise.
value_reader size_or_auto(std::string_view least, std::string_view most);
value_reader duration_or_auto(std::string_view most);

value_reader choice(names choices);

absl::StatusOr<value> boolean(const setting& written);
absl::StatusOr<value> any_text(const setting& written);

/// Text with no control characters.
absl::StatusOr<value> one_line(const setting& written);

/// Names, addresses and CIDR ranges, for `items_of`.
absl::StatusOr<value> host_list(const setting& written);

/// What commas or spaces set apart.
std::vector<std::string> items_of(const std::string& list);

/// Its number is 0xRRGGBB.
absl::StatusOr<value> colour(const setting& written);

absl::StatusOr<value> host_name(const setting& written);
absl::StatusOr<value> variable_name(const setting& written);
absl::StatusOr<value> variable_name_or_none(const setting& written);

/// An absolute path, or nothing. The folder need not exist, so a relative one is always beside the graph file.
absl::StatusOr<value> folder_path(const setting& written);

/// The URL of a bucket, or nothing.
absl::StatusOr<value> bucket_address(const setting& written);

/// auto, cpu, cuda, or cuda:N with that number.
absl::StatusOr<value> device_name(const setting& written);

absl::StatusOr<value> region_name(const setting& written);

/// Inline Jinja, or the content of the .jinja file that the setting names. Its syntax is checked.
absl::StatusOr<value> jinja_source(const setting& written);

}  // namespace dynamo::graph_file
