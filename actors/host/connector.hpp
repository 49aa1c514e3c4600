#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "actors/host/greeting.hpp"
#include "actors/host/link_table.hpp"
#include "actors/host/wire.hpp"
#include "base/unique_fd.hpp"

namespace dynamo::host {

/// A socket on which hellos have passed, and nothing else.
struct connection {
  unique_fd socket;
  std::unique_ptr<wire> bytes;
  pb::Hello theirs;
  bool dialled = false;
};

/// Accepts and dials connections and takes them through TLS and the hellos, all at once on one thread, so that a silent
/// peer holds up no other. Thread-safe.
class connector {
public:
  /// These run on its thread.
  struct hooks {
    std::function<absl::StatusOr<std::unique_ptr<wire>>(int socket, bool accepted)> make_wire;
    std::function<void(connection)> greeted;
    std::function<void(link_id, std::string cause)> dial_failed;
  };

  connector(process_id self, hooks owner);
  connector(const connector&) = delete;
  connector& operator=(const connector&) = delete;
  ~connector() { stop(); }

  /// Takes a free port on `host`, and returns the address in numbers. Call it until it succeeds, and no more.
  absl::StatusOr<endpoint> listen(const std::string& host);

  /// What our hellos say that we run.
  void set_nodes(const std::vector<std::string>& names);

  void dial(dial_order order);

  /// Closes the port and every connection in progress. No hook runs after it. For the owner's thread.
  void stop();

private:
  struct attempt {
    unique_fd socket;
    link_id dialled = 0;  // 0 if it was accepted.
    std::string from;     // If it was accepted: the address, with no port.
    time_point deadline;
    greeting hellos;
    std::unique_ptr<wire> bytes;  // Once it is connected.
  };

  void run();
  void start_dial(const dial_order& order, pb::Hello ours);
  void accept_all(int listener, const pb::Hello& ours);

  /// True once it has been handed to the owner.
  absl::StatusOr<bool> advance(attempt& pending);

  void log_refusal(const std::string& from, const absl::Status& cause);
  void wake() const;

  const hooks owner_;
  const unique_fd wake_;

  std::mutex mutex_;
  pb::Hello hello_;
  unique_fd listener_;
  std::vector<dial_order> orders_;
  bool stopping_ = false;

  // These three belong to the thread.
  std::list<attempt> attempts_;
  time_point accept_again_;
  std::map<std::string, time_point> warned_of_;
  std::thread thread_;
};

}  // namespace dynamo::host
