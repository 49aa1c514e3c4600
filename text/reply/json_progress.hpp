#pragma once

#include <cstddef>

namespace dynamo {

/// Follows the strings and brackets of what may be JSON, to find where it ends.
struct json_progress {
  void take(char byte) {
    if (is_in_string) {
      // No string holds a line break, so one missing quote does not swallow the rest.
      is_in_string = byte != '\n' && (is_escaped || byte != '"');
      is_escaped = is_in_string && !is_escaped && byte == '\\';
    } else if (byte == '"') {
      is_in_string = true;
    } else if (byte == '{' || byte == '[') {
      ++depth;
    } else if ((byte == '}' || byte == ']') && depth > 0) {
      --depth;
    }
  }

  std::size_t depth = 0;
  bool is_in_string = false;
  bool is_escaped = false;
};

}  // namespace dynamo
