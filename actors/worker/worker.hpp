#pragma once

#include <memory>

#include "actors/lifecycle.hpp"
#include "actors/node.hpp"
#include "actors/watchdog.hpp"
#include "actors/worker/job_book.hpp"
#include "actors/worker/kv_exporter.hpp"
#include "actors/worker/kv_importer.hpp"
#include "actors/worker/router_feed.hpp"
#include "engine/executor.hpp"
#include "engine/scheduler/scheduler.hpp"
#include "transport/bulk.hpp"

namespace dynamo {

/// A prefill or decode replica: one device with its KV pool. The two differ only in the jobs that they are sent. A step
/// runs on the executor's threads, so messages are served meanwhile.
class worker final : public node<pb::ToWorker> {
public:
  /// `device` was made with `options_for(settings)`, and `transport` has its pool registered.
  worker(std::shared_ptr<node_context> context, const pb::WorkerSettings& settings, std::unique_ptr<executor> device,
         std::unique_ptr<bulk_transport> transport);

  static executor_options options_for(const pb::WorkerSettings& settings);

  /// Fills in what others need to know of this worker.
  void describe(pb::Replica& record) const;

  void on_topology() override;
  void receive(pb::ToWorker& message) override;

private:
  pb::Load load() const;

  /// Opens the job's account and adapts it to this engine. False if it is not to be run.
  bool accept(pb::Job& job);
  void start(pb::Job& job);
  void cancel(sequence_id id);
  void finish_handshake();
  void look_for_heir();
  void move_sequences();
  void start_step();
  void finish_step(const absl::StatusOr<std::vector<sample_result>>& results);
  void tick();

  /// Follows every event: starts whatever it has made possible, and reports.
  void advance();

  std::shared_ptr<node_context> context_;
  scheduler engine_;
  std::unique_ptr<executor> device_;           // Ends before the plan that it may be running.
  std::unique_ptr<bulk_transport> transport_;  // Ends before the memory that it reads and writes.
  lifecycle life_;
  job_book jobs_;
  router_feed routers_;
  watchdog watchdog_;
  worker_parts parts_;
  kv_exporter exporter_;
  kv_importer importer_;
  std::int64_t heir_tokens_ = 0;  // While it drains: the longest sequence that a peer can take over as it is.
  bool handshake_over_ = false;
  bool tick_due_ = false;
};

}  // namespace dynamo
