#pragma once

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <fmt/core.h>

#include <string>
#include <string_view>
#include <utility>

namespace dynamo {

/// An error whose message is one sentence that a user can act on.
template <class... Args>
absl::Status make_error(absl::StatusCode code, fmt::format_string<Args...> format, Args&&... args) {
  return {code, fmt::format(format, std::forward<Args>(args)...)};
}

/// The input is at fault.
template <class... Args>
absl::Status invalid(fmt::format_string<Args...> format, Args&&... args) {
  return make_error(absl::StatusCode::kInvalidArgument, format, std::forward<Args>(args)...);
}

/// Debian's Abseil has a string_view of its own, which neither fmt nor std::string takes.
inline std::string message_of(const absl::Status& status) {
  return std::string{status.message()};
}

/// "<what>: <the text of errno>".
absl::Status system_error(std::string_view what, int error_number);

[[noreturn]] void assertion_failed(const char* condition, const char* file, int line);

}  // namespace dynamo

/// For bugs only, and on in every build. Bad input and dead peers are error values.
#define DYNAMO_ASSERT(condition) ((condition) ? void() : ::dynamo::assertion_failed(#condition, __FILE__, __LINE__))

#define DYNAMO_RETURN_IF_ERROR(expression)                                \
  do {                                                                    \
    if (::absl::Status dynamo_status = (expression); !dynamo_status.ok()) \
      return dynamo_status;                                               \
  } while (false)

#define DYNAMO_JOIN_TOKENS(a, b) a##b
#define DYNAMO_JOIN(a, b) DYNAMO_JOIN_TOKENS(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define DYNAMO_ASSIGN_OR_RETURN(target, expression)        \
  auto DYNAMO_JOIN(dynamo_result_, __LINE__) = expression; \
  if (!DYNAMO_JOIN(dynamo_result_, __LINE__).ok())         \
    return DYNAMO_JOIN(dynamo_result_, __LINE__).status(); \
  target = *std::move(DYNAMO_JOIN(dynamo_result_, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)
