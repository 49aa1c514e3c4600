#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "actors/host/actor_host.hpp"
#include "graph/supervisor/child_process.hpp"
#include "transport/proto/control.pb.h"

namespace dynamo {

/// Starts a graph's replicas as threads or child processes, watches them, and tells each which others are alive.
class supervisor {
public:
  supervisor(pb::GraphSpec graph, const std::string& model_folder, actor_host::node_factory make_gateway);
  supervisor(const supervisor&) = delete;
  supervisor& operator=(const supervisor&) = delete;

  /// Ends every replica.
  ~supervisor();

  /// The number of replicas, once all are ready, or the first failure. Call it once.
  absl::StatusOr<std::uint64_t> await_ready();

private:
  struct replica {
    pb::Launch launch;
    std::optional<pb::Replica> record;  // Once it has started.
    std::unique_ptr<child_process> process;
    pb::Process address;                     // Of its process, if it has its own.
    time_point drained = time_point::max();  // When it is ended, once it drains.
    std::jthread loader;                     // Builds a replica that runs in this process.
  };

  struct event {
    replica_id from = 0;
    pb::ToSupervisor message;
  };

  enum class phase : std::uint8_t { starting, serving, failed };

  void run();
  void launch(replica& added);
  std::optional<event> next_event();
  void handle(const event& news);
  void drain(std::vector<replica>::iterator leaving);
  void lose(std::vector<replica>::iterator lost, const absl::Status& cause);
  void publish();
  void end_replicas();

  const pb::GraphSpec graph_;
  const actor_host::node_factory make_gateway_;
  std::promise<absl::StatusOr<std::uint64_t>> ready_;
  std::future<absl::StatusOr<std::uint64_t>> outcome_ = ready_.get_future();

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<event> events_;
  bool stopping_ = false;

  // The rest belongs to the thread. It starts the children too, since they die with the thread that did.
  std::unique_ptr<actor_host> host_;
  std::vector<replica> replicas_;  // In the order of the graph.
  phase phase_ = phase::starting;
  std::thread thread_;
};

/// Whether any replica of the graph runs in a child process.
bool has_child_processes(const pb::GraphSpec& graph);

}  // namespace dynamo
