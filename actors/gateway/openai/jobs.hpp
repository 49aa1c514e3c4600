/// What the routes share whose work is one job on one replica.
#pragma once

#include <functional>

#include "actors/gateway/access/tenant.hpp"
#include "actors/gateway/openai/visit.hpp"
#include "transport/proto/diffusion.pb.h"

namespace dynamo::openai {

/// Null if no API key is needed.
absl::StatusOr<std::unique_ptr<tenant_seat>> seat_for_job(const visit& current, std::uint64_t prompt_tokens = 0);

/// Runs a job for as long as its client waits. `on_end` is called on the gateway actor, or dropped if the client
/// leaves.
void run_job(const visit& current, media_model model, pb::MediaOrder order,
             std::function<void(absl::StatusOr<pb::MediaOutcome>)> on_end);

}  // namespace dynamo::openai
