#pragma once

#include <sys/types.h>

#include <functional>
#include <memory>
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

/// Messages on a stream socket, each after its length. Both return false once the other end is gone.
bool write_frame(int socket, const google::protobuf::MessageLite& message);
bool read_frame(int socket, google::protobuf::MessageLite& message);

/// This same program, started again to run one replica. The kernel kills it when the thread that started it ends.
class child_process {
public:
  /// `on_event` runs on a thread of this object's. Its last call is a `failed` that says how the process ended.
  static absl::StatusOr<std::unique_ptr<child_process>> start(const pb::Launch& launch,
                                                              std::function<void(pb::ToSupervisor)> on_event);

  child_process(pid_t pid, unique_fd channel, std::function<void(pb::ToSupervisor)> on_event);
  child_process(const child_process&) = delete;
  child_process& operator=(const child_process&) = delete;

  /// Kills the process if it still runs, and reaps it.
  ~child_process();

  /// A child that has stopped reading for so long that this would block is killed.
  void send(const pb::ToChild& message);

  void ask_to_exit();
  void await_exit(time_point deadline);

private:
  pid_t pid_;  // Not reaped before the destructor, so it cannot come to name another process.
  unique_fd channel_;
  std::thread reader_;
};

}  // namespace dynamo
