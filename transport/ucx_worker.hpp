/// What bulk channels and rank meshes both do with a UCX worker.
#pragma once

#include <ucp/api/ucp.h>

#include <cstdio>
#include <functional>
#include <string>
#include <string_view>

#include "base/status.hpp"
#include "transport/proto/ucx.pb.h"

namespace dynamo {

/// An error says that UCX cannot do `what`.
absl::Status check_ucx(ucs_status_t status, std::string_view what);

/// For one thread at a time.
absl::StatusOr<ucp_worker_h> create_worker(ucp_context_h context);

/// `networked` says that the worker's context has a way to other hosts.
absl::Status describe_worker(ucp_worker_h worker, bool networked, pb::SourceAddress& ways);

absl::StatusOr<ucp_ep_h> connect_worker(ucp_worker_h worker, const pb::SourceAddress& ways,
                                        ucp_err_handler_t on_broken);

/// Needs no answer from the peer, so it ends even if the peer is frozen.
void force_close(ucp_worker_h worker, ucp_ep_h endpoint);

/// UCX 1.13 tells some things only in print.
std::string printed_by(const std::function<void(std::FILE*)>& print);

/// The transport and device of an endpoint's messages, as "tcp/eth0".
std::string message_lane(ucp_ep_h endpoint);

}  // namespace dynamo
