#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>

#include "actors/gateway/scaler.hpp"
#include "graph/kube/api_server.hpp"

namespace dynamo::kube {

/// Reads and sets the replica counts that Kubernetes owns, on a thread of its own. Thread-safe, and no method waits.
class workload_counts {
public:
  /// `on_poll` runs on that thread.
  workload_counts(pod self, std::function<void()> on_poll);
  workload_counts(const workload_counts&) = delete;
  workload_counts& operator=(const workload_counts&) = delete;
  ~workload_counts();

  void set_graph(std::span<const pb::NodeSpec> nodes);

  /// As last read, or as about to be set. A node is absent until its count has been read.
  replica_counts counts() const;

  /// Nothing if Kubernetes does not own the node's count. Fails if the last look at its workload did.
  std::optional<absl::Status> scale(const std::string& node, std::uint32_t replicas);

private:
  struct entry {
    workload object;
    std::optional<std::uint32_t> count;
    std::optional<std::uint32_t> wanted;
    absl::Status trouble = absl::UnavailableError("it has not been read yet");
  };

  void run();
  void visit(const std::string& node, const entry& before);

  const pod self_;
  const std::function<void()> on_poll_;
  api_server api_;
  mutable std::mutex mutex_;
  std::map<std::string, entry> nodes_;
  std::thread thread_;
};

}  // namespace dynamo::kube
