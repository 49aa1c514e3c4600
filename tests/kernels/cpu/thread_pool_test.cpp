#include "kernels/cpu/thread_pool.hpp"

#include <sched.h>

#include <algorithm>
#include <array>
#include <latch>

#include "support/environment.hpp"

namespace dynamo::test {

TEST_CASE("each task of each loop runs once, and a thread's number is its own") {
  for (const bool may_spin : {true, false}) {
    for (const int threads : {1, 2, 5}) {
      cpu::thread_pool pool{threads, {}, may_spin};
      std::vector<int> tasks_by_thread(threads);
      int wrong_loops = 0;
      int all_tasks = 0;
      for (int loop = 0; loop < 2000; ++loop) {
        std::vector<int> runs(loop % 23);
        pool.run(loop % 23, [&](int task, int thread) {
          ++runs[task];
          ++tasks_by_thread.at(thread);
        });
        wrong_loops += std::ranges::count(runs, 1) != std::ssize(runs);
        all_tasks += loop % 23;
      }
      for (const int count : tasks_by_thread)
        all_tasks -= count;
      CHECK(wrong_loops == 0);
      CHECK(all_tasks == 0);
    }
  }
}

TEST_CASE("the share of a thread that is held up is taken by the others") {
  constexpr int tasks = 40;
  for (const int stuck_task : {0, tasks / 2}) {  // The first of the caller's share, and of the helper's.
    cpu::thread_pool pool{2, {}, false};
    std::latch others{tasks - 1};
    pool.run(tasks, [&](int task, int /*thread*/) { task == stuck_task ? others.wait() : others.count_down(); });
    CHECK(others.try_wait());
  }
}

TEST_CASE("helpers stay on their cores") {
  const int core = ::sched_getcpu();
  cpu::thread_pool pool{2, {core}, false};
  std::latch both{2};
  std::array<cpu_set_t, 2> allowed{};
  pool.run(2, [&](int /*task*/, int thread) {
    ::sched_getaffinity(0, sizeof(cpu_set_t), &allowed.at(thread));
    both.arrive_and_wait();
  });
  CHECK(CPU_COUNT(&allowed[1]) == 1);
  CHECK(CPU_ISSET(core, &allowed[1]));
}

}  // namespace dynamo::test
