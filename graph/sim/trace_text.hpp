/// The lines, cells and times of a trace, in the forms that exports and spreadsheets give them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.hpp"

namespace dynamo::sim {

inline constexpr std::size_t max_line_bytes = std::size_t{32} << 20;

/// Reads UTF-8 or UTF-16 a little at a time. A line ends with LF, CRLF or CR.
class line_reader {
public:
  explicit line_reader(int fd) : fd_{fd} {}

  /// In UTF-8, without a byte order mark, and valid until the next call. Nothing at the end of the file.
  absl::StatusOr<std::optional<std::string_view>> next();

  /// These two are of the last line that was asked for.
  std::size_t number() const { return number_; }
  bool has_line_break() const { return has_line_break_; }

private:
  enum class encoding : std::uint8_t { unknown, utf8, utf16_little, utf16_big };

  absl::Status fill();
  void decode();

  int fd_;
  encoding encoding_ = encoding::unknown;
  std::string raw_;  // Not yet decoded.
  std::string text_;
  std::size_t start_ = 0;
  std::size_t number_ = 0;
  bool has_ended_ = false;
  bool has_line_break_ = false;
  bool follows_return_ = false;
};

std::string_view trimmed(std::string_view text);

/// Adds a line of CSV to `cells`. Returns true if it ends within quotes; the next line is then passed with `is_quoted`.
bool split_cells(std::string_view line, char separator, bool is_quoted, std::vector<std::string>& cells);

/// A finite number, with a decimal point or comma. It holds any 64-bit integer exactly.
std::optional<long double> parse_decimal(std::string_view text);

/// Reads the timestamps of one file in the order of its lines.
class time_reader {
public:
  /// Nanoseconds after the first time that was read. `unit_seconds` is what a plain number counts, unless the first
  /// one is a recent Unix time in some unit.
  absl::StatusOr<double> read(std::string_view text, double unit_seconds);

private:
  std::optional<int> days_after_first(const std::array<int, 3>& date);

  std::optional<std::array<int, 3>> first_date_;  // As it is written.
  std::optional<bool> is_day_first_;
  std::optional<long double> first_;
  long double last_ = 0;
  std::optional<long double> unit_;
};

}  // namespace dynamo::sim
