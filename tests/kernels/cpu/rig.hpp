#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <memory>
#include <random>
#include <vector>

#include "kernels/cpu/backend.hpp"
#include "kernels/reference/backend.hpp"
#include "support/environment.hpp"

namespace dynamo::test {

using floats = std::vector<float>;

/// Seeded input. Two that start from one seed give two back ends the same work.
class dice {
public:
  explicit dice(int seed) : engine_(seed) {}

  int between(int lowest, int highest) { return std::uniform_int_distribution{lowest, highest}(engine_); }

  template <class T>
  T one_of(std::initializer_list<T> options) {
    return options.begin()[between(0, static_cast<int>(options.size()) - 1)];
  }

  floats values(int count, float magnitude = 1) {
    floats drawn(count);
    for (auto& value : drawn)
      value = magnitude * (static_cast<float>(engine_() >> 8U) * 0x1p-23F - 1);
    return drawn;
  }

  std::mt19937& engine() { return engine_; }

private:
  std::mt19937 engine_;
};

inline void finish(backend& device) {
  device.fence([](const absl::Status&) {});
  device.synchronize();
}

inline std::unique_ptr<activations> put(backend& device, const floats& values, int columns) {
  auto rows = must(device.make_activations(static_cast<int>(values.size()) / columns, columns));
  device.write(values, *rows);
  finish(device);
  return rows;
}

inline floats get(backend& device, const activations& rows, int count) {
  floats values(count);
  device.read(rows, values);
  finish(device);
  return values;
}

struct owned_matrix {
  std::vector<std::byte> packed;
  std::unique_ptr<device_matrix> matrix;

  const device_matrix& operator*() const { return *matrix; }
};

/// Packs in two pieces, the later one first.
inline owned_matrix make_matrix(backend& device, const matrix_spec& spec, std::span<const std::byte> rows, int split) {
  owned_matrix made{std::vector<std::byte>(device.packed_bytes(spec))};
  const std::size_t first_bytes = size_of(spec.type) * split * spec.columns;
  device.pack(spec, split, rows.subspan(first_bytes), made.packed);
  device.pack(spec, 0, rows.first(first_bytes), made.packed);
  made.matrix = must(device.make_matrix(spec, made.packed));
  return made;
}

inline owned_matrix random_matrix(backend& device, dice& random, const matrix_spec& spec) {
  const auto values = random.values(spec.rows * spec.columns, 2 / std::sqrt(static_cast<float>(spec.columns)));
  const std::size_t width = size_of(spec.type);
  std::vector<std::byte> bytes(values.size() * width);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::uint32_t bits =
        spec.type == dtype::f16 ? float_to_f16(values[i]) : std::bit_cast<std::uint32_t>(values[i]) >> (32 - 8 * width);
    std::memcpy(&bytes[i * width], &bits, width);
  }
  return make_matrix(device, spec, bytes, random.between(0, spec.rows));
}

inline dtype random_dtype(dice& random) {
  return random.one_of({dtype::f32, dtype::f16, dtype::bf16});
}

inline void append(floats& all, const floats& more) {
  all.insert(all.end(), more.begin(), more.end());
}

/// The reference back end, and then the CPU's for each instruction set.
inline std::vector<std::unique_ptr<backend>> every_backend(int threads) {
  std::vector<std::unique_ptr<backend>> devices;
  devices.push_back(make_reference_backend());
  for (const auto& name : cpu_instruction_sets())
    devices.push_back(must(make_cpu_backend({.threads = threads, .may_spin = false, .instruction_set = name})));
  return devices;
}

/// Relative to the expected value where that is above 1. NaN is infinitely far from everything.
inline float largest_error(const floats& actual, const floats& expected) {
  REQUIRE(actual.size() == expected.size());
  float largest = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const float error = std::abs(actual[i] - expected[i]) / std::max(1.0F, std::abs(expected[i]));
    largest = std::isnan(error) ? INFINITY : std::max(largest, error);
  }
  return largest;
}

/// Runs `scenario(backend, dice)` with each seed on every back end, and compares what it returns with the reference's.
template <class Scenario>
void check_against_reference(int seeds, float tolerance, const Scenario& scenario) {
  for (int seed = 0; seed < seeds; ++seed) {
    floats expected;
    for (const auto& device : every_backend(1 + seed % 3)) {
      dice random{seed};
      const floats actual = scenario(*device, random);
      if (expected.empty())
        expected = actual;
      INFO("seed " << seed << " on " << device->description());
      CHECK(largest_error(actual, expected) <= tolerance);
    }
  }
}

}  // namespace dynamo::test
