/// What the writer and the reader of a gateway's recording agree on.
#pragma once

#include <string_view>

namespace dynamo {

inline constexpr int recording_version = 1;

/// Every line begins so, which tells a line that a crash has cut short from one of somebody else's.
inline constexpr std::string_view recorded_line_start = R"({"trace_version":)";

inline bool may_be_recorded(std::string_view line) {
  return line.starts_with(recorded_line_start) || recorded_line_start.starts_with(line);
}

}  // namespace dynamo
