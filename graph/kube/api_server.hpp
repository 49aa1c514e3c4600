#pragma once

#include <chrono>
#include <string>

#include "base/json.hpp"
#include "graph/discovery/store_connection.hpp"
#include "graph/kube/pod.hpp"

namespace dynamo::kube {

/// Kubernetes' API, as a pod's service account. Errors: kNotFound, kPermissionDenied, and kUnavailable for the rest.
class api_server {
public:
  api_server(const pod& self, std::chrono::milliseconds timeout);

  /// "HOST:PORT".
  const std::string& address() const { return address_; }
  store_connection& connection() { return connection_; }

  absl::StatusOr<json> get(const std::string& path);
  absl::StatusOr<json> merge(const std::string& path, const json& patch);

  /// Creates the object or replaces its fields.
  absl::StatusOr<json> apply(const std::string& path, const json& object);

  /// With a `version`, only if the object still has that one.
  absl::Status remove(const std::string& path, const std::string& version = {});

  /// Its events are the connection's lines.
  absl::Status watch(const std::string& path);

private:
  absl::Status complete(web::request& what) const;
  absl::StatusOr<json> send(web::request what);

  std::string address_;
  std::filesystem::path token_file_;
  store_connection connection_;
};

}  // namespace dynamo::kube
