#pragma once

#include <map>
#include <string>
#include <vector>

#include "actors/node.hpp"

namespace dynamo {

/// Knows whom a worker answers to for each of its sequences, and gathers what it has to tell them into one message
/// each.
class job_book {
public:
  explicit job_book(node_context& context) : context_{context} {}

  /// False if the sequence is here already.
  bool open(const pb::Job& job);

  /// For the sequence's gateway. One that finishes the sequence closes it.
  void add_update(pb::SequenceUpdate update);

  void fail(sequence_id id, const absl::Status& cause);

  /// The sequence has ended. An unknown id is ignored.
  void close(sequence_id id);

  /// The sequence lives on at its decode worker.
  void hand_over(sequence_id id);

  /// Tells `router` if the sequence is not here.
  void answer_inquiry(replica_id router, sequence_id id);

  /// The sequences whose gateway has left the graph.
  std::vector<sequence_id> orphans() const;

  /// Sends what has gathered. Gateways hear of `load` with their updates, or whenever it has changed.
  void flush(pb::Load load);

private:
  struct owners {
    replica_id gateway = 0;
    replica_id router = 0;
  };

  node_context& context_;
  std::map<sequence_id, owners> jobs_;
  std::map<replica_id, pb::Report> reports_;
  std::map<replica_id, pb::Released> releases_;
  std::string reported_load_;
};

}  // namespace dynamo
