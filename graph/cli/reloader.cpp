#include "graph/cli/reloader.hpp"

#include <semaphore.h>
#include <spdlog/spdlog.h>

#include <cerrno>
#include <csignal>
#include <utility>

#include "base/log.hpp"
#include "graph/api/access.hpp"

namespace dynamo::cli {
namespace {

/// Never destroyed, as a handler may run at any time.
sem_t hangups;

void count_hangup(int /*signal*/) {
  const int saved = errno;
  ::sem_post(&hangups);
  errno = saved;
}

void await_hangups() {
  while (::sem_wait(&hangups) != 0) {
  }
  while (::sem_trywait(&hangups) == 0) {
  }
}

}  // namespace

reloader::reloader(file_reader read) : read_{std::move(read)} {
  if (!read_)
    return;
  ::sem_init(&hangups, 0, 0);
  earlier_handler_ = std::signal(SIGHUP, count_hangup);
}

reloader::~reloader() {
  if (read_)
    std::signal(SIGHUP, earlier_handler_);
}

void reloader::start(server& running) {
  if (!read_)
    return;
  thread_ = std::thread{[this, &running] {
    for (await_hangups(); !finished_; await_hangups())
      reload(running);
  }};
}

void reloader::finish() {
  if (!thread_.joinable())
    return;
  finished_ = true;
  ::sem_post(&hangups);
  thread_.join();
}

void reloader::reload(server& running) const {
  spdlog::info("SIGHUP: reading the graph file again");
  try {
    auto written = read_();
    if (!written.ok())
      throw error{error_kind::bad_graph, message_of(written.status())};
    running.reload(api_access::make_graph(*std::move(written)));
    spdlog::info("the graph is reloaded");
  } catch (const std::exception& failure) {
    log_event(spdlog::level::err, "the reload failed, and the graph stays as it was", {{"cause", failure.what()}});
  }
}

}  // namespace dynamo::cli
