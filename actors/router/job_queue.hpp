#pragma once

#include <absl/container/flat_hash_map.h>

#include <functional>
#include <list>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "base/types.hpp"
#include "transport/proto/messages.pb.h"

namespace dynamo {

/// Jobs that wait for a worker with room, first come first served but for resumed ones. Jobs that need different
/// workers (other models, other pins) stand in different lanes and do not hold one another up.
class job_queue {
public:
  struct entry {
    pb::Job job;
    time_point arrived;
    std::size_t depth = 0;  ///< Of the queue, when it came.
  };

  std::size_t size() const { return places_.size(); }

  void push(pb::Job job, time_point now);

  /// False if the job is not here.
  bool erase(sequence_id id);

  void erase_if(const std::function<bool(const entry&)>& unwanted);

  /// Offers the lanes' first jobs to `take`, in order, until it has turned down one from each.
  void serve(const std::function<bool(entry&)>& take);

  time_point::duration longest_wait(time_point now) const;

private:
  using lane_key = std::tuple<std::string, replica_id, replica_id>;
  using lane = std::list<entry>;
  using lane_map = std::map<lane_key, lane>;

  lane_map lanes_;  // None is empty.
  absl::flat_hash_map<sequence_id, std::pair<lane_map::iterator, lane::iterator>> places_;
};

}  // namespace dynamo
