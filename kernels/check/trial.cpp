#include "kernels/check/trial.hpp"

#include <bit>
#include <cmath>
#include <cstring>

#include "kernels/reference/backend.hpp"

namespace dynamo {
namespace {

/// Infinite if a value is NaN.
float largest_error(const std::vector<float>& actual, const std::vector<float>& expected) {
  double squares = 1e-20;
  for (const double value : expected)
    squares += value * value;
  const double typical = std::sqrt(squares / static_cast<double>(std::max<std::size_t>(expected.size(), 1)));
  double largest = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const double error = std::abs(actual[i] - expected[i]) / (typical + std::abs(expected[i]));
    largest = std::isnan(error) ? INFINITY : std::max(largest, error);
  }
  return static_cast<float>(largest);
}

}  // namespace

template <class Buffer>
Buffer* trial::own(absl::StatusOr<std::unique_ptr<Buffer>> made) {
  note(made.status());
  if (!made.ok())
    return nullptr;
  auto* buffer = made->get();
  buffers_.push_back(*std::move(made));
  return buffer;
}

const std::vector<float>& trial::values(std::size_t count, float reach, float middle) {
  auto& made = inputs_.emplace_back(count);
  for (auto& value : made) {
    const float exact = middle + reach * (static_cast<float>(random_() >> 8U) * 0x1p-23F - 1);
    value = std::bit_cast<float>(std::uint32_t{float_to_bf16(exact)} << 16U);
  }
  return made;
}

activations* trial::rows(int count, int columns, precision kind) {
  return own(device_.make_activations(count, columns, kind));
}

const device_vector* trial::vector(std::span<const float> elements) {
  return own(device_.make_vector(elements));
}

const device_matrix* trial::matrix(const matrix_spec& spec) {
  const std::size_t count = std::size_t(spec.rows) * spec.columns;
  const float reach = std::sqrt(3 / static_cast<float>(spec.columns));
  const std::size_t bytes = device_.packed_bytes(spec);
  auto& packed = packed_.emplace_back(spec.stack * bytes);
  for (int index = 0; index < spec.stack; ++index) {
    const auto one = std::span{packed}.subspan(index * bytes, bytes);
    if (spec.type == dtype::f8) {
      std::vector<std::byte> elements(count);
      for (auto& element : elements)  // Up to 2, of either sign.
        element = static_cast<std::byte>(0x20 + below(0x20) + 0x80 * below(2));
      device_.pack(spec, 0, elements, one);
      const auto& scales = values(spec.scale_bytes() / sizeof(float), reach / 2, reach * 3 / 4);
      std::memcpy(one.last(spec.scale_bytes()).data(), scales.data(), spec.scale_bytes());
      continue;
    }
    std::vector<std::uint16_t> elements;
    for (const float value : values(count, reach))
      elements.push_back(float_to_bf16(value));
    inputs_.pop_back();
    device_.pack(spec, 0, std::as_bytes(std::span{elements}), one);
  }
  return own(device_.make_matrix(spec, packed));
}

kv_pool* trial::pool(const kv_spec& spec) {
  return own(device_.make_kv_pool(spec));
}

void trial::keep(const activations& from, int count, int columns) {
  device_.read(from, results_.emplace_back(std::size_t(count) * columns));
}

absl::StatusOr<float> compare_with_reference(const kernel_check& check, backend& device) {
  const auto reference = make_reference_backend();
  trial expected{*reference};
  check.scenario(expected);
  DYNAMO_RETURN_IF_ERROR(expected.status());
  trial actual{device};
  check.scenario(actual);
  DYNAMO_RETURN_IF_ERROR(actual.status());
  DYNAMO_ASSERT(!expected.results().empty() && actual.results().size() == expected.results().size());
  float largest = 0;
  for (std::size_t index = 0; index < expected.results().size(); ++index) {
    const float error = largest_error(actual.results()[index], expected.results()[index]);
    if (error > check.tolerance)
      return make_error(absl::StatusCode::kDataLoss, "result {} is off by {:.3g}, and may be by {}", index, error,
                        check.tolerance);
    largest = std::max(largest, error);
  }
  return largest;
}

}  // namespace dynamo
