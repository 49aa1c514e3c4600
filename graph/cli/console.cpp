#include "graph/cli/console.hpp"

#include <poll.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "base/units.hpp"
#include "graph/file/wording.hpp"

namespace dynamo::cli {

absl::Status write_all(int fd, std::string_view text, std::string_view name) {
  while (!text.empty()) {
    const auto count = ::write(fd, text.data(), text.size());
    const int cause = errno;
    if (count >= 0) {
      text.remove_prefix(static_cast<std::size_t>(count));
    } else if (cause == EAGAIN) {
      pollfd writable{.fd = fd, .events = POLLOUT};
      ::poll(&writable, 1, -1);
    } else if (cause != EINTR) {
      return system_error(fmt::format("cannot write {}", name), cause);
    }
  }
  return absl::OkStatus();
}

absl::Status print(std::string_view text) {
  return write_all(STDOUT_FILENO, text, "standard output");
}

void tell(std::string_view sentence) {
  write_all(STDERR_FILENO, fmt::format("dynamo-run: {}\n", graph_file::printable(sentence)), "").IgnoreError();
}

absl::StatusOr<std::optional<std::string>> message_reader::line() {
  while (!ended_ && buffer_.find('\n') == std::string::npos)
    DYNAMO_RETURN_IF_ERROR(fill());
  if (buffer_.empty())
    return std::nullopt;
  const auto end = buffer_.find('\n');
  return take(end == std::string::npos ? end : end + 1);
}

absl::StatusOr<std::string> message_reader::rest() {
  while (!ended_)
    DYNAMO_RETURN_IF_ERROR(fill());
  return take(buffer_.size());
}

absl::Status message_reader::fill() {
  if (buffer_.size() > max_bytes_)
    return invalid("the message is larger than the gateway's max_body of {}", format_bytes(max_bytes_));
  std::array watched{pollfd{.fd = stop_fd_, .events = POLLIN}, pollfd{.fd = fd_, .events = POLLIN}};
  if (::poll(watched.data(), watched.size(), -1) < 0)
    return errno == EINTR ? absl::OkStatus() : system_error("cannot read standard input", errno);
  if (watched[0].revents != 0) {
    buffer_.clear();
    ended_ = true;
    return absl::OkStatus();
  }
  std::array<char, 65536> piece{};
  const auto count = ::read(fd_, piece.data(), piece.size());
  if (count < 0)
    return errno == EINTR || errno == EAGAIN ? absl::OkStatus() : system_error("cannot read standard input", errno);
  buffer_.append(piece.data(), static_cast<std::size_t>(count));
  ended_ = count == 0;
  return absl::OkStatus();
}

std::string message_reader::take(std::size_t bytes) {
  auto text = buffer_.substr(0, bytes);
  buffer_.erase(0, bytes);
  if (text.starts_with("\xEF\xBB\xBF"))
    text.erase(0, 3);
  for (const char end : {'\n', '\r'}) {
    if (text.ends_with(end))
      text.pop_back();
  }
  return text;
}

}  // namespace dynamo::cli
