/// A plan on its way to the ranks of a replica.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "engine/batch_plan.hpp"
#include "kernels/kv_layout.hpp"

namespace dynamo {

/// Arrays as they lie in memory. All ranks run the same protocol version.
std::string to_bytes(const batch_plan& plan);
bool from_bytes(std::string_view bytes, batch_plan& plan);

/// The data-parallel group of each of the plan's samples.
std::vector<int> groups_of_samples(const batch_plan& plan, const kv_layout& kv);

/// What one data-parallel group does of a step.
struct group_step {
  batch_plan plan;
  std::vector<std::int32_t> group_rows;
  std::vector<std::int32_t> group_samples;
};

/// Takes one group's sequences out of each plan in turn, with the block numbers of its own ranks.
class plan_splitter {
public:
  plan_splitter(const kv_layout& kv, int group, int embedding_width)
      : groups_{kv.spread.data}, group_blocks_{kv.blocks / groups_}, group_{group}, embedding_width_{embedding_width} {}

  void split(const batch_plan& whole, group_step& own);

private:
  void take_rows(const batch_plan& whole, std::size_t sequence, batch_plan& own) const;

  int groups_;
  int group_blocks_;
  int group_;
  int embedding_width_;
  std::vector<int> earlier_samples_;  // For each sample of the plan before, its place within its group.
};

}  // namespace dynamo
