#include "graph/sim/trace_text.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <chrono>
#include <cmath>
#include <system_error>
#include <utility>

#include "base/units.hpp"
#include "graph/file/wording.hpp"
#include "text/utf8.hpp"

namespace dynamo::sim {
namespace {

constexpr std::size_t signature_bytes = 6;
constexpr long double second_ns = 1e9L;
constexpr long double hour_ns = 3600 * second_ns;

absl::Status check_signature(std::string_view start) {
  constexpr auto packers = std::to_array<std::array<std::string_view, 2>>(
      {{"\x1F\x8B", "gzip"}, {"\x28\xB5\x2F\xFD", "zstd"}, {"\xFD\x37zXZ", "xz"}, {"BZh", "bzip2"}});
  for (const auto& [signature, program] : packers) {
    if (start.starts_with(signature))
      return invalid("the file is compressed with {0}; unpack it, or read it as <({0} -dc FILE)", program);
  }
  if (start.starts_with("PK\x03\x04"))
    return invalid("the file is a zip archive or a workbook; unpack it, or save it as CSV");
  if (start.starts_with("PAR1"))
    return invalid("the file is Parquet; export it as CSV or JSON lines");
  return absl::OkStatus();
}

/// Takes the parts of a date or a time from the front of a text.
struct scanner {
  bool take(std::string_view word) {
    const bool is_next = rest.starts_with(word);
    rest.remove_prefix(is_next ? word.size() : 0);
    return is_next;
  }

  bool is_at_digit() const { return !rest.empty() && rest.front() >= '0' && rest.front() <= '9'; }

  int number(int most_digits, int most) {
    int value = 0;
    is_sound = is_sound && is_at_digit();
    for (; most_digits > 0 && is_at_digit(); --most_digits, rest.remove_prefix(1))
      value = 10 * value + (rest.front() - '0');
    is_sound = is_sound && value <= most;
    return value;
  }

  void expect(std::string_view word) { is_sound = take(word) && is_sound; }

