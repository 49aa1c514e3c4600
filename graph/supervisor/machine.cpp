#include "graph/supervisor/machine.hpp"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <linux/mempolicy.h>
#include <sched.h>
#include <spdlog/spdlog.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <fstream>
#include <map>
#include <set>

namespace dynamo {
namespace {

namespace fs = std::filesystem;

/// The entries of a folder that are called `stem` and a number.
std::map<std::uint32_t, fs::path> numbered_entries(const fs::path& folder, std::string_view stem) {
  std::map<std::uint32_t, fs::path> found;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator{folder, ignored}) {
    const auto name = entry.path().filename().string();
    if (std::uint32_t number = 0; name.starts_with(stem) && absl::SimpleAtoi(name.substr(stem.size()), &number))
      found[number] = entry.path();
  }
  return found;
}

/// Reads "0-3,8".
void add_allowed_cpus(const fs::path& list, const cpu_set_t& allowed, pb::NumaNode& node) {
  std::ifstream file{list};
  for (int first = 0; file >> first; file.ignore()) {
    int last = first;
    if (file.peek() == '-')
      file.ignore() >> last;
    for (int cpu = first; cpu <= last && cpu < CPU_SETSIZE; ++cpu)
      if (CPU_ISSET(cpu, &allowed))
        node.add_cpus(cpu);
  }
}

/// CUDA numbers GPUs of one kind in the order of their PCI addresses.
std::vector<std::optional<std::uint32_t>> find_gpu_homes(const fs::path& root) {
  std::set<fs::path> addresses;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator{root / "proc/driver/nvidia/gpus", ignored})
    addresses.insert(entry.path().filename());
  // A container may have only some of those that the driver lists.
  const bool is_whole = addresses.size() == numbered_entries(root / "dev", "nvidia").size();
  std::vector<std::optional<std::uint32_t>> homes;
  for (const auto& name : visible_gpus(root)) {
    int home = -1;
    if (std::uint32_t index = 0; is_whole && absl::SimpleAtoi(name, &index) && index < addresses.size())
      if (std::ifstream file{root / "sys/bus/pci/devices" / *std::next(addresses.begin(), index) / "numa_node"};
          !(file >> home))
        home = -1;
    homes.push_back(home < 0 ? std::nullopt : std::optional<std::uint32_t>{home});
  }
  return homes;
}

}  // namespace

std::vector<std::string> visible_gpus(const fs::path& root) {
  if (const char* chosen = std::getenv("CUDA_VISIBLE_DEVICES")) {
    std::vector<std::string> names = absl::StrSplit(chosen, absl::ByAnyChar{", "}, absl::SkipEmpty{});
    // CUDA stops at the first that is no index and no UUID, such as -1.
    const auto is_wrong = [](const std::string& name) {
      std::uint32_t index = 0;
      return !absl::SimpleAtoi(name, &index) && !name.starts_with("GPU-") && !name.starts_with("MIG-");
    };
    names.erase(std::ranges::find_if(names, is_wrong), names.end());
    return names;
  }
  std::vector<std::string> names(numbered_entries(root / "dev", "nvidia").size());
  for (std::size_t index = 0; index < names.size(); ++index)
    names[index] = std::to_string(index);
  return names;
}

numa_layout numa_layout::detect(const fs::path& root) {
  numa_layout layout{.gpu_homes = find_gpu_homes(root)};
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  ::sched_getaffinity(0, sizeof allowed, &allowed);
  for (const auto& [number, folder] : numbered_entries(root / "sys/devices/system/node", "node")) {
    pb::NumaNode node;
    node.set_number(number);
    add_allowed_cpus(folder / "cpulist", allowed, node);
    if (!node.cpus().empty())
      layout.nodes.push_back(std::move(node));
  }
  return layout;
}

void bind_to_numa_node(const pb::Launch& launch) {
  if (!launch.has_numa())
    return;
  const auto number = launch.numa().number();
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  for (const int cpu : launch.numa().cpus())
    CPU_SET(cpu, &cpus);
  constexpr std::size_t word_bits = sizeof(unsigned long) * CHAR_BIT;
  std::vector<unsigned long> mask(number / word_bits + 1);
  mask.back() = 1UL << number % word_bits;
  const int mode = launch.node().packing().is_preference() ? MPOL_PREFERRED : MPOL_BIND;
  // A container's default profile denies the second. Pages then still land where they are first touched.
  if (::sched_setaffinity(0, sizeof cpus, &cpus) != 0 ||
      ::syscall(SYS_set_mempolicy, mode, mask.data(), mask.size() * word_bits + 1) != 0)
    spdlog::warn("{} {}: {}", launch.node().name(), launch.id(),
                 message_of(system_error(fmt::format("cannot be wholly bound to NUMA node {}", number), errno)));
}

}  // namespace dynamo
