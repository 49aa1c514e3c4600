#pragma once

#include <array>
#include <span>
#include <vector>

#include "kernels/cuda/tiling.hpp"

namespace dynamo::cuda {

struct tile_list {
  const query_tile* tiles = nullptr;
  int count = 0;
  int tile_queries = 0;
  bool has_splits = false;
};

/// A step's inputs on the device.
struct step_view {
  const row_facts* rows = nullptr;
  tile_list narrow;  ///< These two cover all the rows between them.
  tile_list wide;
  tile_list sampled;
  const int* sampled_rows = nullptr;
  const sample_request* requests = nullptr;
  const int* image_rows = nullptr;
  const float* embeddings = nullptr;
  const row_blend* blends = nullptr;

  /// Tiles and requests count from here to their block tables, edits and masks.
  const std::byte* origin = nullptr;
};

/// All of a step's inputs in one run of bytes, for one copy to the device. In a step of streams, where each pointer of
/// the view lies depends on the number of rows alone, so a recording can be replayed on any such step.
class step_image {
public:
  void prepare(const tile_sizes& sizes) { sizes_ = sizes; }

  /// A step of streams may be padded to `rows`.
  void plan(const step_inputs& step, int block_shift, int rows = 0);

  /// For a pool with a block for each row.
  void plan(const patch_inputs& step);

  std::size_t bytes() const { return bytes_; }
  void write(std::byte* to) const;
  step_view view(const std::byte* on_device) const;

private:
  struct part {
    std::span<const std::byte> source;
    std::size_t offset = 0;
  };

  void clear();
  void split();
  void place(std::span<const block_id> blocks, const step_inputs& step, std::span<const row_blend> blends);

  template <class T>
  std::size_t add_part(std::span<const T> values);

  tile_sizes sizes_;
  std::vector<row_facts> rows_;
  std::vector<query_tile> narrow_;
  std::vector<query_tile> wide_;
  std::vector<query_tile> sampled_;
  std::vector<int> sampled_rows_;
  std::vector<sample_request> requests_;
  std::vector<block_id> own_blocks_;
  std::array<bool, 3> has_splits_{};  // Of those three lists.
  std::vector<part> parts_;
  std::size_t bytes_ = 0;
};

}  // namespace dynamo::cuda
