#pragma once

#include <algorithm>

#include "kernels/cuda/buffers.hpp"

namespace dynamo::cuda {

/// `backend::route` and `mix_experts`. The host never learns the choices, so a step with experts can be recorded.
class expert_runner {
public:
  absl::Status reserve(buffer_maker& maker, const step_limits& limits) {
    const int choices = std::max(limits.tokens, limits.samples) * limits.active_experts;
    if (choices == 0)
      return absl::OkStatus();
    DYNAMO_ASSIGN_OR_RETURN(chosen_, maker.scratch<chosen_expert>(choices));
    DYNAMO_ASSIGN_OR_RETURN(places_, maker.scratch<int>(choices));
    DYNAMO_ASSIGN_OR_RETURN(rows_at_places_, maker.scratch<int>(choices));
    DYNAMO_ASSIGN_OR_RETURN(tiles_, maker.scratch<product_tile>(choices));
    DYNAMO_ASSIGN_OR_RETURN(inner_, maker.scratch_rows(choices, limits.expert_size));
    DYNAMO_ASSIGN_OR_RETURN(outputs_, maker.scratch_rows(choices, limits.hidden_size));
    return absl::OkStatus();
  }

  void choose(launch_queue& queue, int rows, route_work work) {
    rule_ = work.rule;
    work.chosen = chosen_;
    route(queue, rows, work);
  }

  void mix(launch_queue& queue, int rows, const rows_view& in, const expert_weights& experts,
           const rows_view& out) const {
    if (rows == 0)
      return;
    const int held = view_of(*experts.down).stack;
    const int choices = rows * rule_.active;
    const int tile_rows = choices <= rule_.experts * short_tile_rows ? short_tile_rows : tall_tile_rows;
    // Each expert has at most one tile that is not full.
    const int tiles = std::min({choices, choices / tile_rows + held, held * divide_up(rows, tile_rows)});
    sort_choices(queue, {chosen_, choices, rule_.active, experts.first, held, tile_rows, tiles, places_,
                         rows_at_places_, tiles_});
    multiply(queue, tiles, tile_rows, {in, view_of(*experts.gate_up), nullptr, inner_, 0, tiles_, rows_at_places_});
    multiply(queue, tiles, tile_rows, {inner_, view_of(*experts.down), nullptr, outputs_, 0, tiles_});
    combine_experts(queue, rows, {chosen_, places_, rule_.active, outputs_, out});
  }

private:
  expert_choice rule_;
  chosen_expert* chosen_ = nullptr;
  int* places_ = nullptr;
  int* rows_at_places_ = nullptr;
  product_tile* tiles_ = nullptr;
  rows_view inner_;
  rows_view outputs_;
};

}  // namespace dynamo::cuda
