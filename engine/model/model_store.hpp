#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <stop_token>
#include <string>

#include "base/snapshot.hpp"
#include "engine/model/packed_model.hpp"
#include "transport/proto/graph.pb.h"
#include "transport/proto/weights.pb.h"

namespace dynamo {

/// Whether it tells one set of weights from another.
inline bool identifies_weights(const pb::WeightsOrigin& origin) {
  return !origin.revision().empty() || !origin.files().empty();
}

struct held_weights {
  std::shared_ptr<const packed_model> model;
  pb::Replica::Weights source = pb::Replica::NO_WEIGHTS;
  pb::WeightsKey key;  ///< What peers are told.
};

/// What this host has of one model: its files, its snapshot, and the copy that another thread may hold. However the
/// weights come, one replica of the host brings them while the others wait, and all share the result.
/// For one thread at a time. The calls that take a stop token may block for long.
class model_store {
public:
  struct settings {
    std::string source;            ///< A hub name or a folder.
    std::filesystem::path folder;  ///< Where the supervisor has found it, if it has.
    snapshot_store snapshots;
    int threads = 1;
    model_shard shard;
    std::shared_ptr<const matrix_packer> packer;  ///< Null stands for that of the CPU.
  };

  /// Looks at the files, with no network call. They may be absent, but a configuration that cannot run is an error,
  /// and so are weights that are there only in part or cannot be read.
  static absl::StatusOr<model_store> open(settings where);

  /// Empty if this host lacks config.json.
  const std::optional<model_config>& config() const { return config_; }

  /// What peers are told while the weights are sought.
  pb::WeightsKey wanted() const;

  /// The weights that this host's files stand for, if they are ready here.
  std::optional<held_weights> restore() const;

  /// From the files, which are downloaded if need be.
  absl::StatusOr<held_weights> load(const std::stop_token& stop);

  /// The weights of the peer that has `theirs`. Calls `fetch` unless they are on this host already. If this host
  /// has other files than the peer's, it loads those instead.
  absl::StatusOr<held_weights> receive(const pb::WeightsKey& theirs, snapshot_store::builder fetch,
                                       const std::stop_token& stop);

private:
  explicit model_store(settings where) : where_{std::move(where)} {}

  /// Fails unless the weights can be identified, but keeps what it has learnt by then.
  absl::Status inspect();
  snapshot_id id_for(const pb::WeightsOrigin& origin) const;
  std::optional<held_weights> find(const snapshot_id& id) const;
  absl::StatusOr<held_weights> obtain(const snapshot_id& id, pb::Replica::Weights source, snapshot_store::builder build,
                                      const std::stop_token& stop) const;
  held_weights hold(std::shared_ptr<const packed_model> model, pb::Replica::Weights source) const;

  settings where_;
  std::optional<model_config> config_;
  pb::WeightsOrigin origin_;
};

}  // namespace dynamo
