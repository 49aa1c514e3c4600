#pragma once

#include <algorithm>
#include <cstdint>

namespace dynamo {

constexpr int divide_up(int count, int unit) {
  return (count + unit - 1) / unit;
}

constexpr int round_up(int count, int unit) {
  return divide_up(count, unit) * unit;
}

struct index_range {
  int first = 0;
  int count = 0;

  constexpr int end() const { return first + count; }
  constexpr bool operator==(const index_range&) const = default;

  /// The same range of things that are each `size` wide.
  constexpr index_range times(int size) const { return {first * size, count * size}; }

  constexpr index_range within(index_range other) const {
    const int start = std::max(first, other.first);
    return {start, std::max(std::min(end(), other.end()) - start, 0)};
  }
};

/// One of `parts` nearly equal shares of `total` things. If there are more parts than things, neighbours get the same.
constexpr index_range share_of(int total, int part, int parts) {
  const auto start = [=](std::int64_t index) { return static_cast<int>(index * total / parts); };
  return {start(part), std::max(start(part + 1) - start(part), 1)};
}

}  // namespace dynamo
