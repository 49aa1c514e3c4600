#pragma once

#include <string_view>
#include <vector>

#include "base/status.hpp"
#include "graph/sim/trace.hpp"

namespace dynamo::sim {

inline constexpr std::uint32_t max_request_images = 1024;

/// The `images` of one line of a gateway's recording.
absl::StatusOr<std::vector<trace_image>> read_images(std::string_view line, std::uint32_t input_tokens);

}  // namespace dynamo::sim
