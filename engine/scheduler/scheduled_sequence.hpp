/// What the scheduler keeps for one sequence. Only its own files include this.
#pragma once

#include <chrono>
#include <optional>
#include <vector>

#include "engine/kv/known_hashes.hpp"
#include "engine/scheduler/pacing.hpp"
#include "engine/scheduler/prompt_images.hpp"
#include "engine/scheduler/prompt_lookup.hpp"
#include "engine/scheduler/scheduler.hpp"
#include "engine/scheduler/token_rules.hpp"

namespace dynamo {

struct scheduler::sequence {
  sequence(const pb::Sequence& request, block_pool& pool, const scheduler_limits& limits)
      : id{request.id()},
        prompt_tokens{request.prompt_size()},
        kv{pool, limits.block_size, root_hash(limits.model_revision, request.cache_salt()), mark_images(request)},
        images{request},
        rules{request},
        rank{urgency::of(request.hints())},
        idle{request.hints().idle()},
        expected_output{request.hints().expected_output()},
        pin_ttl{request.hints().pin_ms()} {
    kv.assume(known_hashes(request, kv.root(), limits.block_size));
    for (const auto* part : {&request.prompt(), &request.output()})
      kv.append({part->data(), static_cast<std::size_t>(part->size())});
  }

  bool paused() const { return what == duty::generate && rules.output_tokens() >= credit; }

  /// Its blocks are being filled from elsewhere, so they cannot be taken.
  bool in_transit() const { return what == duty::import_kv || restoring; }

  /// Tokens that this worker could compute for it now.
  int pending_tokens() const {
    if (in_transit() || paused())
      return 0;
    return kv.length() - kv.computed() - (what == duty::export_kv || rules.awaits_constraint() ? 1 : 0);
  }

  /// Of those, the ones before the first whose embedding has yet to come.
  int ready_tokens() const {
    return images.empty() ? pending_tokens() : images.ready_tokens(kv.computed(), pending_tokens());
  }

  /// Takes what others have computed since it was admitted.
  void reuse_cached() {
    const int reused = kv.reuse_cached();
    cached_tokens += answered ? 0 : reused;
  }

  /// Whether it needs, or soon will need, a place in the batch.
  bool running() const { return in_transit() || pending_tokens() > 0; }

  /// A spare block for each running stream keeps a newcomer from being preempted at once.
  int blocks_to_start(int streams) const { return kv.missing_blocks() + (what == duty::export_kv ? 0 : streams); }

  /// Nobody waits for idle work.
  bool has_waited_longer(const sequence* other) const {
    return rank.awaited && (other == nullptr || arrived < other->arrived);
  }

  bool can_be_preempted() const { return what == duty::generate && !restoring && in_step == 0; }

  sequence_id id;
  int prompt_tokens;
  block_table kv;
  prompt_images images;
  token_rules rules;
  prompt_lookup lookup;
  urgency rank;
  bool idle;
  std::uint32_t expected_output;
  std::chrono::milliseconds pin_ttl;
  peer_hint hint;
  duty what = duty::generate;
  int credit = 0;
  bool admitted = false;
  bool restoring = false;
  int in_step = 0;  // How many of the steps in flight have it.
  bool removed = false;
  bool answered = false;
  bool has_made_room = false;
  int yields_left = 3;  // How often it may yet be preempted for a more urgent one.
  int cached_tokens = 0;
  int expected_hit = 0;      // What the device held of it when it came.
  int expected_restore = 0;  // What any tier or peer did, until the restore is over.
  time_point arrived;
  timetable times;
  std::optional<time_point> first_planned;
  std::optional<pb::Restored> restored;
  std::optional<pb::Prefill> imported;
  // A common prefix is fetched once: the later sequences leave the queue until the first has it.
  sequence* leader = nullptr;
  std::vector<sequence*> followers;
};

}  // namespace dynamo