  std::string_view rest;
  bool is_sound = true;
};

using date_parts = std::array<int, 3>;

/// Days since 1970. `is_day_first` matters only if the year is last.
std::optional<int> day_number(date_parts parts, bool is_day_first) {
  if (parts[0] <= 31)
    parts = is_day_first ? date_parts{parts[2], parts[1], parts[0]} : date_parts{parts[2], parts[0], parts[1]};
  const auto date = std::chrono::year{parts[0]} / std::min(parts[1], 13) / std::min(parts[2], 32);
  return date.ok() ? std::optional<int>{std::chrono::sys_days{date}.time_since_epoch().count()} : std::nullopt;
}

/// Nanoseconds. Further digits are dropped.
long double take_fraction(scanner& text) {
  if (!text.take(".") && !text.take(","))
    return 0;
  int fraction = 0;
  for (int worth = 100'000'000; text.is_at_digit(); worth /= 10)
    fraction += worth * text.number(1, 9);
  return fraction;
}

/// Nanoseconds ahead of UTC.
long double take_zone(scanner& text) {
  text.take(" ");
  if (text.take("Z") || text.take("z") || text.take("UTC") || text.take("GMT") || text.rest.empty())
    return 0;
  const int sign = text.take("-") ? -1 : 1;
  if (sign > 0)
    text.expect("+");
  const int hours = text.number(2, 23);
  const int minutes = text.take(":") || text.is_at_digit() ? text.number(2, 59) : 0;
  return sign * (60 * hours + minutes) * 60 * second_ns;
}

struct clock_time {
  std::optional<date_parts> date;
  long double ns = 0;
  long double period_ns = 24 * hour_ns;  // After which it starts again, if it has no date.
};

std::optional<clock_time> parse_clock(std::string_view written) {
  const auto mark = written.substr(std::min(written.size(), written.find_first_not_of("0123456789")), 1);
  const bool has_date = mark == "-" || mark == "/" || mark == ".";
  scanner text{written};
  clock_time time;
  if (has_date) {
    for (auto& part : time.date.emplace()) {
      if (&part != time.date->data())
        text.expect(mark);
      part = text.number(4, 9999);
    }
    if (text.rest.empty())
      return text.is_sound ? std::optional{time} : std::nullopt;
    if (!text.take("T") && !text.take("t") && !text.take(", "))
      text.expect(" ");
  }
  int hours = text.number(2, 59);
  text.expect(":");
  int minutes = text.number(2, 59);
  int seconds = 0;
  if (text.take(":")) {
    seconds = text.number(2, 60);
  } else if (!has_date && text.rest.find_first_of(".,") == 0) {
    // Excel saves a time that has a fraction as 15:46.7, without its date and hour.
    seconds = std::exchange(minutes, std::exchange(hours, 0));
    time.period_ns = hour_ns;
  }
  time.ns += take_fraction(text);
  if (const bool is_late = text.take(" PM"); is_late || text.take(" AM"))
    hours = hours % 12 + (is_late ? 12 : 0);
  time.ns += ((hours * 60 + minutes) * 60 + seconds) * second_ns - take_zone(text);
  return text.is_sound && text.rest.empty() && hours <= 24 ? std::optional{time} : std::nullopt;
}

/// Nanoseconds. The range is the years 2014 to 2039.
long double unit_of(long double first, double unit_seconds) {
  for (const long double unit : {1e9L, 1e6L, 1e3L, 1.0L}) {
    if (first * unit >= 1.4e18L && first * unit < 2.2e18L)
      return unit;
  }
  return std::round(unit_seconds * second_ns);
}

}  // namespace

absl::StatusOr<std::optional<std::string_view>> line_reader::next() {
  ++number_;
  for (std::size_t length = 0;;) {
    if (follows_return_ && start_ < text_.size()) {
      start_ += text_[start_] == '\n' ? 1 : 0;
      follows_return_ = false;
    }
    const auto rest = std::string_view{text_}.substr(start_);
    length = std::find_if(rest.begin() + length, rest.end(), [](char c) { return c == '\n' || c == '\r' || c == 0; }) -
             rest.begin();
    if (length > max_line_bytes)
      return invalid("the line is longer than the limit of {}", format_bytes(max_line_bytes));
    has_line_break_ = length < rest.size();
    if (!has_line_break_ && !has_ended_) {
      DYNAMO_RETURN_IF_ERROR(fill());
      continue;
    }
    if (rest.empty())
      return std::nullopt;
    if (has_line_break_ && rest[length] == 0)
      return invalid("the line holds a zero byte, so the file is damaged or is not text");
    follows_return_ = has_line_break_ && rest[length] == '\r';
    start_ += std::min(length + 1, rest.size());
    // Files that were joined have a mark wherever one of them began.
    auto line = rest.substr(0, length);
    while (line.starts_with("\xEF\xBB\xBF"))
      line.remove_prefix(3);
    return line;
  }
}

absl::Status line_reader::fill() {
  text_.erase(0, std::exchange(start_, 0));
  std::array<char, 65536> buffer{};
  const auto count = ::read(fd_, buffer.data(), buffer.size());
  if (count < 0)
    return errno == EINTR ? absl::OkStatus() : invalid("{}", std::generic_category().message(errno));
  raw_.append(buffer.data(), static_cast<std::size_t>(count));
  has_ended_ = count == 0;
  if (encoding_ == encoding::unknown) {
    if (raw_.size() < signature_bytes && !has_ended_)
      return absl::OkStatus();
    DYNAMO_RETURN_IF_ERROR(check_signature(raw_));
    // Without a mark, UTF-16 shows by the zeros of its first character, which is ASCII.
    const auto zero = std::string_view{raw_}.substr(0, 2).find('\0');
    encoding_ = encoding::utf8;
    if (raw_.starts_with("\xFF\xFE") || zero == 1)
      encoding_ = encoding::utf16_little;
    else if (raw_.starts_with("\xFE\xFF") || zero == 0)
      encoding_ = encoding::utf16_big;
  }
  decode();
  return absl::OkStatus();
}

void line_reader::decode() {
  if (encoding_ == encoding::utf8) {
    text_ += raw_;
    raw_.clear();
    return;
  }
  const std::size_t high = encoding_ == encoding::utf16_little ? 1 : 0;
  const auto unit_at = [&](std::size_t at) -> char32_t {
    return 256U * static_cast<unsigned char>(raw_[at + high]) + static_cast<unsigned char>(raw_[at + 1 - high]);
  };
  std::size_t at = 0;
  for (; at + 2 <= raw_.size(); at += 2) {
    auto code = unit_at(at);
    if (code >> 10U == 0x36) {
      if (at + 4 > raw_.size())
        break;
      if (const auto low = unit_at(at + 2); low >> 10U == 0x37) {
        code = 0x10000 + ((code & 0x3FFU) << 10U) + (low & 0x3FFU);
        at += 2;
      }
    }
    append_utf8(code >> 11U == 0x1B ? U'\uFFFD' : code, text_);
  }
  raw_.erase(0, at);
}

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \t")));
  return text.substr(0, text.find_last_not_of(" \t") + 1);
}

