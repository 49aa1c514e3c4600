#pragma once

#include <map>
#include <memory>
#include <vector>

#include "actors/node.hpp"
#include "actors/router/policy.hpp"

namespace dynamo {

/// Picks the workers for each sequence, and keeps its load booked on them until they release it or leave the graph.
class router final : public node<pb::ToRouter> {
public:
  router(std::shared_ptr<node_context> context, std::unique_ptr<routing_policy> policy);

  void on_topology() override;
  void receive(pb::ToRouter& message) override;

private:
  struct booking {
    replica_id gateway = 0;
    replica_id prefill = 0;  // 0 if there is none.
    replica_id decode = 0;
    int prompt_tokens = 0;
    bool prefilling = false;  // Its load is still booked on `prefill`.
  };

  void assign(pb::Job& job);
  void cancel(sequence_id id, const booking& held);
  void release(const pb::Released& released);
  void charge(replica_id worker, const booking& held, int sign);
  void unbook_prefill(booking& held);
  /// `lost` tells the gateway to send the sequence again.
  void close(sequence_id id, bool lost);
  worker_view view_of(replica_id worker) const;
  void report_load();

  std::shared_ptr<node_context> context_;
  std::unique_ptr<routing_policy> policy_;
  std::vector<worker_route> routes_;
  std::map<sequence_id, booking> bookings_;
  std::map<replica_id, booked_load> loads_;
  std::uint64_t serial_ = 0;
  std::size_t reported_bookings_ = 0;
};

}  // namespace dynamo
