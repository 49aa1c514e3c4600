#pragma once

#include <spdlog/common.h>

#include <concepts>
#include <cstdint>
#include <cstdio>
#include <initializer_list>
#include <memory>
#include <span>
#include <string_view>
#include <variant>

namespace spdlog {
class logger;
}

namespace dynamo {

enum class log_format : std::uint8_t { text, json_lines };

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
void log_event(spdlog::level::level_enum level, std::string_view message, std::span<const log_field> fields);

inline void log_event(spdlog::level::level_enum level, std::string_view message,
                      std::initializer_list<log_field> fields) {
  log_event(level, message, std::span{fields.begin(), fields.end()});
}

/// Writes to `file`, but drops lines while its reader is stuck, so that a full pipe cannot stop requests. It says how
/// many once it can write again.
spdlog::sink_ptr make_log_sink(std::FILE* file);

/// `sink` must format a line as soon as it gets it, since fields are borrowed.
std::shared_ptr<spdlog::logger> make_logger(spdlog::sink_ptr sink, log_format format);

/// Sends the log to stderr as DYNAMO_LOG and DYNAMO_LOG_FORMAT say, unless the program has chosen a default logger.
void start_logging();

}  // namespace dynamo
