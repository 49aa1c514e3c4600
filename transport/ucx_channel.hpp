#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "base/status.hpp"
#include "transport/ucx.hpp"
#include "transport/ucx_worker.hpp"

namespace dynamo {

/// What the channels of one context share.
struct ucx_memory {
  ucp_context_h context = nullptr;
  memory_ranges ranges;
  std::span<std::byte> keyed;   ///< The first range, if readers can get from it.
  std::string key;              ///< Packed.
  bool networked = false;       ///< The context has a way to other hosts.
  bool reaches_device = false;  ///< This build of UCX takes CUDA memory.
};

absl::StatusOr<std::unique_ptr<ucx_channel>> open_ucx_channel(const ucx_memory& memory);

}  // namespace dynamo
