#include "graph/supervisor/host_plan.hpp"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>

#include <algorithm>

#include "actors/direct_edges.hpp"
#include "actors/topology.hpp"
#include "base/checksum.hpp"
#include "graph/file/keys.hpp"

namespace dynamo {
namespace {

pb::Launch recipe_for(const pb::GraphSpec& graph, const pb::NodeSpec& node) {
  pb::Launch recipe;
  *recipe.mutable_node() = node;
  recipe.mutable_node()->clear_replicas();
  recipe.mutable_node()->clear_min_replicas();
  recipe.mutable_node()->clear_max_replicas();
  recipe.mutable_node()->clear_gateway();  // A gateway takes new settings while it runs.
  if (graph.packing().domain() == pb::Packing::NUMA && !node.has_packing())
    *recipe.mutable_node()->mutable_packing() = graph.packing();
  if (node.role() == pb::PLANNER)
    *recipe.mutable_graph() = graph;
  for (const auto& model : graph.models()) {
    if (node.role() == pb::STAGE || (runs_model(node.role()) && node.model() == model.key())) {
      auto& needed = *recipe.add_models() = model;
      needed.clear_chat_template();
      needed.clear_tool_parser();
      needed.clear_reasoning_parser();
    }
  }
  return recipe;
}

/// With the entries of maps in order.
std::string canonical_bytes(const pb::Launch& recipe) {
  std::string bytes;
  {
    google::protobuf::io::StringOutputStream target{&bytes};
    google::protobuf::io::CodedOutputStream stream{&target};
    stream.SetSerializationDeterministic(true);
    recipe.SerializeToCodedStream(&stream);
  }
  return bytes;
}

}  // namespace

absl::StatusOr<std::vector<const pb::NodeSpec*>> local_nodes(const pb::GraphSpec& graph,
                                                             std::span<const std::string> only) {
  std::vector<const pb::NodeSpec*> local;
  for (const auto& node : graph.nodes())
    if (only.empty() || std::ranges::count(only, node.name()) > 0)
      local.push_back(&node);
  for (const auto& name : only)
    if (std::ranges::count(local, name, &pb::NodeSpec::name) == 0)
      return invalid("this host is to run only '{}', and the graph has no such node", name);
  return local;
}

host_plan plan_host(const pb::GraphSpec& graph, std::span<const pb::NodeSpec* const> local) {
  host_plan plan{.edges = direct_edges(graph),
                 .shares_numa_node = graph.packing().domain() == pb::Packing::NUMA,
                 .all_nodes = {graph.nodes().begin(), graph.nodes().end()}};
  for (const auto* node : local)
    plan.nodes.push_back({recipe_for(graph, *node), node->replicas()});
  for (const auto& node : graph.nodes()) {
    plan.names.insert(node.name());
    plan.is_planned = plan.is_planned || (node.role() == pb::PLANNER && !node.planner().advise_only());
    if (runs_model(node.role()))
      plan.models[node.name()] = node.model();
  }
  return plan;
}

bool same_recipe(const pb::Launch& a, const pb::Launch& b) {
  // A model that was absent at the start, and has been downloaded since, is the same model.
  auto found = a;
  if (a.models_size() == 1 && b.models_size() == 1 && a.models(0).folder().empty())
    found.mutable_models(0)->set_folder(b.models(0).folder());
  return canonical_bytes(found) == canonical_bytes(b);
}

std::optional<std::string_view> difference_between(const pb::Launch& a, const pb::Launch& b) {
  const auto& one = a.node().worker();
  const auto& other = b.node().worker();
  if (!one.external().urls().empty())
    return "their urls";
  // What the supervisor looks up anew each time, such as the drain_timeout, may differ.
  for (const auto& [what, same] :
       {std::pair{"model", a.node().model() == b.node().model()},
        {"placement", a.node().placement() == b.node().placement()},
        {"heartbeat_timeout", a.node().heartbeat_timeout_ms() == b.node().heartbeat_timeout_ms()},
        {"topology", a.node().packing().domain() == b.node().packing().domain()},
        {"device", one.device().SerializeAsString() == other.device().SerializeAsString()},
        {"kv_cache", one.kv_cache_bytes() == other.kv_cache_bytes()},
        {"kv_dtype", one.kv_dtype() == other.kv_dtype()},
        {"quantize", one.quantizes() == other.quantizes()},
        {"block_size", one.block_size() == other.block_size()},
        {"prefill_chunk", one.prefill_chunk() == other.prefill_chunk()},
        {"max_batch", one.max_batch() == other.max_batch()},
        {"threads", one.threads() == other.threads()},
        {"their tiers", one.tiers().SerializeAsString() == other.tiers().SerializeAsString()},
        {"their parallelism", one.parallel().SerializeAsString() == other.parallel().SerializeAsString()},
        {"other keys of a worker", one.SerializeAsString() == other.SerializeAsString()}}) {
    if (!same)
      return what;
  }
  return std::nullopt;
}

bool computes(const pb::NodeSpec& node) {
  return has_engine(node.role()) && node.worker().engine() == pb::NATIVE;
}

bool launches_engine(const pb::NodeSpec& node) {
  return !node.worker().external().command().empty();
}

bool takes_cores(const pb::NodeSpec& node) {
  return computes(node) || launches_engine(node);
}

std::uint32_t gpus_of(const pb::NodeSpec& node) {
  const auto& split = node.worker().parallel();
  return std::max(split.tensor(), 1U) * std::max(split.pipeline(), 1U) * std::max(split.data(), 1U);
}

int local_gpus(const pb::NodeSpec& node) {
  return static_cast<int>(gpus_of(node)) / hosts_of(node);
}

std::uint32_t replica_limit(const pb::NodeSpec& node) {
  const auto urls = node.worker().external().urls_size();
  return urls > 0 ? static_cast<std::uint32_t>(urls) : graph_file::max_replicas;
}

model_shard shard_of(const pb::NodeSpec& node) {
  const auto& split = node.worker().parallel();
  const auto degree = [](std::uint32_t given) { return std::max(static_cast<int>(given), 1); };
  return {degree(split.tensor()), degree(split.data()), degree(split.expert())};
}

int hosts_of(const pb::NodeSpec& node) {
  return std::max(static_cast<int>(node.worker().parallel().hosts()), 1);
}

int local_ranks(const pb::NodeSpec& node) {
  return computes(node) ? shard_of(node).ranks() / hosts_of(node) : 1;
}

std::string group_recipe(const pb::NodeSpec& node) {
  const auto& keys = node.worker();
  const auto all =
      fmt::format("{}\n{}\n{} on {} hosts, {} {} {} {}", node.name(), node.model(), describe(shard_of(node)),
                  hosts_of(node), keys.kv_dtype(), keys.block_size(), keys.max_batch(), keys.prefill_chunk());
  return fmt::format("{:016x}", checksum(std::as_bytes(std::span{all})));
}

bool streams_weights(const pb::NodeSpec& node) {
  return computes(node) && runs_model(node.role()) && node.worker().peer_weights();
}

}  // namespace dynamo
