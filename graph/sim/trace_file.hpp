#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>

#include "base/status.hpp"
#include "graph/sim/trace.hpp"

namespace dynamo::sim {

/// No trace is larger, whether it is read or made. The first two bound its memory at 2 GiB each.
inline constexpr std::size_t max_trace_requests = std::size_t{1} << 25;
inline constexpr std::size_t max_trace_pieces = std::size_t{1} << 28;
inline constexpr std::uint32_t max_trace_tokens = 1U << 24;  ///< In one prompt or output.
inline constexpr double max_trace_days = 366;

/// Reads Mooncake's JSON lines, a gateway's recording or Azure's CSV from a file or a pipe, and tells them apart by
/// their content. The result has at least one request. Errors are kInvalidArgument, and name the file and the line.
absl::StatusOr<trace> read_trace(const std::filesystem::path& path);

}  // namespace dynamo::sim
