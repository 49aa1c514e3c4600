#pragma once

#include <caf/actor_system.hpp>
#include <caf/policy/work_sharing.hpp>
#include <caf/scheduler/coordinator.hpp>
#include <mutex>
#include <utility>

namespace dynamo::host {

/// How CAF runs our actors. Its default policy polls for work, which takes a quarter of a core from the forward pass,
/// and its work sharing wakes a thread for every message. Here the first actor that a handler wakes is left for the
/// handler's own thread, so a request crosses the graph without a hand-off. No handler may wait for another actor.
class relay_policy : public caf::policy::work_sharing {
public:
  /// For an actor in one turn, which bounds the wait of the one that it has woken.
  static constexpr std::size_t most_messages = 8;

  void central_enqueue(auto* coordinator, caf::resumable* job) {
    auto& shared = coordinator->data();
    std::unique_lock lock{shared.lock};
    shared.queue.push_back(job);
    lock.unlock();
    if (!std::exchange(is_free_soon, false))
      shared.cv.notify_one();
  }

  void internal_enqueue(auto* worker, caf::resumable* job) { central_enqueue(worker->parent(), job); }
  void resume_job_later(auto* worker, caf::resumable* job) { central_enqueue(worker->parent(), job); }

  /// A job that is no actor may end the thread.
  void before_resume(auto* /*worker*/, caf::resumable* job) {
    is_free_soon = job->subtype() == caf::resumable::scheduled_actor;
  }

private:
  static inline thread_local bool is_free_soon = false;
};

}  // namespace dynamo::host
