// What each replica gets of the host: cores, GPUs, a NUMA node, one of its node's URLs.
#include <spdlog/spdlog.h>

#include <algorithm>
#include <set>
#include <utility>

#include "graph/supervisor/gpus.hpp"
#include "graph/supervisor/reconciler.hpp"

namespace dynamo {

std::vector<int> reconciler::count_gpu_users() const {
  std::vector<int> users(gpus_);
  for (const auto& [name, each] : nodes_)
    for (const auto& spot : each.slots)
      for (const int gpu : spot.gpus)
        ++users[gpu];
  return users;
}

/// Those that name their GPUs come first, and then those that need the most.
void reconciler::give_out_gpus() {
  std::vector<slot*> lacking;
  for (auto& [name, each] : nodes_)
    for (auto& spot : each.slots)
      if (gpus_ > 0 && spot.gpus.empty() && spot.recipe->node().worker().device().kind() == pb::Device::CUDA)
        lacking.push_back(&spot);
  std::ranges::stable_sort(lacking, std::greater{}, [](const slot* spot) {
    return std::pair{spot->recipe->node().worker().device().has_first(), local_gpus(spot->recipe->node())};
  });
  for (auto* spot : lacking) {
    const auto& spec = spot->recipe->node();
    const auto users = count_gpu_users();
    spot->gpus = choose_gpus(spec, users);
    if (launches_engine(spec) && std::ranges::any_of(spot->gpus, [&](int gpu) { return users[gpu] > 0; }))
      spdlog::warn("no GPU is free for a replica of {}, so it shares one; most engines take all of a GPU's memory",
                   spec.name());
  }
}

cpu_share reconciler::late_share(const pb::NodeSpec& spec, std::size_t workers) const {
  // Running workers keep their cores, so a latecomer takes none for itself and does not spin.
  std::vector<int> wanted_threads(std::max<std::size_t>(workers, 1));
  wanted_threads[0] = static_cast<int>(spec.worker().threads()) * local_ranks(spec);
  return {.threads = share_cores(cores_, wanted_threads)[0].threads, .may_spin = false};
}

std::size_t reconciler::wanted_workers() const {
  std::size_t workers = 0;
  for (const auto& [name, each] : nodes_)
    if (each.recipe && takes_cores(each.recipe->node()))
      workers += each.wanted;
  return workers;
}

/// The one nearest to its GPU, or else the one with the fewest replicas.
std::size_t reconciler::choose_numa_node(const slot& spot) const {
  const auto& [homes, gpu_homes] = cores_.numa;
  if (shares_numa_node_)
    return 0;
  if (!spot.gpus.empty() && std::cmp_less(spot.gpus.front(), gpu_homes.size()))
    for (std::size_t index = 0; index < homes.size(); ++index)
      if (gpu_homes[spot.gpus.front()] == homes[index].number())
        return index;
  std::vector<int> users(homes.size());
  for (const auto& [name, each] : nodes_)
    for (const auto& other : each.slots)
      if (other.numa_node && takes_cores(other.recipe->node()) == takes_cores(spot.recipe->node()))
        ++users[*other.numa_node];
  return std::ranges::min_element(users) - users.begin();
}

/// Its share of the whole host may lie anywhere, so it gets a share of the NUMA node, and floats within that.
void reconciler::fit_to_numa_node(slot& spot) const {
  host_cores within{.quota = cores_.quota};
  for (const auto& core : cores_.cores)
    if (std::ranges::count(cores_.numa.nodes[*spot.numa_node].cpus(), core.front()) > 0)
      within.cores.push_back(core);
  const auto wish = [](const slot& of) {
    return static_cast<int>(of.recipe->node().worker().threads()) * local_ranks(of.recipe->node());
  };
  std::vector wanted_threads{wish(spot)};
  bool are_all_bound = true;
  for (const auto& [name, each] : nodes_) {
    for (const auto& other : each.slots) {
      if (&other == &spot || !takes_cores(other.recipe->node()))
        continue;
      are_all_bound = are_all_bound && other.numa_node;
      if (other.numa_node == spot.numa_node)
        wanted_threads.push_back(wish(other));
    }
  }
  const auto share = share_cores(within, wanted_threads).front();
  spot.cpu = {.threads = are_all_bound ? share.threads : std::min(share.threads, spot.cpu.threads),
              .may_spin = spot.cpu.may_spin && share.may_spin && are_all_bound};
}

void reconciler::give_out_numa_nodes() {
  std::vector<slot*> bound;
  for (auto& [name, each] : nodes_) {
    for (auto& spot : each.slots) {
      if (spot.numa_node || cores_.numa.nodes.empty() || spot.recipe->node().packing().domain() != pb::Packing::NUMA)
        continue;
      spot.numa_node = choose_numa_node(spot);
      bound.push_back(&spot);
    }
  }
  for (auto* spot : bound)
    if (cores_.numa.nodes.size() > 1 && takes_cores(spot->recipe->node()))
      fit_to_numa_node(*spot);
}

/// Replicas that leave do not count, since their successors front the same servers. One whose server does not answer
/// goes on to the next that is free.
void reconciler::give_out_urls(node& owner, time_point now) {
  constexpr std::chrono::milliseconds pause{250};
  for (auto& spot : owner.slots) {
    const auto urls = static_cast<std::uint32_t>(spot.recipe->node().worker().external().urls_size());
    if (urls == 0 || (spot.ordinal && (!spot.is_searching() || spot.rank != standing::current)))
      continue;
    std::set<std::optional<std::uint32_t>> taken;
    for (const auto& other : owner.slots)
      if (other.rank == spot.rank)
        taken.insert(other.ordinal);
    const auto first = spot.ordinal.value_or(0);
    for (std::uint32_t step = 0; step < urls; ++step) {
      if (taken.contains((first + step) % urls))
        continue;
      if (std::exchange(spot.ordinal, (first + step) % urls))
        end_life(spot, now + pause);
      break;
    }
  }
}

void reconciler::equip(pb::Launch& order, const slot& spot) const {
  order.set_ordinal(spot.ordinal.value_or(0));
  if (spot.numa_node)
    *order.mutable_numa() = cores_.numa.nodes[*spot.numa_node];
  if (!takes_cores(order.node()))
    return;
  order.set_threads(spot.cpu.threads);
  order.mutable_cores()->Assign(spot.cpu.cores.begin(), spot.cpu.cores.end());
  for (const auto users = count_gpu_users(); const int gpu : spot.gpus) {
    order.add_gpus(gpu);
    order.set_gpu_sharers(std::max<std::uint32_t>(order.gpu_sharers(), users[gpu]));
  }
  order.set_may_spin(spot.cpu.may_spin);
  order.set_may_calibrate(std::ranges::none_of(nodes_, [](const auto& entry) { return bool{entry.second.recipe}; }));
}

}  // namespace dynamo
