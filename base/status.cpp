#include "base/status.hpp"

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <system_error>

namespace dynamo {

absl::Status system_error(std::string_view what, int error_number) {
  const auto code = error_number == ENOENT ? absl::StatusCode::kNotFound : absl::StatusCode::kInternal;
  return make_error(code, "{}: {}", what, std::generic_category().message(error_number));
}

void assertion_failed(const char* condition, const char* file, int line) {
  fmt::print(stderr, "{}:{}: assertion failed: {}\n", file, line, condition);
  std::abort();
}

}  // namespace dynamo
