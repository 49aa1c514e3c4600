#include "graph/kube/workload_counts.hpp"

#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>
#include <utility>

namespace dynamo::kube {
namespace {

constexpr std::chrono::seconds count_period{2};
constexpr std::chrono::seconds count_timeout{5};

}  // namespace

workload_counts::workload_counts(pod self, std::function<void()> on_poll)
    : self_{std::move(self)},
      on_poll_{std::move(on_poll)},
      api_{self_, count_timeout},
      thread_{&workload_counts::run, this} {}

workload_counts::~workload_counts() {
  api_.connection().interrupt();
  thread_.join();
}

void workload_counts::set_graph(std::span<const pb::NodeSpec> nodes) {
  const std::lock_guard lock{mutex_};
  auto known = std::exchange(nodes_, {});
  for (const auto& node : nodes)
    if (const auto object = workload_of(self_.graph, node))
      nodes_[node.name()] = known[node.name()].object == *object ? known[node.name()] : entry{*object};
  api_.connection().wake();
}

replica_counts workload_counts::counts() const {
  const std::lock_guard lock{mutex_};
  replica_counts result;
  for (const auto& [node, each] : nodes_)
    if (each.count)
      result[node] = each.wanted.value_or(*each.count);
  return result;
}

std::optional<absl::Status> workload_counts::scale(const std::string& node, std::uint32_t replicas) {
  const std::lock_guard lock{mutex_};
  const auto found = nodes_.find(node);
  if (found == nodes_.end())
    return std::nullopt;
  auto& each = found->second;
  if (!each.trouble.ok())
    return make_error(absl::StatusCode::kFailedPrecondition, "Kubernetes cannot scale {}/{}: {}", each.object.resource,
                      each.object.name, message_of(each.trouble));
  each.wanted = replicas;
  api_.connection().wake();
  return absl::OkStatus();
}

void workload_counts::run() {
  while (!api_.connection().interrupted()) {
    std::unique_lock lock{mutex_};
    const auto all = nodes_;
    lock.unlock();
    for (const auto& [node, each] : all)
      visit(node, each);
    on_poll_();
    api_.connection().wait(std::chrono::steady_clock::now() + count_period);
  }
}

/// An order that fails is dropped: by the time that it could pass, another planner may lead.
void workload_counts::visit(const std::string& node, const entry& before) {
  const auto& object = before.object;
  const auto path = fmt::format("/apis/{}/{}/namespaces/{}/{}/{}/scale", object.group, object.version, self_.name_space,
                                object.resource, object.name);
  const auto scale = before.wanted
                         ? api_.merge(path, {{"spec", {{"replicas", *before.wanted * object.count_per_replica}}}})
                         : api_.get(path);
  const std::lock_guard lock{mutex_};
  const auto found = nodes_.find(node);
  if (found == nodes_.end() || api_.connection().interrupted())
    return;
  auto& now = found->second;
  if (now.wanted == before.wanted)
    now.wanted.reset();
  const bool is_new_refusal = !absl::IsUnavailable(scale.status()) && scale.status().code() != now.trouble.code();
  now.trouble = scale.status();
  if (scale.ok())  // At zero the field is left out.
    now.count = integer_of(member_of(member_of(*scale, "spec"), "replicas")).value_or(0) / object.count_per_replica;
  if (scale.ok() && before.wanted)
    spdlog::info("{} is scaled to {}, through {}/{}", node, *now.count, object.resource, object.name);
  else if (!scale.ok() && (before.wanted || is_new_refusal))
    spdlog::warn("cannot {} {}/{}: {}", before.wanted ? "scale" : "read the count of", object.resource, object.name,
                 message_of(scale.status()));
}

}  // namespace dynamo::kube
