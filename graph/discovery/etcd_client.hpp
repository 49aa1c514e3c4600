#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/json.hpp"
#include "base/status.hpp"
#include "graph/discovery/etcd_connection.hpp"

namespace dynamo {

/// Counts the changes to all of an etcd's keys.
using etcd_revision = std::int64_t;

struct etcd_entry {
  std::string key;
  std::optional<std::string> value;  ///< Nothing for a deletion.
  etcd_revision changed_at = 0;
};

struct etcd_listing {
  etcd_revision revision = 0;
  std::size_t count = 0;  ///< Of all the keys under the prefix.
  std::vector<etcd_entry> entries;
};

/// The calls of etcd's v3 API that discovery needs, to one endpoint.
class etcd_client {
public:
  /// `origin` is "http://HOST:PORT" or "https://HOST:PORT".
  etcd_client(etcd_connection& connection, std::string origin) : connection_{connection}, origin_{std::move(origin)} {}
  etcd_client(const etcd_client&) = delete;
  etcd_client& operator=(const etcd_client&) = delete;
  ~etcd_client() { connection_.close_stream(); }

  absl::Status grant(std::uint64_t lease, std::chrono::seconds time_to_live);
  absl::Status revoke(std::uint64_t lease);

  /// Gives the current revision, or kNotFound if there is no such lease.
  absl::StatusOr<etcd_revision> keep_alive(std::uint64_t lease);

  absl::StatusOr<etcd_revision> put(const std::string& key, const std::string& value, std::uint64_t lease);
  absl::StatusOr<etcd_listing> list(const std::string& prefix);

  /// A listing with only the key that changed last.
  absl::StatusOr<etcd_listing> summarise(const std::string& prefix);

  void watch(const std::string& prefix, etcd_revision first);

  /// The changes that have arrived, in order. It does not wait, and fails once the watch is cut or cancelled.
  absl::StatusOr<std::vector<etcd_entry>> take_changes();

private:
  absl::StatusOr<json> call(const char* path, const json& request);
  absl::StatusOr<etcd_listing> range(const json& request);

  etcd_connection& connection_;
  std::string origin_;
};

}  // namespace dynamo
