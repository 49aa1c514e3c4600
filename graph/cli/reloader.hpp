#pragma once

#include <atomic>
#include <functional>
#include <thread>

#include "base/status.hpp"
#include "dynamo/dynamo.hpp"
#include "graph/file/description.hpp"

namespace dynamo::cli {

/// Reloads a server's graph file on SIGHUP, on a thread of its own, and logs the outcome. Signals that come before
/// `start`, or during a reload, make one reload afterwards. There is one at a time.
class reloader {
public:
  using file_reader = std::function<absl::StatusOr<graph_file::description>()>;

  /// With no reader, SIGHUP is left as it is.
  explicit reloader(file_reader read);
  reloader(const reloader&) = delete;
  reloader& operator=(const reloader&) = delete;
  ~reloader();

  void start(server& running);

  /// Call it between stopping the server, which cuts a reload short, and destroying it.
  void finish();

private:
  void reload(server& running) const;

  file_reader read_;
  void (*earlier_handler_)(int) = nullptr;
  std::atomic<bool> finished_ = false;
  std::thread thread_;
};

}  // namespace dynamo::cli
