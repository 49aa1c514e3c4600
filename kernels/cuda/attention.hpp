#pragma once

#include <algorithm>

#include "kernels/cuda/buffers.hpp"
#include "kernels/cuda/step_image.hpp"

namespace dynamo::cuda {

/// Chooses attention's kernel, and keeps the parts of tiles that are split.
class attention_runner {
public:
  explicit attention_runner(bool may_use_tensor_cores) : may_use_tensor_cores_{may_use_tensor_cores} {}

  bool has_used_tensor_cores() const { return has_used_tensor_cores_; }

  absl::Status reserve(buffer_maker& maker, const attention_shape& shape, const tile_sizes& tiling) {
    const std::size_t queries =
        std::max(tiling.narrow.most_parts() * tiling.narrow.queries, tiling.wide.most_parts() * tiling.wide.queries);
    DYNAMO_ASSIGN_OR_RETURN(parts_, maker.scratch<float>(queries * shape.kv_heads * (shape.value_size() + 2)));
    return absl::OkStatus();
  }

  /// `work` need not have what depends on the tiles.
  void run(launch_queue& queue, const tile_list& list, attention_work work) {
    work.tiles = list.tiles;
    work.tile_queries = list.tile_queries;
    work.scale = work.kv.shape.score_scale();
    work.parts = parts_;
    has_used_tensor_cores_ = may_use_tensor_cores_ && wide_tile_queries(work.kv.shape, work.kv.is_full) > 0;
    (has_used_tensor_cores_ ? attend_on_tensor_cores : attend_plainly)(queue, list.count, work);
    if (list.has_splits)
      merge_splits(queue, list.count, work);
  }

private:
  bool may_use_tensor_cores_;
  bool has_used_tensor_cores_ = false;
  float* parts_ = nullptr;
};

}  // namespace dynamo::cuda
