#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "graph/discovery/discovery.hpp"
#include "graph/discovery/host_table.hpp"
#include "graph/kube/api_server.hpp"

namespace dynamo::kube {

/// Keeps each pod's record in a Lease. As with etcd it works in sessions (write, list, watch from there), and whatever
/// goes wrong starts the next. Kubernetes lets no Lease run out, so each pod times the others' on its own clock.
class lease_discovery final : public discovery {
public:
  lease_discovery(pod self, const cluster_options& options, listener on_change);
  ~lease_discovery() override;

  void announce(const pb::Host& record) override;
  bool is_listed() const override { return std::chrono::steady_clock::now() < listed_until_.load(); }
  host_labels labels() const override;

private:
  struct sighting {
    std::string version;
    time_point at;
  };

  void run();
  absl::Status begin();
  absl::Status follow();
  absl::Status read_labels();
  absl::Status write_record();
  absl::Status take_event(const std::string& line);
  stored_record note(const json& lease);
  void drop_lapsed();
  bool is_record_new();

  const pod self_;
  const listener on_change_;
  const std::string leases_;  // Their path.
  const std::string name_;
  api_server api_;
  std::atomic<time_point> listed_until_{time_point::min()};

  mutable std::mutex mutex_;  // Guards the next three.
  std::optional<std::string> record_;
  bool is_record_new_ = false;
  host_labels labels_;

  // The thread's own.
  host_labels label_keys_;  // Those that have yet to be read from the Node.
  host_table table_;
  std::map<std::string, sighting> seen_;
  std::optional<time_point> unechoed_since_;  // Of a write that the watch has not shown.
  time_point renewed_;
  bool may_have_lease_ = false;

  std::thread thread_;
};

}  // namespace dynamo::kube
