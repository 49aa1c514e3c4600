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

/// A context with one registered range.
struct ucx_range {
  ucp_context_h context = nullptr;
  std::span<std::byte> memory;
  std::string key;         ///< Packed, for readers.
  bool networked = false;  ///< The context has a way to other hosts.
};

absl::StatusOr<std::unique_ptr<ucx_channel>> open_ucx_channel(const ucx_range& range);

}  // namespace dynamo
