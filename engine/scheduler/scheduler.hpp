#pragma once

#include <absl/container/flat_hash_map.h>

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/status.hpp"
#include "base/types.hpp"
#include "engine/batch_plan.hpp"
#include "engine/kv/block_pool.hpp"
#include "engine/kv/block_table.hpp"
#include "engine/kv/cache_backing.hpp"
#include "engine/scheduler/urgency.hpp"
#include "transport/proto/graph.pb.h"
#include "transport/proto/sequence.pb.h"

namespace dynamo {

class step_fit;
class token_constraint;
struct allowance;
struct image_embeddings;

struct scheduler_limits {
  std::string model_revision;  ///< Enters every block hash.
  int block_size = 16;
  int total_blocks = 0;
  int context_length = 0;
  int vocab_size = 0;
  int max_batch = 64;
  int prefill_chunk = 0;  ///< Most prompt tokens in a step. 0 is auto: see pacing.hpp.
  int largest_auto_chunk = 512;
  pb::Eviction eviction = pb::REUSE;
  int embedding_width = 0;  ///< 0 if the model takes no images.
  int groups = 1;           ///< Of the pool.
  bool speculates = false;  ///< Streams check guessed tokens. Not with `plan_ahead`.

  int max_step_tokens() const;
};

/// What a worker is to do with a sequence.
enum class duty : std::uint8_t {
  generate,
  export_kv,  ///< Compute the KV of all tokens but the last, and hold it until the sequence is removed.
  import_kv,  ///< Reserve blocks for that KV and wait for `finish_import` or `abandon_import`, then generate.
};

struct image_need {
  sequence_id sequence = 0;
  int image = 0;  ///< Index into its images.

  auto operator<=>(const image_need&) const = default;
};

/// Continuous batching over a paged KV pool, by urgency and then by age or deadline. Running streams go first in each
/// step and prompts share what is left in chunks. When blocks run out, the newest of the least urgent sequences gives
/// its own up and is restored or computed again later.
class scheduler {
public:
  explicit scheduler(scheduler_limits limits);
  ~scheduler();

  const scheduler_limits& limits() const { return limits_; }
  block_pool& pool() { return pool_; }
  const block_pool& pool() const { return pool_; }
  const eviction_policy& eviction() const { return *eviction_; }
  std::uint64_t preemptions() const { return preemptions_; }
  std::uint64_t guessed_tokens() const { return guessed_tokens_; }
  std::uint64_t good_guesses() const { return good_guesses_; }

  /// Before the first sequence. Without one, what the pool evicts is gone and nothing can be pinned.
  void set_backing(cache_backing& backing) { backing_ = &backing; }

  /// Without measured steps, auto chunks have fixed sizes, and prompts of equal urgency go by age.
  void set_measurements(const step_fit& steps) { steps_ = &steps; }

  /// Idle work does not count.
  backlog on_hand() const;

  /// The sequences that could go on elsewhere with no work lost: they generate, or have not begun. By id.
  std::vector<sequence_id> movable() const;

  /// Refuses a sequence that could never run here.
  absl::Status check(const pb::Sequence& request) const;

  /// `credit` is the length that its output may reach; there it pauses, and is the first to lose its blocks.
  absl::Status add(const pb::Sequence& request, duty what, int credit, time_point now, const peer_hint& hint = {});

  /// At any time; an unknown id is ignored. Blocks that the step in flight uses are freed when it completes.
  void remove(sequence_id id);

  void grant(sequence_id id, int credit);

  /// A sequence with a grammar has its prompt computed meanwhile, and draws once it has this. An unknown id is ignored.
  void constrain(sequence_id id, std::shared_ptr<token_constraint> constraint);

  /// Gives blocks to waiting sequences. At any time.
  void admit(time_point now);

  /// An idle import or export, which cannot be preempted, while others wait to be admitted. The caller should end it.
  std::optional<sequence_id> idle_in_the_way() const;

  /// The imports that have been given their blocks since the last call.
  std::vector<sequence_id> take_reserved();

  /// Null while the sequence waits for blocks.
  const block_table* table(sequence_id id) const;

  /// How the prompt has been served so far, but for the workers' ids.
  pb::Prefill prefill_record(sequence_id id, time_point now) const;

