#include "actors/router/job_queue.hpp"

#include <array>
#include <random>

#include "support/environment.hpp"

namespace dynamo::test {

using namespace std::chrono_literals;

namespace {

using id_list = std::vector<sequence_id>;

pb::Job job_of(sequence_id id, double priority = 0, std::uint32_t strict_priority = 0) {
  pb::Job job;
  job.mutable_sequence()->set_id(id);
  job.mutable_sequence()->mutable_hints()->set_priority(priority);
  job.mutable_sequence()->mutable_hints()->set_strict_priority(strict_priority);
  return job;
}

/// With room for so many, in their turn.
id_list take(job_queue& queue, std::size_t room, time_point now = {}) {
  id_list taken;
  queue.serve(now, [&](job_queue::entry& each, std::uint64_t passed) {
    if (passed != 0 || taken.size() == room)
      return false;
    taken.push_back(each.job.sequence().id());
    return true;
  });
  return taken;
}

}  // namespace

TEST_CASE("the queue serves resumed jobs, then by strict priority, by priority and by age, across its lanes") {
  job_queue queue;
  queue.push(job_of(1, -1), {});
  queue.push(job_of(2), {});
  auto pinned = job_of(3, 9);
  pinned.mutable_sequence()->set_pinned_decode_worker(7);
  queue.push(pinned, {});
  queue.push(job_of(4, -5, 1), {});
  queue.push(job_of(5), {});
  auto resumed = job_of(6, -9);
  resumed.set_resumed(true);
  queue.push(resumed, {});
  CHECK_FALSE(queue.push(job_of(5, 99), {}));
  CHECK(take(queue, 9) == id_list{6, 4, 3, 2, 5, 1});
  CHECK(queue.size() == 0);
}

TEST_CASE("tenants are served by their shares, however much each has waiting") {
  job_queue queue;
  const auto push = [&](std::uint64_t tenant, double share, sequence_id count) {
    for (sequence_id i = 0; i < count; ++i) {
      auto job = job_of((1000 * tenant) + i);
      job.mutable_sequence()->mutable_hints()->set_tenant(tenant);
      job.mutable_sequence()->mutable_hints()->set_share(share);
      queue.push(job, {});
    }
  };
  push(1, 1, 500);
  take(queue, 100);
  auto urgent = job_of(1999, 5);
  urgent.mutable_sequence()->mutable_hints()->set_tenant(1);
  queue.push(urgent, {});
  CHECK(take(queue, 1) == id_list{1999});
  push(2, 1, 40);
  push(3, 2, 40);
  std::array<int, 4> served{};
  for (const auto id : take(queue, 39))
    ++served.at(id / 1000);
  CHECK(served == std::array{0, 10, 10, 19});
  CHECK(take(queue, 1000).back() == 1499);
}

TEST_CASE("the oldest job has every fifth turn once it has waited long, and urgent ones are still offered") {
  job_queue queue;
  for (sequence_id id = 1; id <= 20; ++id)
    queue.push(job_of(id, id <= 3 ? 0 : 1), {});
  CHECK(take(queue, 6) == id_list{4, 5, 6, 7, 8, 9});
  const auto late = time_point{} + turn_keeper::patience;
  CHECK(take(queue, 10, late) == id_list{1, 10, 11, 12, 13, 2, 14, 15, 16, 17});
  std::vector<std::pair<sequence_id, std::uint64_t>> offers;
  queue.serve(late, [&](job_queue::entry& each, std::uint64_t passed) {
    offers.emplace_back(each.job.sequence().id(), passed);
    return false;
  });
  CHECK(offers == decltype(offers){{3, 0}, {18, 3}});
}

TEST_CASE("the first to be refused is the newest of the least urgent that has not been admitted") {
  job_queue queue;
  auto admitted = job_of(1, -9);
  admitted.set_admitted(true);
  queue.push(admitted, {});
  for (const auto& job : {job_of(2), job_of(3), job_of(4, 1)})
    queue.push(job, {});
  id_list refused;
  while (const auto* last = queue.first_to_refuse())
    queue.erase(refused.emplace_back(last->job.sequence().id()));
  CHECK(refused == id_list{3, 2, 4});
}

TEST_CASE("nobody starves in the queue, whatever urgent jobs come to whichever lanes") {
  for (unsigned seed = 0; seed < 20; ++seed) {
    CAPTURE(seed);
    std::mt19937 random{seed};
    job_queue queue;
    std::map<sequence_id, time_point> waiting;
    time_point now;
    sequence_id last = 0;
    int passes = 0;
    int most_passes = 0;
    for (int round = 0; round < 400; ++round) {
      // More come than go, and with odd seeds each is more urgent than all before it.
      for (auto count = 1 + random() % 2; count > 0; --count) {
        ++last;
        auto job = seed % 2 == 1 ? job_of(last, static_cast<double>(last))
                                 : job_of(last, static_cast<double>(random() % 5), random() % 2);
        job.mutable_sequence()->set_pinned_decode_worker(random() % (1 + seed % 3));
        queue.push(job, now);
        waiting[last] = now;
      }
      now += 1ms * (random() % 200);
      const auto [oldest, arrived] = *waiting.begin();
      const auto taken = take(queue, 1, now);
      REQUIRE(taken.size() == 1);
      REQUIRE(waiting.erase(taken[0]) == 1);
      passes = taken[0] != oldest && now - arrived >= turn_keeper::patience ? passes + 1 : 0;
      most_passes = std::max(most_passes, passes);
      REQUIRE(queue.size() == waiting.size());
    }
    CHECK(most_passes > 0);
    CHECK(most_passes <= turn_keeper::most_passes);
  }
}

}  // namespace dynamo::test
