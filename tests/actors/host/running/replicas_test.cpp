#include <malloc.h>

#include <filesystem>
#include <latch>
#include <stdexcept>

#include "actors/host/running/test_process.hpp"
#include "support/captured_log.hpp"

namespace dynamo::test {
namespace {

using namespace std::chrono_literals;

struct footprint {
  static std::ptrdiff_t entries(const char* folder) {
    return std::distance(std::filesystem::directory_iterator{folder}, {});
  }

  std::ptrdiff_t threads = entries("/proc/self/task");
  std::ptrdiff_t descriptors = entries("/proc/self/fd");
  std::size_t heap = ::mallinfo2().uordblks;  // 0 under AddressSanitizer, which looks for leaks itself.
};

}  // namespace

TEST_CASE("a replica is a member from its listing until it is stopped or dropped") {
  test_process process;
  const auto first = process.start(1);
  process.list();
  const auto second = process.start(2);
  const auto third = process.start(3);
  first->send(2, 1, 1);
  process.settle();
  CHECK(first->story(2).empty());
  CHECK(second->members().proto().version() == 0);

  process.list();
  REQUIRE(second->comes_to(1, "+"));
  second->send(1, 1, 1000);
  process.host->stop(2);
  CHECK(first->comes_to(2, "+[1..1000]-"));

  third->send(1, 1, 1000);
  process.entry.mutable_replicas()->RemoveLast();
  process.list();
  CHECK(first->comes_to(3, "+[1..1000]-"));
  CHECK(first->story(2) == "+[1..1000]-");
  CHECK(eventually([&] { return second->destroyed && third->destroyed; }));
}

TEST_CASE("a thousand replicas share one topology, and each hears from a sender that had it sooner") {
  test_process process;
  constexpr replica_id last = 1000;
  std::vector<std::shared_ptr<witness>> crowd;
  for (replica_id id = 1; id <= last; ++id)
    crowd.push_back(process.start(id));
  crowd[0]->on_topology = [](node_context& context) {
    for (auto to = last; to > 1; --to)
      send_number(context, to, 7);
  };
  process.list();
  for (replica_id id = 2; id <= last; ++id) {
    REQUIRE(crowd[id - 1]->comes_to(1, "+[7..7]"));
    CHECK(&crowd[id - 1]->members().proto() == &crowd[0]->members().proto());
  }
}

TEST_CASE("reports reach the supervisor, and a node that throws is called no more") {
  test_process process;
  const auto seen = process.start(1);
  seen->run([](node_context& context) {
    context.report_ready();
    context.post_after(1ms, [&context] {
      context.report_drained();
      context.post([&context] { context.report_ready(); });
      throw std::runtime_error{"a bug"};
    });
  });
  REQUIRE(eventually([&] { return seen->events().size() >= 3; }));
  process.settle();
  const auto events = seen->events();
  REQUIRE(events.size() == 3);
  CHECK(events[0].ready());
  CHECK(events[1].drained());
  CHECK(events[2].failed().message() == "a bug");
}

TEST_CASE("a node that cannot be made is an error, and its tasks never run") {
  const test_process process;
  bool ran = false;
  const auto make = [&](const std::shared_ptr<node_context>& context) -> absl::StatusOr<any_node> {
    context->post([&ran, context] { ran = true; });
    return invalid("no such model");
  };
  CHECK(fails_with(process.host->start(1, make, {}), "no such model"));
  process.settle();
  CHECK_FALSE(ran);
}

TEST_CASE("a probe waits for a busy actor") {
  std::latch busy{1};
  std::atomic<bool> answered = false;
  test_process process;
  process.start(1)->run([&](node_context&) { busy.wait(); });
  process.host->probe([&] { answered = true; });
  const auto later = process.start(2);
  process.list();
  CHECK(later->comes_to(1, "+"));
  CHECK_FALSE(answered.load());
  busy.count_down();
  CHECK(eventually([&] { return answered.load(); }));
}

TEST_CASE("replicas that hang leave all the same, and are abandoned at the end") {
  const captured_log log;
  const auto hang = std::make_shared<std::latch>(1);
  test_process process;
  const auto healthy = process.start(1);
  const auto in_handler = process.start(2);
  const auto in_destructor = process.start(3);
  in_destructor->on_destroy = [hang] { hang->wait(); };
  process.list();
  process.settle();
  in_handler->run([hang](node_context& context) {
    hang->wait();
    context.report_ready();
  });
  process.host->stop(2);
  process.host->stop(3);
  CHECK(healthy->comes_to(2, "+-"));
  CHECK(healthy->comes_to(3, "+-"));
  process.host.reset();
  CHECK(healthy->destroyed.load());
  CHECK(log.lines().size() == 1);

  hang->count_down();
  CHECK(eventually([&] { return in_handler->destroyed && in_destructor->destroyed; }));
  CHECK(in_handler->events().empty());
}

TEST_CASE("threads, descriptors and memory stay flat as replicas and peers come and go") {
  test_process lasting;
  const auto seen = lasting.start(1);
  auto churn = [&, id = replica_id{10}](int rounds) mutable {
    for (int round = 0; round < rounds; ++round) {
      std::promise<void> met;
      test_process peer;
      const auto local = ++id;
      lasting.start(local);
      lasting.list();
      peer.start(++id)->on_topology = [&met, local, done = false](node_context& context) mutable {
        if (context.members().has(local) && !std::exchange(done, true))
          met.set_value();
      };
      peer.list({lasting.entry});
      REQUIRE(met.get_future().wait_for(1min) == std::future_status::ready);
      lasting.host->stop(local);
      lasting.entry.mutable_replicas()->RemoveLast();
    }
    REQUIRE(eventually([&] { return seen->members().proto().replicas_size() == 1; }));
  };
  churn(50);
  const footprint before;
  constexpr int rounds = 300;  // Past 256, where CAF would give a second system the same name.
  churn(rounds);
  footprint after;
  eventually([&] {
    after = {};
    return after.threads <= before.threads && after.descriptors <= before.descriptors &&
           after.heap <= before.heap + 100 * rounds;
  });
  CHECK(after.threads <= before.threads);
  CHECK(after.descriptors <= before.descriptors);
  CHECK(after.heap <= before.heap + 100 * rounds);
}

}  // namespace dynamo::test
