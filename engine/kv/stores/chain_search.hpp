#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

#include "engine/kv/transfer.hpp"

namespace dynamo {

/// Closes in on the end of the stored part of a chain, in rounds of probes that are sent together. It takes the blocks
/// between two stored ones to be stored too; where they are not, reading them will tell.
class chain_search {
public:
  chain_search(std::vector<block_hash> chain, std::size_t max_probes)
      : chain_{std::move(chain)}, max_probes_{max_probes}, absent_{chain_.size()} {
    // The two ends settle the usual cases, none and all, in one round.
    if (!chain_.empty())
      probes_.push_back(0);
    if (chain_.size() > 1)
      probes_.push_back(chain_.size() - 1);
  }

  /// Of this round. 0 once the result is known.
  int probe_count() const { return static_cast<int>(probes_.size()); }
  const block_hash& probe(std::size_t index) const { return chain_[probes_[index]]; }

  /// Takes the number of leading probes that were found, and starts the next round. A fault ends the search.
  void learn(const transfer_result& round) {
    const auto hits = static_cast<std::size_t>(round.blocks);
    if (hits > 0)
      present_ = probes_[hits - 1] + 1;
    if (hits < probes_.size()) {
      absent_ = absl::IsNotFound(round.status) ? probes_[hits] : present_;
      status_ = round.status;
    }
    const auto unknown = absent_ - present_;
    probes_.resize(std::min(unknown, max_probes_));
    for (std::size_t i = 0; i < probes_.size(); ++i)
      probes_[i] = present_ + (i + 1) * (unknown + 1) / (probes_.size() + 1) - 1;
  }

  transfer_result result() const { return {static_cast<int>(present_), status_}; }

private:
  std::vector<block_hash> chain_;
  std::size_t max_probes_;
  std::size_t present_ = 0;  // So many blocks are stored.
  std::size_t absent_;       // The position of one that is not.
  std::vector<std::size_t> probes_;
  absl::Status status_;
};

}  // namespace dynamo
