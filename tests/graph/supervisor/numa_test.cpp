#include <sched.h>

#include <thread>

#include "graph/supervisor/machine.hpp"
#include "graph/supervisor/reconciler_rig.hpp"

namespace dynamo::test {

TEST_CASE("replicas with 'topology: numa' are spread over the NUMA nodes, and share their cores") {
  host_cores host{.cores = {{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}}};
  host.numa.nodes.resize(2);
  for (int cpu = 0; cpu < 8; ++cpu) {
    host.numa.nodes[cpu / 4].set_number(cpu / 4);
    host.numa.nodes[cpu / 4].add_cpus(cpu);
  }
  reconciler subject{host, [last = replica_id{0}]() mutable { return ++last; }};
  const auto description = graph{}
                               .model("a/model")
                               .node("gateway", "gateway")
                               .node("router", "router")
                               .node("decode", "decode", {{"replicas", "4"}, {"topology", "numa"}})
                               .edge("gateway -> router -> decode");
  REQUIRE(subject.begin_trial(plan_of(description)).ok());
  std::multiset<std::uint32_t> homes;
  for (const auto& order : subject.step(time_point{std::chrono::hours{1}}).launch) {
    REQUIRE(order.has_numa() == (order.node().role() == pb::DECODE));
    if (order.has_numa()) {
      homes.insert(order.numa().number());
      CHECK(order.threads() == 2);
    }
  }
  CHECK(homes == std::multiset<std::uint32_t>{0, 0, 1, 1});
}

TEST_CASE("a NUMA node is read from the kernel's files, and a thread is bound to its processors") {
  const int cpu = ::sched_getcpu();
  const scratch_folder root;
  std::filesystem::create_directories(root.path() / "sys/devices/system/node/node0");
  root.write("sys/devices/system/node/node0/cpulist", fmt::format("{0}-{0},100000\n", cpu));
  const auto layout = numa_layout::detect(root.path());
  REQUIRE(layout.nodes.size() == 1);
  pb::Launch launch;
  *launch.mutable_numa() = layout.nodes.front();
  cpu_set_t allowed{};
  std::thread{[&] {
    bind_to_numa_node(launch);
    ::sched_getaffinity(0, sizeof allowed, &allowed);
  }}.join();
  CHECK(CPU_COUNT(&allowed) == 1);
  CHECK(CPU_ISSET(cpu, &allowed));
}

}  // namespace dynamo::test
