#pragma once

#include <functional>
#include <memory>

#include "actors/node.hpp"
#include "engine/ranks/rank_group.hpp"
#include "transport/proto/control.pb.h"

namespace dynamo {

/// Builds the logic of a stage, router or worker, which for a worker means loading the model. Adds to `record` what
/// others need to know of it. A worker that seeks its weights among its peers, or waits for its external engine,
/// gives the rest to `announce` later.
absl::StatusOr<any_node> make_node(const pb::Launch& launch, std::shared_ptr<node_context> context, pb::Replica& record,
                                   std::function<void(pb::Replica)> announce, const roster_exchange& exchange = {});

/// Runs an embedding program's code, and turns what it throws into an error.
template <class Call>
auto guarded(const std::string& node, Call call) -> decltype(call()) {
  try {
    return call();
  } catch (const std::exception& thrown) {
    return make_error(absl::StatusCode::kInternal, "{} failed: {}", node, thrown.what());
  } catch (...) {
    return make_error(absl::StatusCode::kInternal, "{} failed with an unknown exception", node);
  }
}

}  // namespace dynamo
