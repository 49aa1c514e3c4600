#pragma once

#include <vector>

namespace dynamo {

class field_reader;

inline constexpr int max_positions = 1 << 24;  ///< Floats count exactly up to here.

/// Rotary position embedding, with any scaling applied.
struct rope_config {
  std::vector<float> frequencies;  ///< Radians per position, one for each pair of the elements that turn.
  float amplitude = 1;             ///< Multiplies sines and cosines.
  std::vector<int> axes;  ///< For each pair, whether time (0), height (1) or width (2) turns it. Empty if all are 0.
};

/// Unscaled, for the pairs of that many elements.
std::vector<float> rope_frequencies(double theta, int elements);

/// For that many elements of a head. Scaling may lengthen the context.
rope_config read_rope(const field_reader& fields, int elements, double usual_theta, int& context_length);

void read_rope_axes(const field_reader& fields, rope_config& rope);

/// What DeepSeek multiplies attention's scores by, to make up for YaRN.
double read_score_gain(const field_reader& fields);

}  // namespace dynamo
