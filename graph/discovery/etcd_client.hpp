#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/json.hpp"
#include "base/status.hpp"
#include "graph/discovery/host_table.hpp"
#include "graph/discovery/store_connection.hpp"

namespace dynamo {

/// For https to an etcd that has the graph's certificates. `folder` may be empty.
web::tls_files etcd_tls(const std::string& folder);

/// The calls of etcd's v3 API that discovery needs, to one endpoint.
class etcd_client {
public:
  /// `origin` is "http://HOST:PORT" or "https://HOST:PORT".
  etcd_client(store_connection& connection, std::string origin) : connection_{connection}, origin_{std::move(origin)} {}
  etcd_client(const etcd_client&) = delete;
  etcd_client& operator=(const etcd_client&) = delete;
  ~etcd_client() { connection_.close_stream(); }

  absl::Status grant(std::uint64_t lease, std::chrono::seconds time_to_live);
  absl::Status revoke(std::uint64_t lease);

  /// Gives the current revision, or kNotFound if there is no such lease.
  absl::StatusOr<store_revision> keep_alive(std::uint64_t lease);

  absl::StatusOr<store_revision> put(const std::string& key, const std::string& value, std::uint64_t lease);
  absl::StatusOr<record_listing> list(const std::string& prefix);

  /// A listing with only the key that changed last.
  absl::StatusOr<record_listing> summarise(const std::string& prefix);

  void watch(const std::string& prefix, store_revision first);

  /// The changes that have arrived, in order. It does not wait, and fails once the watch is cut or cancelled.
  absl::StatusOr<std::vector<stored_record>> take_changes();

private:
  absl::StatusOr<json> call(const char* path, const json& request);
  absl::StatusOr<record_listing> range(const json& request);

  store_connection& connection_;
  std::string origin_;
};

}  // namespace dynamo
