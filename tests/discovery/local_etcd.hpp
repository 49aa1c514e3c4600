#pragma once

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

#include "base/json.hpp"
#include "base/unique_fd.hpp"
#include "support/environment.hpp"
#include "support/loopback.hpp"

namespace dynamo::test {

/// Whether etcd is in .cache/bin or on the PATH. Skips if not.
bool has_etcd();

/// A real etcd on loopback, running from the start. With `certificates`, it speaks only mutual TLS.
class local_etcd {
public:
  explicit local_etcd(std::filesystem::path certificates = {});
  local_etcd(const local_etcd&) = delete;
  local_etcd& operator=(const local_etcd&) = delete;
  ~local_etcd() { kill(); }

  void start();
  void kill();

  std::uint16_t port() const { return client_.number; }
  std::filesystem::path data() const { return folder_.path() / "data"; }

  /// Posts to /v3/PATH, and ends the test if that fails.
  json call(const std::string& path, const json& request) const;
  void put(const std::string& key, const std::string& value) const;
  std::int64_t revision() const;

private:
  std::string origin() const;
  absl::StatusOr<json> try_call(const std::string& path, const json& request) const;

  std::filesystem::path certificates_;
  scratch_folder folder_;
  reserved_port client_;
  reserved_port peer_;
  pid_t pid_ = 0;
};

}  // namespace dynamo::test
