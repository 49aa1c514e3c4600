#pragma once

#include <functional>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "actors/gateway/media/media_model.hpp"
#include "actors/node.hpp"
#include "transport/proto/diffusion.pb.h"

namespace dynamo {

/// Owns a gateway's image, video and embedding jobs until they end. A job waits here until a replica has room, so a
/// long one holds up none that another replica could take. It goes to the one of those with the least work, and again
/// if that dies.
class media_queue {
public:
  struct observer {
    std::function<void(std::optional<std::uint32_t> percent)> on_progress;  ///< Nothing if it waits again.
    std::function<void(absl::StatusOr<pb::MediaOutcome>)> on_end;
  };

  explicit media_queue(node_context& context) : context_{context} {}

  void configure(const pb::GatewaySettings& settings) { settings_ = settings; }

  /// A job that is refused is never observed, and nor is one after its cancellation.
  absl::Status submit(std::uint64_t id, media_model model, pb::MediaOrder order, observer watcher);
  void cancel(std::uint64_t id);
  void fail_all(const absl::Status& cause);

  void on_topology();
  void receive(replica_id from, pb::MediaMessage& message);

  std::size_t size() const { return jobs_.size(); }
  std::size_t waiting() const;
  bool has_job_on(replica_id replica) const;

private:
  struct job {
    std::uint64_t id = 0;
    media_model model;
    pb::MediaOrder order;  // With the id of the attempt.
    observer watcher;
    replica_id replica = 0;
    replica_id last_replica = 0;
    std::uint32_t setbacks = 0;
    std::optional<time_point> stranded_since;
  };
  using place = std::list<job>::iterator;

  void dispatch();
  const pb::Replica* choose(const job& next) const;
  void strand(place waiting);
  void retry(place lost, const absl::Status& cause);
  void end(place over, absl::StatusOr<pb::MediaOutcome> outcome);

  node_context& context_;
  pb::GatewaySettings settings_;
  std::list<job> jobs_;                              // In the order in which they came.
  std::map<replica_id, pb::MediaBacklog> backlogs_;  // Of the replicas that know this gateway.
};

}  // namespace dynamo
