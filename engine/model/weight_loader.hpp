#pragma once

#include <filesystem>
#include <stop_token>

#include "base/snapshot.hpp"
#include "engine/model/packed_model.hpp"

namespace dynamo {

struct packing_options {
  int threads = 1;
  std::stop_token stop;
  model_shard shard;
};

/// Reads the checkpoint in `folder` and fills `draft` with its image, as `packed_model::open` takes it. A weight that
/// is missing, misshapen or left over is reported before any matrix is read. All of it is read even for
/// one shard, since the fingerprint covers all.
absl::Status pack_checkpoint(const std::filesystem::path& folder, model_config config, const matrix_packer& device,
                             const packing_options& options, snapshot_draft& draft);

/// The same, into this process's own memory.
absl::StatusOr<packed_model> pack_in_memory(const std::filesystem::path& folder, const matrix_packer& device,
                                            const packing_options& options = {});

}  // namespace dynamo
