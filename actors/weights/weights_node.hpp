#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "actors/node.hpp"
#include "engine/model/model_store.hpp"

namespace dynamo {

struct built_worker {
  std::shared_ptr<node<pb::ToWorker>> logic;
  pb::Replica record;
};

struct weights_settings {
  std::string name;   ///< For the log.
  std::string model;  ///< Its key.
  std::string host;   ///< As `make_bulk_transport` takes it.
  std::chrono::milliseconds timeout{};
  bool gives = true;   ///< Others may read its weights.
  bool seeks = false;  ///< Peers may have them.

  /// Makes the worker. It may take long, and runs on any thread but the actor's.
  std::function<absl::StatusOr<built_worker>(const held_weights&, std::shared_ptr<node_context>)> build;

  /// Gives the supervisor the record of a worker that was built late. Called on the actor.
  std::function<void(pb::Replica)> announce;
};

/// Makes a native worker, inside a node that also streams its weights to those that start later.
///
/// If the weights are ready on this host, or no peer can have them, the worker is built before this returns. Otherwise
/// `record` gets a `weights_key` and no KV format. Such a replica has links but is no member, so nobody routes to it or
/// greets it. It gets its weights from a peer or else from storage, builds the worker, and announces the whole record.
absl::StatusOr<std::shared_ptr<node<pb::ToWorker>>> start_with_weights(std::shared_ptr<node_context> context,
                                                                       model_store store, weights_settings settings,
                                                                       pb::Replica& record);

}  // namespace dynamo
