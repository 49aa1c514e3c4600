#include "actors/gateway/openai/visit.hpp"

#include "actors/gateway/access/tenant.hpp"

namespace dynamo::openai {

absl::Status visit::admit() const {
  return payer ? payer->admit(frontends->graph().capacity().replicas, std::chrono::steady_clock::now())
               : absl::OkStatus();
}

request_origin visit::origin(endpoint route) const {
  return {.id = stamp.request_id,
          .route = route,
          .streams = false,
          .received = std::chrono::steady_clock::now(),
          .payer = payer,
          .trace = trace_context::parse(message.header("traceparent"), message.header("tracestate"))};
}

}  // namespace dynamo::openai
