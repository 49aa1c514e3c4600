#pragma once

#include <filesystem>
#include <functional>
#include <thread>
#include <vector>

namespace dynamo {

/// Calls `on_change`, on a thread of its own, once some of the files have changed and then stayed the same for a
/// moment. It follows links, which is how Kubernetes replaces a secret. Make it before the files are first read.
[[nodiscard]] std::jthread watch_files(std::vector<std::filesystem::path> paths, std::function<void()> on_change);

}  // namespace dynamo
