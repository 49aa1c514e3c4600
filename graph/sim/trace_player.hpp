#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "graph/sim/simulator.hpp"
#include "graph/sim/virtual_cluster.hpp"

namespace dynamo::sim {

/// Where the requests for one of a trace's models go.
struct destination {
  std::string model;                      ///< By key.
  const worker_timing* timing = nullptr;  ///< Of the workers that set its unloaded prefill time.
  const worker_timing* tower = nullptr;   ///< Of those that encode its images.
};

/// The clients: it sends a trace's requests to the gateways in turn, and keeps what became of each in `result`.
class trace_player {
public:
  /// `destinations` goes by `trace_request::model`. All the references must outlive it.
  trace_player(const trace& load, std::vector<destination> destinations, const run_options& options,
               virtual_clock& clock, const virtual_cluster& cluster, run_result& result);

  void start();

  /// Every request has ended, or the rest cannot matter.
  bool is_done() const { return ended_ == total_ || result_.was_stopped; }

  /// Requests are open, and none has had news for longer than any timeout.
  bool is_stuck() const;

  /// Fails once the open requests' prompts would take too much memory.
  absl::Status check_memory() const;

  /// Fails what is still open, and lists the errors.
  void finish();

private:
  struct error_count {
    std::string example;
    std::uint32_t requests = 0;
  };

  void await_arrival(std::uint32_t copy, std::size_t first, std::size_t sent);
  void serve_next_client();
  void arrive(std::size_t index, std::uint32_t copy);
  void submit(std::size_t number, std::size_t index, std::uint32_t copy);
  void on_update(std::size_t number, const pb::SequenceUpdate& update);
  void conclude(request_outcome& outcome, const absl::Status& status);
  void note_miss(const request_outcome& outcome);

  const trace& load_;
  std::vector<destination> destinations_;
  const run_options& options_;
  virtual_clock& clock_;
  const virtual_cluster& cluster_;
  run_result& result_;
  std::size_t total_;
  std::size_t ended_ = 0;
  std::size_t misses_ = 0;
  std::uint64_t open_tokens_ = 0;
  time_point last_news_;
  std::shared_ptr<const std::string> no_file_ = std::make_shared<std::string>();  // No simulated tower reads one.
  std::map<std::string, error_count> errors_;                                     // By the message without its numbers.
};

}  // namespace dynamo::sim
