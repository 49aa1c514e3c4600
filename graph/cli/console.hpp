/// Unbuffered input and output.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "base/status.hpp"

namespace dynamo::cli {

/// `name` stands for the file in the error.
absl::Status write_all(int fd, std::string_view text, std::string_view name);

/// To standard output.
absl::Status print(std::string_view text);

/// "dynamo-run: <sentence>" on one line of standard error.
void tell(std::string_view sentence);

/// Reads messages, without a byte order mark or the line break at their end.
class message_reader {
public:
  /// Once `stop_fd` is readable, the input counts as ended.
  message_reader(int fd, std::size_t max_bytes, int stop_fd = -1) : fd_{fd}, stop_fd_{stop_fd}, max_bytes_{max_bytes} {}

  /// Nothing at the end of the input.
  absl::StatusOr<std::optional<std::string>> line();

  absl::StatusOr<std::string> rest();

private:
  absl::Status fill();
  std::string take(std::size_t bytes);

  int fd_;
  int stop_fd_;
  std::size_t max_bytes_;
  std::string buffer_;
  bool ended_ = false;
};

}  // namespace dynamo::cli
