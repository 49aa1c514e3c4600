#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "graph/kube/names.hpp"

namespace dynamo::kube {

/// What a pod's environment tells it.
struct pod {
  installation graph;
  std::string api_host;
  std::uint16_t api_port = 0;
  std::filesystem::path account;  ///< The folder with `token` and `ca.crt`.
  std::string name_space;
  std::string name;  ///< These three may be empty.
  std::string uid;
  std::string node;
};

/// `discovery` is kubernetes://NAME or grove://NAME. Errors are kInvalidArgument.
absl::StatusOr<pod> read_pod(const std::string& discovery);

}  // namespace dynamo::kube
