#include "kernels/cuda/step_image.hpp"

#include <algorithm>
#include <numeric>

namespace dynamo::cuda {

void step_image::prepare(const attention_shape& shape, int wide_queries) {
  sharing_ = shape.heads / shape.kv_heads;
  wide_queries_ = wide_queries;
}

void step_image::clear() {
  [](auto&... arrays) { (arrays.clear(), ...); }(rows_, narrow_, wide_, sampled_, sampled_rows_, requests_, parts_);
  longest_ = 0;
  bytes_ = 0;
}

void step_image::add_tiles(std::vector<query_tile>& to, int tile_queries, query_tile run, int rows) const {
  for (; run.first_query < rows * sharing_; run.first_query += tile_queries) {
    run.queries = std::min(rows * sharing_ - run.first_query, tile_queries);
    to.push_back(run);
  }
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
    const bool is_narrow = run.rows == 1 || run.rows * sharing_ <= narrow_tile_queries;
    add_tiles(is_narrow ? narrow_ : wide_, is_narrow ? narrow_tile_queries : wide_queries_,
              {run.first_row, run.first_row, run.first_position, run.first_block}, run.rows);
    longest_ = std::max(longest_, run.first_position + run.rows);
  }
  for (const auto& request : step.samples) {
    const auto& run = *std::prev(std::ranges::upper_bound(step.runs, request.row, {}, &token_run::first_row));
    add_tiles(sampled_, narrow_tile_queries,
              {request.row, static_cast<int>(requests_.size()), run.first_position + request.row - run.first_row,
               run.first_block},
              1);
    sampled_rows_.push_back(request.row);
    requests_.push_back(request);
  }
  if (rows > 0) {
    rows_.resize(rows);
    narrow_.resize(narrow_.size() / step.runs.size() * rows);
    sampled_.resize(narrow_.size());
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
    add_tiles(wide_, wide_queries_,
              {.first_row = first, .first_output_row = first, .first_block = first, .seen_by_all = rows}, rows);
    longest_ = std::max(longest_, rows);
    first += rows;
  }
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
  step_view view{.narrow = {nullptr, static_cast<int>(narrow_.size()), narrow_tile_queries, longest_},
                 .wide = {nullptr, static_cast<int>(wide_.size()), wide_queries_, longest_},
                 .sampled = {nullptr, static_cast<int>(sampled_.size()), narrow_tile_queries, longest_},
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
