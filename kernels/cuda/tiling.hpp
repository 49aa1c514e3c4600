/// How attention's work is cut into blocks.
#pragma once

#include <vector>

#include "kernels/cuda/device/launches.hpp"

namespace dynamo::cuda {

struct tile_size {
  int queries = 0;
  int enough = 0;  ///< So many tiles fill the GPU twice.

  /// What `split_tiles` may number.
  int most_parts() const { return 2 * enough; }
};

struct tile_sizes {
  static tile_sizes of(const attention_shape& shape, int multiprocessors);

  int sharing = 1;  ///< The heads for each KV head.
  tile_size narrow;
  tile_size wide;
};

/// Covers the queries of a run with that many rows.
void add_tiles(std::vector<query_tile>& to, query_tile run, int rows, int sharing, const tile_size& size);

/// Makes copies of the long tiles, so that all see about as many positions, and a few long ones do not leave the GPU
/// idle. It adds at most `size.enough`. Returns whether it has added any.
bool split_tiles(std::vector<query_tile>& tiles, int sharing, const tile_size& size);

}  // namespace dynamo::cuda
