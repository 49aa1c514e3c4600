#pragma once

#include <absl/container/flat_hash_map.h>

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <tuple>

#include "base/types.hpp"
#include "engine/scheduler/urgency.hpp"
#include "transport/proto/messages.pb.h"

namespace dynamo {

/// Jobs that wait for a worker with room: resumed ones first, then by urgency, then in turns among tenants, then by
/// age, with a turn now and then for the oldest. Jobs that need different workers (other models, other pins) stand in
/// different lanes and do not hold one another up.
class job_queue {
public:
  struct entry {
    pb::Job job;
    time_point arrived;
    std::size_t depth = 0;     ///< Of the queue, when it came.
    std::uint64_t number = 0;  ///< Counts up from 1 in order of arrival.
    std::uint64_t tenant = 0;
    double cost = 0;  ///< In virtual time.
  };

  /// Says whether it has taken the job. `passed` is 0 in the job's turn, and else the number of the job whose turn it
  /// is.
  using taker = std::function<bool(entry&, std::uint64_t passed)>;

  std::size_t size() const { return places_.size(); }

  /// False if the job is here already.
  bool push(pb::Job job, time_point now);

  /// False if the job is not here.
  bool erase(sequence_id id);

  void erase_if(const std::function<bool(const entry&)>& unwanted);

  /// Offers the job whose turn it is in each lane, in order, until `take` has turned down one from each. If it turns
  /// down one that is not the most urgent of its lane, that one is offered out of turn.
  void serve(time_point now, const taker& take);

  /// The newest of the least urgent jobs that have not been admitted, or null.
  const entry* first_to_refuse() const { return refusable_.empty() ? nullptr : refusable_.rbegin()->second; }

  time_point::duration longest_wait(time_point now) const;

private:
  /// The lesser goes first.
  struct rank {
    bool resumed = false;
    urgency worth;
    std::uint64_t number = 0;
    double start = 0;  // In virtual time, which passes for each tenant in inverse proportion to its share.

    bool operator<(const rank& other) const {
      return std::tie(other.resumed, other.worth, start, number) < std::tie(resumed, worth, other.start, other.number);
    }
  };

  struct lane {
    std::map<rank, entry> jobs;
    std::map<std::uint64_t, rank> by_age;
    turn_keeper turns;

    const entry& oldest() const { return jobs.at(by_age.begin()->second); }
  };

  using lane_key = std::tuple<std::string, replica_id, replica_id>;
  using lane_map = std::map<lane_key, lane>;

  struct turn;
  static turn turn_in(lane_map::iterator home, time_point now);
  void note_taken(lane_map::iterator home, std::uint64_t number);

  lane_map lanes_;  // None is empty.
  absl::flat_hash_map<sequence_id, std::pair<lane_map::iterator, rank>> places_;
  std::map<rank, const entry*> refusable_;
  std::uint64_t arrivals_ = 0;

  struct tenant_turns {
    std::size_t waiting = 0;
    double next_start = 0;
  };
  absl::flat_hash_map<std::uint64_t, tenant_turns> tenants_;  // Those that have a job here.
  std::multiset<double> starts_;                              // Of all jobs.
  double virtual_time_ = 0;
};

}  // namespace dynamo
