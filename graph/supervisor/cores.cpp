#include "graph/supervisor/cores.hpp"

#include <sched.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <numeric>
#include <string>
#include <thread>

namespace dynamo {
namespace {

/// The tightest limit on the way from this process's control group up to the root.
int read_quota() {
  std::int64_t quota = std::numeric_limits<int>::max();
  const auto tighten = [&quota](std::istream& limit, std::istream& period) {
    std::int64_t limit_us = 0;
    std::int64_t period_us = 0;
    if (limit >> limit_us && period >> period_us && limit_us > 0 && period_us > 0)
      quota = std::min(quota, std::max<std::int64_t>(1, limit_us / period_us));
  };
  std::ifstream groups{"/proc/self/cgroup"};
  std::filesystem::path group = "/";
  for (std::string line; std::getline(groups, line);)
    if (line.starts_with("0::/"))
      group = line.substr(3);
  for (;; group = group.parent_path()) {
    std::ifstream version_2{"/sys/fs/cgroup" / group.relative_path() / "cpu.max"};
    tighten(version_2, version_2);
    if (!group.has_relative_path())
      break;
  }
  std::ifstream version_1_limit{"/sys/fs/cgroup/cpu/cpu.cfs_quota_us"};
  std::ifstream version_1_period{"/sys/fs/cgroup/cpu/cpu.cfs_period_us"};
  tighten(version_1_limit, version_1_period);
  return static_cast<int>(quota);
}

}  // namespace

host_cores host_cores::detect() {
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  if (::sched_getaffinity(0, sizeof allowed, &allowed) != 0)
    for (unsigned cpu = 0; cpu < std::clamp<unsigned>(std::thread::hardware_concurrency(), 1, CPU_SETSIZE); ++cpu)
      CPU_SET(cpu, &allowed);
  std::map<int, std::vector<int>> by_first_sibling;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &allowed))
      continue;
    int first = 0;
    std::ifstream siblings{fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu)};
    by_first_sibling[siblings >> first ? first : cpu].push_back(cpu);
  }
  host_cores host{.quota = read_quota(), .numa = numa_layout::detect()};
  for (auto& [first, cpus] : by_first_sibling)
    host.cores.push_back(std::move(cpus));
  return host;
}

std::vector<cpu_share> share_cores(const host_cores& host, std::span<const int> wanted_threads) {
  auto flexible = static_cast<int>(std::ranges::count(wanted_threads, 0));
  const int fixed = std::accumulate(wanted_threads.begin(), wanted_threads.end(), 0);

  // Two threads on one physical core gain little, so hyperthreads count only when there is no other way.
  auto units = host.cores;
  if (fixed + flexible > std::ssize(units)) {
    units.clear();
    for (const auto& core : host.cores)
      for (const int cpu : core)
        units.push_back({cpu});
  }
  const int usable = std::min(static_cast<int>(units.size()), host.quota);
  const bool fits = fixed + flexible <= usable;
  // Under a quota the cores are shared with strangers, and the kernel knows better which are idle.
  const bool pins = fits && usable == std::ssize(units) && wanted_threads.size() > 1;

  std::vector<cpu_share> shares;
  int spare = usable - fixed;
  auto unit = units.begin();
  for (const int wanted : wanted_threads) {
    cpu_share share{.threads = wanted, .may_spin = fits};
    if (wanted == 0) {
      share.threads = std::max(1, spare / flexible--);
      spare -= share.threads;
    }
    for (int thread = 0; pins && thread < share.threads; ++thread, ++unit)
      share.cores.insert(share.cores.end(), unit->begin(), unit->end());
    shares.push_back(std::move(share));
  }
  return shares;
}

}  // namespace dynamo
