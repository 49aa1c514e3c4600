#pragma once

#include "actors/node.hpp"
#include "transport/proto/embeddings.pb.h"

namespace dynamo {

/// As `tell`, for one case of an `EmbeddingMessage`.
template <class Fill>
void tell_of_embeddings(node_context& context, replica_id to, Fill fill) {
  pb::EmbeddingMessage body;
  fill(body);
  tell<pb::ToWorker>(context, to, [&](auto& message) { message.set_embeddings(body.SerializeAsString()); });
}

}  // namespace dynamo
