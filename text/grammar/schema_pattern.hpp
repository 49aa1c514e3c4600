#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "base/status.hpp"

namespace dynamo {

struct checked_pattern {
  /// In ASCII, and without anchors: it matches whole strings.
  std::string text;
  /// How many characters and classes it has with its repetitions written out, up to a million.
  std::size_t size = 0;
  /// An estimate of how often XGrammar walks the vocabulary to compile it: once for each class that matches words, and
  /// that again for each repetition of one that can vary in length.
  std::size_t cost = 0;
};

/// Checks the value of `pattern`. An error's message continues the sentence "the pattern has ...".
absl::StatusOr<checked_pattern> check_pattern(std::string_view pattern);

}  // namespace dynamo
