#include "base/files.hpp"

#include <fcntl.h>

#include <array>
#include <cerrno>

#include "base/unique_fd.hpp"
#include "base/units.hpp"

namespace dynamo {

absl::StatusOr<std::string> read_text_file(const std::filesystem::path& path, std::size_t max_bytes) {
  const auto what = "cannot read " + path.string();
  const unique_fd file{::open(path.c_str(), O_RDONLY | O_CLOEXEC)};
  if (!file)
    return system_error(what, errno);
  std::string text;
  std::array<char, 65536> buffer{};
  while (const auto count = ::read(file.get(), buffer.data(), buffer.size())) {
    if (count < 0 && errno == EINTR)
      continue;
    if (count < 0)
      return system_error(what, errno);
    text.append(buffer.data(), static_cast<std::size_t>(count));
    if (text.size() > max_bytes)
      return invalid("{} is larger than the limit of {}", path.string(), format_bytes(max_bytes));
  }
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF"))
    return invalid("{} is saved as UTF-16; save it as UTF-8", path.string());
  if (text.starts_with("\xEF\xBB\xBF"))
    text.erase(0, 3);
  return text;
}

}  // namespace dynamo
