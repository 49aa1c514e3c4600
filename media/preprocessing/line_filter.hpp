#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace dynamo::media {

/// Makes each line of the output a weighted sum of neighbouring lines of the input.
struct line_filter {
  /// Of a weight. It leaves a sum of bytes room to overshoot either way.
  static constexpr int fraction_bits = 22;

  struct window {
    int first = 0;
    int count = 0;
  };

  std::vector<window> windows;        ///< One for each line of the output.
  std::vector<std::int32_t> weights;  ///< Those of one window after those of another.
};

/// Lines follow one another without gaps, in the input and the output alike.
void apply_filter(const line_filter& filter, const std::uint8_t* in, std::size_t line_bytes, std::uint8_t* out);

}  // namespace dynamo::media
