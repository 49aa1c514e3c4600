#pragma once

#include <initializer_list>
#include <map>
#include <optional>
#include <vector>

#include "actors/load_reporter.hpp"
#include "actors/node.hpp"

namespace dynamo {

/// Knows whom a worker answers to for each of its sequences, and gathers what it has to tell them into one message
/// each.
class job_book {
public:
  explicit job_book(node_context& context) : context_{context}, gateways_{context} {}

  void on_topology() { gateways_.on_topology(); }

  /// False if the sequence is here already.
  bool open(const pb::Job& job);

  /// The scheduler has the sequence, so the router need count it no more.
  void note_arrival(sequence_id id);

  /// For the sequence's gateway. One that finishes the sequence closes it.
  void add_update(pb::SequenceUpdate update);

  void fail(sequence_id id, const absl::Status& cause);

  /// The sequence has ended. An unknown id is ignored.
  void close(sequence_id id);

  /// The sequence lives on at its decode worker.
  void hand_over(sequence_id id);

  /// The sequence is not here, or cannot go on for want of a link. Its router has it sent again, around `avoid`.
  void report_missing(replica_id router, sequence_id id, std::initializer_list<replica_id> avoid);
  void give_back(sequence_id id, std::initializer_list<replica_id> avoid);

  bool empty() const { return jobs_.empty(); }
  bool has(sequence_id id) const { return jobs_.contains(id); }

  /// Whether the sequence should leave this draining worker for a pool of that many tokens.
  bool may_move(sequence_id id, std::int64_t pool_tokens) const;

  /// The sequences to be generated here whose gateway has left the graph.
  std::vector<sequence_id> orphans() const;

  /// What has gathered for each router.
  std::map<replica_id, pb::WorkerStatus> take_statuses();

  /// Sends what has gathered for the gateways, with `load`, to which it adds the counts kept here.
  void flush(pb::Load& load);

private:
  struct account {
    replica_id gateway = 0;
    replica_id router = 0;
    bool generates = false;
    bool idle = false;
    time_point stays_until;  // Later than `opened` if the router knew of no better worker than this draining one.
    std::int64_t max_length = 0;
    int output_tokens = 0;
    time_point opened;
    std::optional<pb::Routing> routing;  // Until it goes out with the first token.
  };

  /// Closes the account, and returns the status for its router. Null for an unknown id.
  pb::WorkerStatus* settle(sequence_id id);

  node_context& context_;
  load_reporter gateways_;
  std::map<sequence_id, account> jobs_;
  std::map<replica_id, pb::Report> reports_;
  std::map<replica_id, pb::WorkerStatus> statuses_;
  pb::Load counts_;
};

}  // namespace dynamo
