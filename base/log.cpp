#include "base/log.hpp"

#include <absl/strings/ascii.h>
#include <fmt/chrono.h>
#include <poll.h>
#include <spdlog/sinks/ansicolor_sink.h>
#include <spdlog/sinks/dist_sink.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstdlib>
#include <iterator>
#include <nlohmann/json.hpp>
#include <string>

#include "base/json.hpp"

namespace dynamo {
namespace {

constexpr const char* json_logger_name = "dynamo-json";

/// The fields of the line that this thread is writing. spdlog hands a formatter nothing but text.
thread_local std::span<const log_field> current_fields;

/// In ASCII, so that no reader finds the end of a line or a terminal's command in it.
std::string quoted_text(std::string_view text) {
  return json(text).dump(-1, ' ', /*ensure_ascii=*/true, json::error_handler_t::replace);
}

bool is_plain_word(std::string_view text) {
  return !text.empty() && std::ranges::all_of(text, [](unsigned char c) {
    return absl::ascii_isgraph(c) && c != '"' && c != '\\' && c != '=';
  });
}

std::string spelled(const log_field& field, log_format format) {
  if (const auto* text = std::get_if<std::string_view>(&field.value))
    return format == log_format::text && is_plain_word(*text) ? std::string{*text} : quoted_text(*text);
  if (const auto* number = std::get_if<double>(&field.value); number != nullptr && !std::isfinite(*number))
    return "null";
  return std::visit([](auto value) { return fmt::to_string(value); }, field.value);
}

class json_formatter final : public spdlog::formatter {
public:
  void format(const spdlog::details::log_msg& line, spdlog::memory_buf_t& out) override {
    const auto micros = std::chrono::duration_cast<std::chrono::microseconds>(line.time.time_since_epoch()).count();
    const auto to = std::back_inserter(out);
    fmt::format_to(to, R"({{"time":"{:%FT%T}.{:06}Z","level":"{}","pid":{},"message":{},"fields":{{)",
                   fmt::gmtime(micros / 1'000'000), micros % 1'000'000, spdlog::level::to_string_view(line.level),
                   ::getpid(), quoted_text({line.payload.data(), line.payload.size()}));
    for (std::string_view separator; const auto& field : current_fields)
      fmt::format_to(to, "{}{}:{}", std::exchange(separator, ","), quoted_text(field.key),
                     spelled(field, log_format::json_lines));
    out.append(std::string_view{"}}\n"});
  }

  std::unique_ptr<formatter> clone() const override { return std::make_unique<json_formatter>(); }
};

class impatient_sink final : public spdlog::sinks::dist_sink_mt {
public:
  explicit impatient_sink(std::FILE* file) : descriptor_{::fileno(file)} {
    using file_sink = spdlog::sinks::ansicolor_sink<spdlog::details::console_mutex>;
    add_sink(std::make_shared<file_sink>(file, spdlog::color_mode::automatic));
  }

private:
  static constexpr int patience_ms = 100;

  void sink_it_(const spdlog::details::log_msg& line) override {
    if (!has_room(dropped_ == 0 ? patience_ms : 0)) {
      ++dropped_;
      return;
    }
    if (dropped_ > 0) {
      const auto notice = fmt::format("{} lines were dropped while the log was not read", std::exchange(dropped_, 0));
      const auto fields = std::exchange(current_fields, {});
      dist_sink::sink_it_({line.logger_name, spdlog::level::warn, notice});
      current_fields = fields;
    }
    dist_sink::sink_it_(line);
  }

  bool has_room(int wait_ms) const {
    pollfd watched{.fd = descriptor_, .events = POLLOUT};
    int ready = 0;
    while ((ready = ::poll(&watched, 1, wait_ms)) < 0 && errno == EINTR) {
    }
    return ready != 0;
  }

  int descriptor_;
  std::uint64_t dropped_ = 0;
};

std::string setting(const char* variable, const char* fallback) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0' ? value : fallback;
}

}  // namespace

void log_event(spdlog::level::level_enum level, std::string_view message, std::span<const log_field> fields) {
  auto* log = spdlog::default_logger_raw();
  if (log == nullptr || !log->should_log(level))
    return;
  std::string line{message};
  if (log->name() == json_logger_name)
    current_fields = fields;
  else
    for (const auto& field : fields)
      fmt::format_to(std::back_inserter(line), " {}={}", field.key, spelled(field, log_format::text));
  log->log(level, spdlog::string_view_t{line});
  current_fields = {};
}

spdlog::sink_ptr make_log_sink(std::FILE* file) {
  return std::make_shared<impatient_sink>(file);
}

std::shared_ptr<spdlog::logger> make_logger(spdlog::sink_ptr sink, log_format format) {
  auto log =
      std::make_shared<spdlog::logger>(format == log_format::json_lines ? json_logger_name : "dynamo", std::move(sink));
  if (format == log_format::json_lines)
    log->set_formatter(std::make_unique<json_formatter>());
  else
    log->set_pattern("%H:%M:%S.%e %^%l%$ %v");
  return log;
}

void start_logging() {
  if (spdlog::default_logger() && !spdlog::default_logger()->name().empty())
    return;
  const auto format = setting("DYNAMO_LOG_FORMAT", "text");
  const auto log = make_logger(make_log_sink(stderr), format == "json" ? log_format::json_lines : log_format::text);
  if (format != "json" && format != "text")
    log->warn("DYNAMO_LOG_FORMAT is neither text nor json");
  const auto level = setting("DYNAMO_LOG", "info");
  if (const auto chosen = spdlog::level::from_str(level); chosen != spdlog::level::off || level == "off")
    log->set_level(chosen);
  else
    log->warn("DYNAMO_LOG is none of debug, info, warn, error and off");
  spdlog::set_default_logger(log);
}

}  // namespace dynamo
