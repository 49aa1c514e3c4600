#pragma once

#include <array>
#include <memory>

#include "actors/lifecycle.hpp"
#include "actors/node.hpp"
#include "actors/watchdog.hpp"
#include "actors/worker/grammar_desk.hpp"
#include "actors/worker/image_supply.hpp"
#include "actors/worker/job_book.hpp"
#include "actors/worker/kv_exporter.hpp"
#include "actors/worker/kv_importer.hpp"
#include "actors/worker/kv_loans.hpp"
#include "actors/worker/pool_feed.hpp"
#include "engine/executor.hpp"
#include "engine/kv/rank_transports.hpp"
#include "engine/scheduler/scheduler.hpp"

namespace dynamo {

/// What a worker runs on. `device` was made with `worker::options_for`, and the first of `transports` has its
/// pool, then the host tier, and then the landing area of `images` registered.
struct worker_hardware {
  std::unique_ptr<executor> device;
  tier_set tiers;
  image_hardware images;
  std::unique_ptr<rank_transports> transports;
  vocabulary_source vocabulary;  ///< Empty for an engine that follows no grammar.
};

/// A prefill or decode replica: one device with its KV pool and the tiers below it. The two differ only in the jobs
/// that they are sent, so a topology may turn one into the other. Steps and copies run on other threads, so messages
/// are served meanwhile.
class worker final : public node<pb::ToWorker> {
public:
  worker(std::shared_ptr<node_context> context, const pb::WorkerSettings& settings, worker_hardware hardware);

  static executor_options options_for(const pb::WorkerSettings& settings);

  /// Fills in what others need to know of this worker.
  void describe(pb::Replica& record) const;

  void on_topology() override;
  void receive(pb::ToWorker& message) override;

private:
  struct step {
    step_work work;
    time_point started;
    absl::StatusOr<std::vector<sample_result>> results;  // The device's thread sets them before it posts.
  };

  home_thread make_home();
  void describe(pb::Load& load) const;

  /// Opens the job's account and adapts it to this engine. False if it is not to be run.
  bool accept(pb::Job& job);
  void compile_grammar(const pb::Sequence& sequence);
  void start(pb::Job& job);
  void cancel(sequence_id id);
  void finish_handshake();
  void look_for_heir();
  void move_sequences();
  bool serve_images();
  void use_device();
  bool start_step();
  void launch(const batch_plan& plan);
  void finish_step();
  void tick();

  /// Follows every event: starts whatever it has made possible, and reports.
  void advance();

  std::shared_ptr<node_context> context_;
  home_thread home_;  // What it runs is followed by `advance`.
  bool peer_pull_;
  step_fit steps_;
  std::array<step, 2> in_flight_;  // In turn.
  std::size_t launched_ = 0;
  std::size_t finished_ = 0;
  pb::Load load_;  // Kept for its memory.
  scheduler engine_;
  std::unique_ptr<executor> device_;  // Ends before the plan that it may be running.
  memory_block landing_;
  tiered_cache cache_;  // These two end before the memory that they read and write.
  std::unique_ptr<rank_transports> transports_;
  lifecycle life_;
  job_book jobs_;
  pool_feed pools_;
  router_feed routers_;
  watchdog watchdog_;
  kv_links links_;
  worker_parts parts_;
  kv_exporter exporter_;
  kv_importer importer_;
  kv_lender lender_;
  kv_borrower borrower_;
  image_supply images_;
  grammar_desk grammars_;
  // While it drains, or once it has turned from decode to prefill: the longest sequence that a peer can take over as it
  // is.
  std::int64_t heir_tokens_ = 0;
  bool is_lost_ = false;
  bool encoded_last_ = false;
  bool has_decoded_ = false;
  bool handshake_over_ = false;
  bool tick_due_ = false;
};

}  // namespace dynamo