bool split_cells(std::string_view line, char separator, bool is_quoted, std::vector<std::string>& cells) {
  if (is_quoted)
    cells.back() += '\n';
  else
    cells.emplace_back();
  for (std::size_t at = 0; at < line.size(); ++at) {
    const char c = line[at];
    if (c == '"' && is_quoted && line.substr(at + 1).starts_with('"'))
      cells.back() += line[++at];
    else if (c == '"' && (is_quoted || cells.back().empty()))
      is_quoted = !is_quoted;
    else if (c == separator && !is_quoted)
      cells.emplace_back();
    else if (c != ' ' || !cells.back().empty())
      cells.back() += c;
  }
  return is_quoted;
}

std::optional<long double> parse_decimal(std::string_view text) {
  std::int64_t whole = 0;
  if (const auto [end, failure] = std::from_chars(text.begin(), text.end(), whole);
      failure == std::errc{} && end == text.end())
    return whole;
  std::string digits{text};
  std::ranges::replace(digits, ',', '.');
  long double number = 0;
  const auto [end, failure] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  const bool is_number = failure == std::errc{} && end == digits.data() + digits.size() && std::isfinite(number);
  return is_number ? std::optional{number} : std::nullopt;
}

/// 01/02/2024 has two readings. The file's second date settles which, as the one that puts it nearer to the first.
std::optional<int> time_reader::days_after_first(const date_parts& date) {
  first_date_ = first_date_.value_or(date);
  std::optional<int> nearest;
  bool is_day_first = false;
  for (const bool reading : {false, true}) {
    const auto from = day_number(*first_date_, reading);
    const auto to = day_number(date, reading);
    if (from && to && is_day_first_.value_or(reading) == reading &&
        (!nearest || std::abs(*to - *from) < std::abs(*nearest))) {
      nearest = *to - *from;
      is_day_first = reading;
    }
  }
  if (date != *first_date_)
    is_day_first_ = is_day_first;
  return nearest;
}

absl::StatusOr<double> time_reader::read(std::string_view text, double unit_seconds) {
  long double ns = 0;
  const auto time = parse_clock(text);
  if (time) {
    ns = time->ns;
    if (time->date) {
      const auto days = days_after_first(*time->date);
      if (!days)
        return invalid("the timestamp {} has no such date; write it as YYYY-MM-DD", graph_file::quote(text));
      ns += *days * 24 * hour_ns;
    } else if (first_) {
      // It is the one that lies nearest to the time of the line before.
      ns += std::round((last_ - ns) / time->period_ns) * time->period_ns;
    }
  } else if (const auto number = parse_decimal(text)) {
    if (!first_)
      unit_ = unit_of(*number, unit_seconds);
    ns = std::round(*number * unit_.value_or(0));
  } else {
    return invalid("the timestamp {} is neither a number nor a time such as 2023-11-16 18:15:46.68",
                   graph_file::quote(text));
  }
  if (first_ && time.has_value() == unit_.has_value())
    return invalid("the timestamp {} is not of the same form as those before it", graph_file::quote(text));
  last_ = ns;
  first_ = first_.value_or(ns);
  return static_cast<double>(ns - *first_);
}

}  // namespace dynamo::sim
