#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/inlined_vector.h>

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "engine/kv/eviction/reuse_model.hpp"
#include "transport/block_hash.hpp"

namespace dynamo {

/// A chain has three parts: a head that other conversations have too, the rest of the prompt, and the output.
struct chain_claim {
  reuse_model::class_id shared_class = reuse_model::shared;
  reuse_model::class_id own_class = reuse_model::own;
  int boost = 0;  ///< From the hints. Positive for an urgent sequence.
  int shared_blocks = 0;
  int prompt_blocks = 0;
};

/// Remembers recent sequences, cached or not, by a few of their blocks. From those it sees what a new one continues or
/// shares, which gives it a class and teaches the model. Times are in microseconds, and no two calls have the same.
class sequence_history {
public:
  static constexpr std::size_t capacity = 16384;

  /// An `idle` sequence announces a turn, and is not one.
  chain_claim arrive(std::span<const block_hash> chain, int boost, bool idle, std::uint64_t now);

  /// `chain` now includes the output of the sequence that came at `arrived`.
  void depart(std::uint64_t arrived, std::span<const block_hash> chain, std::uint64_t now);

  const reuse_model& model() const { return model_; }

  /// How often a next turn repeats the last one's output. Some chat templates rewrite it.
  float output_share() const { return output_share_; }

  std::size_t marks() const { return owners_.size(); }

private:
  /// A block that is remembered: the last of the first `blocks`.
  struct mark {
    std::uint32_t key;
    int blocks;
  };

  /// What became of a share of one part.
  struct outcome {
    reuse_model::class_id which;
    std::uint8_t bin;
    bool reused;
    float share;
  };

  struct record {
    std::uint64_t arrived = 0;
    std::uint64_t last_used = 0;
    chain_claim claim;  // Here `shared_blocks` are only those that are known to be shared.
    int turn = 0;
    int sharers = 0;
    int new_blocks = 0;
    int surely_new_from = 0;  // The first mark that no earlier chain can have had.
    int settled_blocks = 0;   // Its own blocks up to here have an outcome.
    int length = 0;           // With the output.
    bool head_settled = false;
    bool continued = false;
    std::vector<mark> marks;  // In order of depth.
    absl::InlinedVector<outcome, 2> outcomes;
  };

  /// The deepest mark that a chain has in common with an earlier one.
  struct match {
    record* with = nullptr;
    int blocks = 0;
    int blocks_at_most = 0;  // The two may agree up to the next mark.
    int sharers = 0;         // Of the deepest known head in the chain.
  };

  match follow(std::span<const block_hash> chain, bool reused, std::uint64_t now);
  static bool is_next_turn(const match& found);
  void learn_of_output(const match& found, int length);
  static void settle(record& earlier, int blocks, bool reused, std::uint64_t now);
  void classify(record& added, bool hinted);
  void add_mark(record& owner, std::uint32_t serial, std::span<const block_hash> chain, int blocks);
  void drop_oldest();
  void refit(std::uint64_t now);

  reuse_model model_;
  std::deque<record> records_;
  std::uint32_t first_serial_ = 0;                            // Of the oldest record. Serials wrap around.
  absl::flat_hash_map<std::uint32_t, std::uint32_t> owners_;  // For each mark's key, the last record to have it.
  std::size_t since_fit_ = 0;
  float output_share_ = 1;
};

}  // namespace dynamo
