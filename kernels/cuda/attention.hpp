#pragma once

#include <algorithm>

#include "kernels/cuda/buffers.hpp"
#include "kernels/cuda/step_image.hpp"

namespace dynamo::cuda {

/// Chooses attention's kernel, and splits the positions when the tiles alone would leave the GPU idle.
class attention_runner {
public:
  attention_runner(int multiprocessors, bool uses_tensor_cores)
      : multiprocessors_{multiprocessors}, uses_tensor_cores_{uses_tensor_cores} {}

  absl::Status reserve(buffer_maker& maker, const attention_shape& shape) {
    DYNAMO_ASSIGN_OR_RETURN(
        parts_, maker.scratch<float>(std::size_t(multiprocessors_) * queries_at_once * (shape.value_size() + 2)));
    return absl::OkStatus();
  }

  /// `work` need not have what depends on the tiles.
  void run(launch_queue& queue, const tile_list& list, attention_work work) const {
    if (list.count == 0)
      return;
    const auto& shape = work.kv.shape;
    // A latent head's queries take four times the warps.
    const int blocks_at_once = multiprocessors_ * queries_at_once / list.tile_queries / (shape.latent_size > 0 ? 4 : 1);
    const int seen = work.window > 0 ? std::min(list.longest, work.window) : list.longest;
    work.tiles = list.tiles;
    work.tile_queries = list.tile_queries;
    work.scale = shape.score_scale();
    work.splits = std::clamp(std::min(blocks_at_once / (list.count * shape.kv_heads), seen / least_split_positions), 1,
                             most_splits);
    work.parts = parts_;
    if (uses_tensor_cores_ && wide_tile_queries(shape, work.kv.is_full) > 0)
      attend_on_tensor_cores(queue, list.count, work);
    else
      attend_plainly(queue, list.count, work);
    if (work.splits > 1)
      merge_splits(queue, list.count, work);
  }

private:
  static constexpr int queries_at_once = 192;  // On one multiprocessor: twelve warps.
  static constexpr int least_split_positions = 64;
  static constexpr int most_splits = 32;

  int multiprocessors_;
  bool uses_tensor_cores_;
  float* parts_ = nullptr;
};

}  // namespace dynamo::cuda
