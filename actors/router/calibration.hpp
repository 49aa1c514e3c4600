#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/types.hpp"
#include "engine/timing/work.hpp"
#include "transport/proto/messages.pb.h"

namespace dynamo {

/// What one worker has last said of its speed.
struct measurement {
  std::string node;
  std::string model;
  pb::StepCosts costs;
  time_point heard;
};

struct worker_costs : step_costs {
  double transfer_token = 0;
  double host_token = 0;
  double disk_token = 0;
  double peer_token = 0;
};

/// Turns the workers' measurements into the costs to predict with, in the same order. Replicas of a node get their
/// median, so that noise does not decide between them and none is shunned for one bad sample, unless one has lately
/// differed by much. What a node has not measured comes from the other nodes of its model. A
/// restore that none has measured is taken to be fast, so that it is tried.
std::vector<worker_costs> calibrate(std::span<const measurement> workers, time_point now);

}  // namespace dynamo