  /// The prompt's KV is complete: pins it if that was asked for, passes it down, and returns the record. For an export;
  /// the others do this with their first token.
  pb::Prefill finish_prompt(sequence_id id, time_point now);

  /// The reserved blocks now hold the KV of all tokens but the last. `record` goes out with the first token.
  void finish_import(sequence_id id, const pb::Prefill& record);

  /// Computes the prompt here after all, in other blocks: late bytes may still land in the reserved ones.
  void abandon_import(sequence_id id);

  /// The images that it lacks the embeddings of, and has tokens to compute for. Only a sequence that has its blocks
  /// needs any, and it keeps them no longer than those, so embeddings take no room that could run out.
  std::vector<image_need> needed_images(time_point now);
  void supply_image(const image_need& need, image_embeddings embeddings, time_point now);

  /// The next step, valid until `complete`; null if there is nothing to run or a step is in flight.
  const batch_plan* plan_step(time_point now);

  /// A step to follow the one in flight, for the streams that it will not end. Their tokens are those that it draws.
  /// Null if the next step may have more to do than that, and so must wait for the results.
  const batch_plan* plan_ahead(time_point now);

  /// Takes the results of the oldest step in flight. Sequences that finish are removed.
  std::vector<pb::SequenceUpdate> complete(std::span<const sample_result> results, time_point now);

private:
  struct sequence;
  struct planned {
    std::shared_ptr<sequence> who;  // Keeps its blocks if it is removed during the step.
    int tokens = 0;
    bool sampled = false;
    std::span<const token_id> guesses;  // They follow its tokens, each with a sample.
  };

  struct guess_budget {
    int rows = 0;
    double least_chance = 1;
  };

  sequence& at(sequence_id id) const;
  std::int64_t capacity_tokens() const {
    return std::int64_t{limits_.total_blocks / limits_.groups} * limits_.block_size;
  }
  bool try_admit(sequence& next);
  sequence* first_to_need(const sequence& next, const std::function<bool(const sequence&)>& test) const;
  void start_restore(sequence& who);
  void release_followers(sequence& leader);
  void choose_group(sequence& next) const;
  bool preempt_paused(int group);
  int blocks_to_come(int group) const;
  int running_in(int group) const;
  bool make_room_for(sequence& next, int running);
  void preempt(sequence& victim);
  void grow_running();
  void pass_down(const sequence& who);
  int tokens_to_come(const sequence& who) const;
  void plan_streams(time_point now);
  void plan_prompts(time_point now);
  /// Orders the prompts, which are of one rank, and says what the step may spend on them.
  allowance pace_prompts(std::span<sequence*> prompts, time_point now) const;
  /// With `drawn_by`, the one token is what that sample of the step before draws.
  void plan_tokens(sequence& who, int count, time_point now, std::optional<int> drawn_by = {});
  bool goes_on_after_step(const sequence& who) const;
  guess_budget budget_for_guesses() const;
  /// For the stream that has just been planned.
  void plan_guesses(sequence& who, guess_budget& budget);
  void accept(sequence& who, const sample_result& result, time_point now, pb::SequenceUpdate& update);

  scheduler_limits limits_;
  std::unique_ptr<eviction_policy> eviction_;
  block_pool pool_;
  cache_backing* backing_ = nullptr;
  const step_fit* steps_ = nullptr;
  absl::flat_hash_map<sequence_id, std::shared_ptr<sequence>> sequences_;
  std::deque<sequence*> waiting_;
  std::vector<sequence*> admitted_;  // Oldest first.
  turn_keeper admissions_;
  turn_keeper chunks_;
  int steps_sat_out_ = 0;  // In a row, by the streams of heavy tenants.
  std::vector<sequence_id> reserved_;
  std::array<batch_plan, 2> plans_;
  batch_plan* plan_ = plans_.data();  // Of the newest step.
  std::vector<planned> in_flight_;    // Likewise.
  std::vector<planned> earlier_;      // The step before it, while that is in flight too.
  std::uint64_t preemptions_ = 0;
  std::uint64_t guessed_tokens_ = 0;
  std::uint64_t good_guesses_ = 0;
};

}  // namespace dynamo
