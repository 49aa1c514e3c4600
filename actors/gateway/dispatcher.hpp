#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/status.hpp"
#include "base/types.hpp"
#include "transport/proto/graph.pb.h"
#include "transport/proto/sequence.pb.h"

namespace dynamo {

struct media_desk;

struct gateway_capacity {
  std::size_t max_sequences = 0;
  std::size_t replicas = 1;  ///< Of this gateway's node.
};

struct planner_note {
  std::chrono::system_clock::time_point date;
  std::string text;
};

/// The graph as the text side of the gateway sees it: sequences go in and tokens come out.
/// Every method is thread-safe, returns at once, and may be called from an observer.
class dispatcher {
public:
  /// Runs on the gateway actor, so it must not block. Its last call has `finish` set, unless the sequence is
  /// cancelled. Error codes: kInvalidArgument and kOutOfRange (too
  /// long) blame the request, kPermissionDenied is a stage's refusal, kResourceExhausted is overload, kUnavailable
  /// means that no worker can serve it.
  using observer = std::function<void(const pb::SequenceUpdate&)>;

  virtual ~dispatcher() = default;

  struct submission {
    pb::Sequence sequence;  ///< The caller picks its id, which names it in the other calls.
    observer on_update;
    std::vector<std::shared_ptr<const std::string>> image_files;  ///< One for each of the sequence's images.
  };

  /// Admits all the choices of a request, or none and says why. An idle sequence comes alone and takes no request's
  /// place. It gets one attempt, and fails rather than hold up a drain or wait for long (kDeadlineExceeded).
  virtual absl::Status submit(std::vector<submission> choices) = 0;

  /// Frees the sequence's work everywhere. Updates already under way may still arrive. Harmless once it has finished.
  virtual void cancel(sequence_id id) = 0;

  /// A paused sequence gets no new credit, so its worker sets it aside after a bounded number of tokens.
  virtual void set_paused(sequence_id id, bool paused) = 0;

  /// Why a request for the model with this key would not be served at once.
  virtual absl::Status can_serve(const std::string& model) const = 0;

  /// Runs `task` on the gateway actor, unless that has stopped.
  virtual void at_media_desk(std::function<void(media_desk&)> task) = 0;

  /// The live replicas, with their latest load.
  virtual pb::Topology topology() const = 0;

  virtual gateway_capacity capacity() const = 0;

  /// That of one of the model's workers, or empty.
  virtual pb::KvFormat kv_format(const std::string& /*model*/) const { return {}; }

  /// What the planners have lately decided, the newest first.
  virtual std::vector<planner_note> decisions() const = 0;
};

}  // namespace dynamo
