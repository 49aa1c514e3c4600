#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>

#include "actors/gateway/access/tenant.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo {

/// A gateway's API keys. It follows their file; if that turns bad, the keys stay as they were. Thread-safe.
class tenant_directory {
public:
  /// Null if the settings name no file and the variable is not set, so that no key is needed.
  static absl::StatusOr<std::shared_ptr<tenant_directory>> open(const pb::AccessSettings& settings);

  /// Null for a key that is not listed.
  std::shared_ptr<tenant> identify(std::string_view key) const;

  void expose(metrics::exposition& out) const;

private:
  absl::Status load();

  std::string file_;
  std::vector<api_key> from_environment_;
  std::shared_ptr<tenant_commons> commons_ = std::make_shared<tenant_commons>();
  mutable std::mutex mutex_;
  std::map<std::string, std::shared_ptr<tenant>> by_name_;
  std::map<std::string, std::shared_ptr<tenant>> by_digest_;  // So the time of a search says nothing of the keys.
  std::jthread watcher_;                                      // Last, so that it ends first.
};

}  // namespace dynamo
