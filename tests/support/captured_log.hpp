#pragma once

#include <spdlog/sinks/base_sink.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "base/log.hpp"

namespace dynamo::test {

/// Takes the place of the default logger. No other thread may log while it is made or destroyed.
class captured_log {
public:
  explicit captured_log(log_format format = log_format::json_lines,
                        spdlog::level::level_enum least = spdlog::level::info) {
    spdlog::set_default_logger(make_logger(sink_, format));
    spdlog::default_logger()->set_level(least);
  }
  captured_log(const captured_log&) = delete;
  captured_log& operator=(const captured_log&) = delete;
  ~captured_log() { spdlog::set_default_logger(before_); }

  std::vector<std::string> lines() const { return sink_->lines(); }

  /// Of the lines that hold `text`.
  std::ptrdiff_t count(std::string_view text) const {
    return std::ranges::count_if(lines(), [&](const auto& line) { return line.find(text) != std::string::npos; });
  }

private:
  class line_sink final : public spdlog::sinks::base_sink<std::mutex> {
  public:
    std::vector<std::string> lines() {
      const std::scoped_lock lock{mutex_};
      return lines_;
    }

  private:
    void sink_it_(const spdlog::details::log_msg& line) override {
      spdlog::memory_buf_t text;
      formatter_->format(line, text);
      lines_.push_back(fmt::to_string(text));
    }
    void flush_() override {}

    std::vector<std::string> lines_;
  };

  std::shared_ptr<spdlog::logger> before_ = spdlog::default_logger();
  std::shared_ptr<line_sink> sink_ = std::make_shared<line_sink>();
};

}  // namespace dynamo::test
