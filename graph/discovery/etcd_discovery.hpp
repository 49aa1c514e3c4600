#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "graph/discovery/discovery.hpp"
#include "graph/discovery/etcd_client.hpp"
#include "graph/discovery/etcd_url.hpp"
#include "graph/discovery/host_table.hpp"

namespace dynamo {

struct discovery_timing {
  std::chrono::seconds lease{10};
  std::chrono::milliseconds beat{2000};     ///< Between renewals of the lease, each with a check of the watch.
  std::chrono::milliseconds timeout{3000};  ///< For each call.
  std::chrono::milliseconds retry{500};     ///< Before a session that follows another, or a round of failures.
  std::chrono::milliseconds grace{8000};    ///< For the other hosts to announce what etcd has lost.
  std::chrono::milliseconds spacing{20};    ///< Between writes of our record.
  std::chrono::milliseconds farewell{500};  ///< For giving up the lease.
};

/// Works in sessions: secure the lease, list, watch from there, announce. Whatever goes wrong ends the session, and the
/// next one starts from a full listing at the next endpoint, so there is one way to recover from everything.
class etcd_discovery final : public discovery {
public:
  etcd_discovery(etcd_url url, std::string certificates, listener on_change, const discovery_timing& timing = {});
  ~etcd_discovery() override;

  void announce(const pb::Host& record) override;
  bool is_listed() const override { return std::chrono::steady_clock::now() < listed_until_.load(); }

private:
  void run();
  std::string origin() const;
  absl::Status begin(etcd_client& etcd);
  absl::Status follow(etcd_client& etcd);
  absl::Status beat(etcd_client& etcd);
  absl::Status write_record(etcd_client& etcd);
  bool must_write();

  const etcd_url url_;
  const std::string certificates_;
  const listener on_change_;
  const discovery_timing timing_;
  const std::uint64_t id_ = random_id();  // Also the lease's.
  const std::string prefix_;
  const std::string key_;
  store_connection connection_;
  std::atomic<time_point> listed_until_{time_point::min()};

  std::mutex mutex_;  // Guards the next two.
  std::optional<std::string> record_;
  bool is_record_new_ = false;

  // The thread's own.
  host_table table_;
  std::size_t endpoint_ = 0;
  bool may_have_lease_ = false;
  bool may_have_lost_records_ = false;
  bool is_record_stale_ = false;  // In etcd.
  store_revision written_at_ = 0;
  store_revision awaited_ = 0;  // What the watch must have reached by the next beat.

  std::thread thread_;
};

}  // namespace dynamo
