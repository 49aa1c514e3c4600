#pragma once

#include <fmt/core.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace dynamo::jinja {

inline constexpr std::size_t max_source_bytes = std::size_t{1} << 20;
inline constexpr int max_syntax_depth = 200;
/// Of lists and dicts, which bounds every recursion over a value, that of its destructor included.
inline constexpr int max_value_depth = 128;
/// As in Jinja's sandbox.
inline constexpr int max_range_items = 100'000;

/// What one rendering may use.
struct limits {
  /// A step is a node evaluated, an item visited, or `bytes_per_step` bytes copied or searched.
  std::uint64_t steps = 200'000'000;
  /// Of the output and of any one string.
  std::size_t text_bytes = std::size_t{128} << 20;
  /// Of all values alive at one time.
  std::size_t memory_bytes = std::size_t{512} << 20;
  /// Of blocks and expressions under evaluation, across macro calls.
  int depth = 1000;
};

inline constexpr std::size_t bytes_per_step = 32;

/// Nearly every operation of a template can fail and none recovers, so the engine throws; `chat_template` catches.
struct error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A template's own `raise_exception`, whose message is meant for the user as it stands.
struct raised_error : error {
  using error::error;
};

[[noreturn]] void throw_error(fmt::string_view format, fmt::format_args args);

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw_error(format, fmt::make_format_args(args...));
}

/// Meters the thread that it lives on, so that no operation can make a value without paying for it. It must outlive the
/// values made meanwhile. Without one, as when a template is parsed, everything is free.
class budget {
public:
  explicit budget(const limits& allowed);
  budget(const budget&) = delete;
  budget& operator=(const budget&) = delete;
  ~budget();

  static void spend(std::uint64_t steps = 1) {
    if (!current_)
      return;
    current_->used_steps_ += steps;
    if (current_->used_steps_ > current_->limits_.steps)
      current_->fail_on_steps();
  }
  static void spend_on_bytes(std::size_t bytes) { spend(1 + bytes / bytes_per_step); }

  /// These two refuse a size before it is allocated.
  static void check_text(std::size_t bytes);
  static void check_memory(std::size_t bytes);

private:
  friend class reservation;
  friend class depth_guard;

  [[noreturn]] void fail_on_steps() const;

  static inline constinit thread_local budget* current_ = nullptr;

  limits limits_;
  std::uint64_t used_steps_ = 0;
  std::size_t used_bytes_ = 0;
  int depth_ = 0;
};

/// Memory that counts against the budget until its owner dies.
class reservation {
public:
  explicit reservation(std::size_t bytes = 0) { grow(bytes); }
  reservation(reservation&& other) noexcept : budget_{other.budget_}, bytes_{std::exchange(other.bytes_, 0)} {}
  ~reservation() {
    if (budget_)
      budget_->used_bytes_ -= bytes_;
  }

  void grow(std::size_t bytes);

private:
  budget* budget_ = budget::current_;
  std::size_t bytes_ = 0;
};

/// One level of evaluation. It needs a budget.
class depth_guard {
public:
  depth_guard() {
    budget::spend();
    if (budget::current_->depth_ == budget::current_->limits_.depth)
      fail("recursion goes deeper than the limit of {} levels", budget::current_->limits_.depth);
    ++budget::current_->depth_;
  }
  depth_guard(const depth_guard&) = delete;
  depth_guard& operator=(const depth_guard&) = delete;
  ~depth_guard() { --budget::current_->depth_; }
};

/// A string that grows within the budget.
class text_builder {
public:
  text_builder& operator<<(std::string_view piece);
  void repeat(std::string_view piece, std::int64_t count);
  std::string take() { return std::move(text_); }

private:
  std::string text_;
  reservation memory_;
};

}  // namespace dynamo::jinja
