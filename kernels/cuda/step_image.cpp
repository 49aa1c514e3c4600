#include "kernels/cuda/step_image.hpp"

#include <algorithm>
#include <numeric>

#include "base/index_range.hpp"

namespace dynamo::cuda {

void step_image::clear() {
  [](auto&... arrays) { (arrays.clear(), ...); }(rows_, narrow_, wide_, sampled_, sampled_rows_, requests_, parts_);
  bytes_ = 0;
}

void step_image::split() {
  has_splits_ = {split_tiles(narrow_, sizes_.sharing, sizes_.narrow), split_tiles(wide_, sizes_.sharing, sizes_.wide),
                 split_tiles(sampled_, sizes_.sharing, sizes_.narrow)};
}

void step_image::plan(const step_inputs& step, int block_shift, int rows) {
  clear();
  for (const auto& run : step.runs) {
    for (int row = run.first_row, position = run.first_position; row < run.first_row + run.rows; ++row, ++position) {
      const block_id block = step.block_tables[run.first_block + (position >> block_shift)];
      rows_.push_back({step.tokens[row],
                       {position_on(0, step, row), position_on(1, step, row), position_on(2, step, row)},
                       (block << block_shift) + position % (1 << block_shift)});
    }
    const bool is_narrow = run.rows == 1 || run.rows * sizes_.sharing <= narrow_tile_queries;
    add_tiles(is_narrow ? narrow_ : wide_, {run.first_row, run.first_row, run.first_position, run.first_block},
              run.rows, sizes_.sharing, is_narrow ? sizes_.narrow : sizes_.wide);
  }
  for (const auto& request : step.samples) {
    const auto& run = *std::prev(std::ranges::upper_bound(step.runs, request.row, {}, &token_run::first_row));
    add_tiles(sampled_,
              {request.row, static_cast<int>(requests_.size()), run.first_position + request.row - run.first_row,
               run.first_block},
              1, sizes_.sharing, sizes_.narrow);
    sampled_rows_.push_back(request.row);
    requests_.push_back(request);
  }
  split();
  if (rows > 0) {
    rows_.resize(rows);
    narrow_.resize(rows * divide_up(sizes_.sharing, narrow_tile_queries) + sizes_.narrow.enough);
    sampled_.resize(narrow_.size());
    has_splits_.fill(true);
    sampled_rows_.resize(rows);
    requests_.resize(rows, {.row = -1});
  }
  place(step.block_tables, step, {});
}

void step_image::plan(const patch_inputs& step) {
  clear();
  for (int first = 0; const int rows : step.grids) {
    for (int row = first; row < first + rows; ++row)
      rows_.push_back(
          {0, {0, step.heights.empty() ? 0 : step.heights[row], step.widths.empty() ? 0 : step.widths[row]}, row});
    add_tiles(wide_, {.first_row = first, .first_output_row = first, .first_block = first, .seen_by_all = rows}, rows,
              sizes_.sharing, sizes_.wide);
    first += rows;
  }
  split();
  own_blocks_.resize(rows_.size());
  std::iota(own_blocks_.begin(), own_blocks_.end(), 0);
  place(own_blocks_, {}, step.blends);
}

/// Returns the index of the first, counted from the start of the image.
template <class T>
std::size_t step_image::add_part(std::span<const T> values) {
  const std::size_t first = (bytes_ + sizeof(T) - 1) / sizeof(T);
  parts_.push_back({std::as_bytes(values), first * sizeof(T)});
  bytes_ = (first + values.size()) * sizeof(T);
  return first;
}

/// `view` knows this order.
void step_image::place(std::span<const block_id> blocks, const step_inputs& step, std::span<const row_blend> blends) {
  add_part<row_facts>(rows_);
  for (const auto* tiles : {&narrow_, &wide_, &sampled_})
    add_part<query_tile>(*tiles);
  add_part<int>(sampled_rows_);
  add_part<sample_request>(requests_);
  add_part(step.image_rows);
  add_part(blends);
  const auto first_block = static_cast<int>(add_part(blocks));
  const auto first_edit = static_cast<int>(add_part(step.edits));
  const auto first_mask_word = static_cast<int>(add_part(step.masks));
  add_part(step.embeddings);
  for (auto* tiles : {&narrow_, &wide_, &sampled_})
    for (auto& tile : *tiles)
      tile.first_block += first_block;
  for (auto& request : requests_) {
    request.first_edit += first_edit;
    request.first_mask_word += request.first_mask_word < 0 ? 0 : first_mask_word;
  }
}

void step_image::write(std::byte* to) const {
  for (const auto& [source, offset] : parts_)
    std::ranges::copy(source, to + offset);
}

step_view step_image::view(const std::byte* on_device) const {
  step_view view{.narrow = {nullptr, static_cast<int>(narrow_.size()), narrow_tile_queries, has_splits_[0]},
                 .wide = {nullptr, static_cast<int>(wide_.size()), sizes_.wide.queries, has_splits_[1]},
                 .sampled = {nullptr, static_cast<int>(sampled_.size()), narrow_tile_queries, has_splits_[2]},
                 .embeddings = reinterpret_cast<const float*>(on_device + parts_.back().offset),
                 .origin = on_device};
  auto next = parts_.begin();
  [&]<class... T>(const T*&... pointers) {
    ((pointers = reinterpret_cast<const T*>(on_device + next++->offset)), ...);
  }(view.rows, view.narrow.tiles, view.wide.tiles, view.sampled.tiles, view.sampled_rows, view.requests,
    view.image_rows, view.blends);
  return view;
}

}  // namespace dynamo::cuda
