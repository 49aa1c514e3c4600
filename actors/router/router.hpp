#pragma once

#include <map>
#include <memory>
#include <string_view>

#include "actors/lifecycle.hpp"
#include "actors/load_reporter.hpp"
#include "actors/node.hpp"
#include "actors/router/encoder_table.hpp"
#include "actors/router/job_queue.hpp"
#include "actors/router/placer.hpp"

namespace dynamo {

/// Queues each sequence until a worker has room, places it, and keeps its load booked until the workers release it or
/// leave the graph. A sequence that it cannot serve goes back to its gateway, which decides what to do.
class router final : public node<pb::ToRouter> {
public:
  router(std::shared_ptr<node_context> context, pb::RouterSettings settings, std::unique_ptr<routing_policy> policy);

  void on_topology() override;
  void receive(pb::ToRouter& message) override;

private:
  struct booking {
    replica_id gateway = 0;
    replica_id prefill = 0;  // 0 if there is none.
    replica_id decode = 0;
    bool idle = false;
  };

  void admit(pb::Job& job);
  void serve_queue();
  void admit_idle(pb::Job& job);
  bool dispatch(job_queue::entry& waiting, std::uint64_t passes);
  void send(pb::Job job, placement placed);
  void refuse(replica_id gateway, sequence_id id, std::string_view reason);
  void cancel(sequence_id id);
  void on_status(replica_id worker, const pb::WorkerStatus& status);
  void close(sequence_id id);
  void give_back(const pb::Lost& lost);
  void tick();

  /// Follows every event.
  void report();

  std::shared_ptr<node_context> context_;
  pb::RouterSettings settings_;
  lifecycle life_;
  load_reporter gateways_;
  topology before_;  // Until `on_topology` has run.
  placer placer_;
  encoder_table encoders_;
  job_queue queue_;
  std::map<sequence_id, booking> bookings_;
  std::size_t idle_bookings_ = 0;
  pb::Load load_;
  bool counts_changed_ = false;
  bool tick_due_ = false;
};

}  // namespace dynamo
