#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace dynamo {

/// Cuts a stream of text off before its first stop string, in time linear in the text.
///
/// The first is the one that ends first, and the longest of those that end together, so the outcome does not depend on
/// how the text is divided into pieces. Given pieces and stop strings of whole characters, it returns whole characters.
class stop_matcher {
public:
  /// Empty strings are ignored. Takes some 40 bytes for each byte of `stops`; copies of a matcher share them.
  explicit stop_matcher(std::vector<std::string> stops = {});

  /// The text that is now sure to come before any stop string. After a match there is no more.
  std::string push(std::string_view piece);

  /// At the end of the stream: the text that was held back because a stop string begins with it.
  std::string finish();

  /// The stop string that was found, valid while this matcher lives.
  std::optional<std::string_view> match() const;

private:
  class automaton;

  std::shared_ptr<const automaton> automaton_;
  std::uint32_t state_ = 0;
};

}  // namespace dynamo
