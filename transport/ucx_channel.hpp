#pragma once

#include <ucp/api/ucp.h>

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "base/status.hpp"
#include "transport/ucx.hpp"

namespace dynamo {

/// An error says that UCX cannot do `what`.
absl::Status check_ucx(ucs_status_t status, std::string_view what);

/// What the channels of one context share.
struct ucx_memory {
  ucp_context_h context = nullptr;
  memory_ranges ranges;
  std::span<std::byte> keyed;  ///< The first range, if readers can get from it.
  std::string key;             ///< Packed.
  bool networked = false;      ///< The context has a way to other hosts.
};

absl::StatusOr<std::unique_ptr<ucx_channel>> open_ucx_channel(const ucx_memory& memory);

}  // namespace dynamo
