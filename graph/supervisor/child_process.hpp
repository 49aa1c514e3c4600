#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <csignal>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>

#include "base/status.hpp"
#include "base/types.hpp"
#include "base/unique_fd.hpp"
#include "transport/proto/control.pb.h"

namespace dynamo {

/// The first argument of a child, and the descriptor on which it finds its supervisor.
inline constexpr std::string_view child_flag = "--dynamo-replica";
inline constexpr int child_channel = 3;

/// A child starts with these blocked, so that none can end it before it has set its handlers.
sigset_t signals_held_for_child();

/// Messages on a stream socket, each after its length. Reading and writing return false once the other end is gone.
std::string to_frame(const google::protobuf::MessageLite& message);
bool write_frame(int socket, std::string_view frame);
bool read_frame(int socket, google::protobuf::MessageLite& message);

/// This same program, started again to run one replica. The kernel kills it when the thread that started it ends.
/// Only `await_exit` and the destructor wait for the process.
class child_process {
public:
  /// Both run on a thread of this object's.
  struct observer {
    std::function<void(pb::ToSupervisor)> on_event;
    std::function<void(absl::Status)> on_exit;  ///< The last call. It says how the process ended.
  };

  static absl::StatusOr<std::unique_ptr<child_process>> start(const pb::Launch& launch, observer watcher);

  child_process(pid_t pid, unique_fd channel) : pid_{pid}, channel_{std::move(channel)} {}
  child_process(const child_process&) = delete;
  child_process& operator=(const child_process&) = delete;

  /// Kills the process if it still runs, and reaps it.
  ~child_process();

  pid_t pid() const { return pid_; }

  /// Replaces one that has not been sent yet.
  void send_directory(std::shared_ptr<const std::string> frame);
  void send(const pb::ToChild& order);
  void ping();

  void ask_to_exit();
  void await_exit(time_point deadline) const;
  void kill() const;

private:
  void write_orders(const std::string& launch);
  void read_events(const observer& watcher) const;

  pid_t pid_;  // Not reaped before the destructor, so it cannot come to name another process.
  unique_fd channel_;

  std::mutex mutex_;
  std::condition_variable wake_;
  std::shared_ptr<const std::string> directory_;
  std::string orders_;  // Frames.
  bool ping_ = false;
  bool closing_ = false;

  std::thread writer_;
  std::thread reader_;
};

}  // namespace dynamo
