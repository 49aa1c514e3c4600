#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <set>
#include <string_view>
#include <thread>

#include "base/status.hpp"
#include "base/unique_fd.hpp"
#include "dynamo/dynamo.hpp"
#include "graph/cli/answer.hpp"
#include "graph/cli/options.hpp"
#include "graph/cli/reloader.hpp"

namespace dynamo::cli {

/// What SIGINT does while an answer is being generated.
enum class on_interrupt : std::uint8_t { stop, cancel_answer };

/// A running server and the signals that end it. The first SIGINT or SIGTERM cancels the answers and asks for a stop;
/// the next ends the process. There is one session at a time, and until it has started, these two keep their
/// defaults. SIGHUP is the `reloader`'s.
class session {
public:
  using text_observer = std::function<bool(std::string_view)>;

  /// Throws as `server` does.
  session(const invocation& call, on_interrupt policy);
  session(const session&) = delete;
  session& operator=(const session&) = delete;

  /// Stops the server, letting its HTTP requests drain.
  ~session();

  std::string url() const { return server_.url(); }
  absl::Status can_chat() const;

  /// Runs a request to its end, or until `on_text` returns false. Thread-safe.
  answer ask(const request& what, const text_observer& on_text = {});

  bool stopping() const { return stopping_; }
  void wait_for_stop() const { stopping_.wait(false); }

  /// Readable once a stop is asked for.
  int stop_fd() const { return stop_event_.get(); }

private:
  class cancellable;

  void read_answer(const request& what, const text_observer& on_text, answer& result);
  void watch_signals();
  void handle(int signal);

  reloader reloader_;  // First, so that a SIGHUP during the start is kept for later.
  server server_;
  on_interrupt policy_;
  unique_fd stop_event_;
  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  std::set<generation*> running_;
  std::thread watcher_;
};

}  // namespace dynamo::cli
