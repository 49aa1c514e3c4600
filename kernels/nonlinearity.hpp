#pragma once

#include <cstdint>

namespace dynamo {

/// What a product does to each output, after the bias. Snapshots hold these numbers.
enum class nonlinearity : std::uint8_t { none, gelu_tanh, gelu_erf };

}  // namespace dynamo
