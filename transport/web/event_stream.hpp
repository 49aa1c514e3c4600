#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/status.hpp"

namespace dynamo::web {

/// Cuts a text/event-stream into the data of its events.
class event_stream {
public:
  /// The events that `piece` completes. Fails for a line that is no field or comment, and for an endless event.
  absl::StatusOr<std::vector<std::string>> feed(std::string_view piece);

private:
  std::string line_;
  std::string data_;
};

}  // namespace dynamo::web
