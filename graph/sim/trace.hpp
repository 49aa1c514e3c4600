#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/types.hpp"

namespace dynamo::pb {
class Sequence;
}

namespace dynamo::sim {

struct trace_image {
  std::uint64_t id = 0;  ///< The same for the same image.
  std::uint32_t tokens = 1;
  std::uint32_t at = 0;  ///< The position of the first of them in the prompt.
};

struct trace_request {
  double arrival = 0;              ///< Seconds after the first.
  std::uint32_t input_tokens = 1;  ///< These two are at least 1.
  std::uint32_t output_tokens = 1;
  /// Each names a run of the prompt's tokens and all that precede them. What they do not cover is shared with nobody.
  std::vector<std::uint64_t> pieces;
  std::uint32_t strict_priority = 0;
  float priority = 0;
  std::uint32_t model = 0;          ///< A position in `trace::models`, if that has any.
  std::vector<trace_image> images;  ///< In order, apart, and within the prompt.
};

/// Requests in order of arrival, with no text.
struct trace {
  std::vector<trace_request> requests;
  std::uint32_t piece_tokens = 512;
  std::vector<std::string> models;  ///< As the API names them. With one or none, all go to the graph's first model.
};

/// Gives the sequence its images and made-up tokens below 256, which two prompts share exactly as far as they share
/// pieces and images. Prompts of different `copy` share nothing.
void make_prompt(const trace& load, std::size_t index, std::uint32_t copy, pb::Sequence& sequence);

}  // namespace dynamo::sim
