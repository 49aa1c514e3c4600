/// The pieces of error messages about what a user wrote.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.hpp"

namespace dynamo::graph_file {

using names = std::vector<std::string_view>;

/// Spells out control characters, invisible characters and bytes that are not UTF-8, so that the text stays on one line
/// and cannot steer a terminal.
std::string printable(std::string_view text);

/// Printable, cut to a readable length, and in quotes.
std::string quote(std::string_view text);

bool is_among(std::string_view word, const names& list);

/// "a, b or c".
std::string one_of(const names& choices);

/// The choice that `word` may be a slip for.
std::optional<std::string_view> nearest(std::string_view word, const names& choices);

/// The end of a sentence: "; did you mean 'a'?", or "; expected a, b or c" if no choice is near.
std::string suggest(std::string_view word, const names& choices);

/// For a name that is reserved for a feature which this version lacks.
absl::Status unsupported(std::string_view what);

/// "<place>: <the message of cause>".
absl::Status located(std::string_view place, const absl::Status& cause);

}  // namespace dynamo::graph_file
