#pragma once

#include <spdlog/common.h>

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string_view>
#include <variant>

namespace spdlog {
class logger;
}

namespace dynamo {

enum class log_format : std::uint8_t { text, json };

/// A named value in a log line. It borrows its text, which may be any bytes.
struct log_field {
  log_field(std::string_view name, std::string_view text) : key{name}, value{text} {}
  log_field(std::string_view name, double number) : key{name}, value{number} {}
  template <std::integral Integer>
  log_field(std::string_view name, Integer number) : key{name} {
    if constexpr (std::same_as<Integer, bool>)
      value = number;
    else if constexpr (std::signed_integral<Integer>)
      value = std::int64_t{number};
    else
      value = std::uint64_t{number};
  }

  std::string_view key;
  std::variant<std::string_view, std::int64_t, std::uint64_t, double, bool> value;
};

/// Writes one line through spdlog's default logger: `message key=value ...` as text, or with a `fields` object as JSON.
/// Values are escaped, so put a user's text in a field and not in `message`.
void log_event(spdlog::level::level_enum level, std::string_view message, std::initializer_list<log_field> fields);

std::shared_ptr<spdlog::logger> make_logger(spdlog::sink_ptr sink, log_format format);

/// Sends the log to stderr as DYNAMO_LOG and DYNAMO_LOG_FORMAT say, unless the program has chosen a default logger.
void start_logging();

}  // namespace dynamo
