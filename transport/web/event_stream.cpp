#include "transport/web/event_stream.hpp"

#include <utility>

#include "base/units.hpp"

namespace dynamo::web {
namespace {

constexpr std::size_t max_event_bytes = std::size_t{64} << 20U;

}  // namespace

absl::StatusOr<std::vector<std::string>> event_stream::feed(std::string_view piece) {
  std::vector<std::string> events;
  while (!piece.empty()) {
    const auto end = piece.find('\n');
    line_ += piece.substr(0, end);
    if (line_.size() + data_.size() > max_event_bytes)
      return invalid("an event of more than {}", format_bytes(max_event_bytes));
    if (end == std::string_view::npos)
      break;
    piece.remove_prefix(end + 1);
    const auto line = std::string_view{line_}.substr(0, line_.size() - (line_.ends_with('\r') ? 1 : 0));
    const auto name = line.substr(0, line.find(':'));
    if (line.empty() && !data_.empty())
      events.push_back(std::exchange(data_, {}));
    else if (line.starts_with("data:"))
      data_.append(data_.empty() ? "" : "\n").append(line.substr(line.starts_with("data: ") ? 6 : 5));
    else if (!name.empty() && name != "event" && name != "id" && name != "retry")
      return invalid("something else than server-sent events");
    line_.clear();
  }
  return events;
}

}  // namespace dynamo::web
