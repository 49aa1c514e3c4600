#pragma once

#include <absl/container/inlined_vector.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

namespace dynamo {

/// A bit set that keeps only its non-zero words, so that one worker takes no heap and a thousand take 16 words.
class worker_set {
public:
  struct word {
    std::uint32_t index = 0;
    std::uint64_t bits = 0;

    friend bool operator==(const word&, const word&) = default;
  };

  worker_set() = default;
  explicit worker_set(std::uint32_t worker) : words_{{worker / 64, bit_of(worker)}} {}

  friend bool operator==(const worker_set&, const worker_set&) = default;

  bool empty() const { return words_.empty(); }

  bool contains(std::uint32_t worker) const {
    const auto found = std::ranges::lower_bound(words_, worker / 64, {}, &word::index);
    return found != words_.end() && found->index == worker / 64 && (found->bits & bit_of(worker)) != 0;
  }

  /// Adds the worker if it is absent, and else removes it.
  void flip(std::uint32_t worker) {
    auto* found = std::ranges::lower_bound(words_, worker / 64, {}, &word::index);
    if (found == words_.end() || found->index != worker / 64)
      found = words_.insert(found, {worker / 64, 0});
    found->bits ^= bit_of(worker);
    if (found->bits == 0)
      words_.erase(found);
  }

  /// By index.
  std::span<const word> words() const { return words_; }

  std::size_t heap_bytes() const { return words_.capacity() > 1 ? words_.capacity() * sizeof(word) : 0; }

private:
  static std::uint64_t bit_of(std::uint32_t worker) { return std::uint64_t{1} << worker % 64; }

  absl::InlinedVector<word, 1> words_;
};

}  // namespace dynamo
