#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/types.hpp"

namespace dynamo::sim {

struct trace_request {
  double arrival = 0;              ///< Seconds after the first.
  std::uint32_t input_tokens = 1;  ///< These two are at least 1.
  std::uint32_t output_tokens = 1;
  /// Each names a run of the prompt's tokens and all that precede them. What they do not cover is shared with nobody.
  std::vector<std::uint64_t> pieces;
  std::uint32_t strict_priority = 0;
  float priority = 0;
  std::uint32_t model = 0;  ///< A position in `trace::models`, if that has any.
};

/// Requests in order of arrival, with no text.
struct trace {
  std::vector<trace_request> requests;
  std::uint32_t piece_tokens = 512;
  std::vector<std::string> models;  ///< As the API names them. With one or none, all go to the graph's first model.
};

/// Fills `tokens` with made-up ones below 256, which two prompts share exactly as far as they share pieces. Prompts of
/// different `copy` share nothing.
void make_prompt(const trace& load, std::size_t index, std::uint32_t copy, token_id* tokens);

}  // namespace dynamo::sim
