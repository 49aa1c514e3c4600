#include "graph/size/graph_text.hpp"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/json.hpp"
#include "engine/timing/profile.hpp"
#include "graph/file/validate.hpp"
#include "graph/file/wording.hpp"

namespace dynamo::sizing {
namespace {

constexpr double least_sequences = 4096;
constexpr double most_sequences = 1 << 20;
constexpr double sequence_headroom = 4;

/// JSON's strings are YAML's too.
std::string yaml_string(const std::string& text) {
  return dump_json(json(text));
}

void add_key(std::string& text, std::string_view key, const auto& value) {
  text += fmt::format("    {}: {}\n", key, value);
}

/// In the largest unit that loses nothing.
std::string exact_size(std::uint64_t bytes) {
  for (const auto& [unit, shift] : {std::pair{"GiB", 30U}, {"MiB", 20U}, {"KiB", 10U}}) {
    if (bytes >> shift << shift == bytes)
      return fmt::format("{}{}", bytes >> shift, unit);
  }
  return fmt::format("{}B", bytes);
}

/// An NVL72 rack has four GPUs to a host, and the others eight.
int hosts_for(int ranks, const hardware& gpu) {
  int hosts = 1;
  while (ranks % hosts != 0 || ranks / hosts > (gpu.links_replicas ? 4 : 8))
    ++hosts;
  return hosts;
}

std::string worker_text(const problem& given, const engine_abilities& engine, std::string_view kind,
                        const pool& workers) {
  const auto& common = given.worker;
  std::string text = fmt::format("  {}:\n", kind);
  add_key(text, "kind", kind);
  add_key(text, "engine", engine.name);
  add_key(text, "replicas", workers.replicas);
  add_key(text, "placement", engine.placement);
  if (!engine.is_real) {
    add_key(text, "gpu", common.sim().gpu());
    add_key(text, "sim_model", yaml_string(common.sim().model()));
  }
  if (!common.sim().weight_dtype().empty())
    add_key(text, "weight_dtype", common.sim().weight_dtype());
  const auto& [tensor, pipeline, expert, data] = workers.layout;
  for (const auto& [form, degree] :
       {std::pair{"tensor", tensor}, {"pipeline", pipeline}, {"data", data}, {"expert", expert}}) {
    if (degree > 1)
      add_key(text, fmt::format("{}_parallel", form), degree);
  }
  if (engine.is_real) {
    add_key(text, "device", given.timed_engine.is_real ? "cpu" : "cuda");
    if (const int hosts = hosts_for(workers.layout.gpus(), given.gpu); hosts > 1)
      add_key(text, "hosts", hosts);
  }
  add_key(text, "max_batch", workers.max_batch);
  add_key(text, "prefill_chunk", workers.prefill_chunk > 0 ? std::to_string(workers.prefill_chunk) : "auto");
  add_key(text, "block_size", common.block_size());
  add_key(text, "kv_dtype", common.kv_dtype());
  if (common.kv_cache_bytes() > 0)
    add_key(text, "kv_cache", exact_size(common.kv_cache_bytes()));
  if (const auto profile = parse_profile(common.profile()); profile.ok() && profile->threads > 0 && engine.is_real)
    add_key(text, "threads", std::lround(profile->threads));
  if (const auto profile = parse_json(common.profile()); profile.ok())
    add_key(text, "profile", dump_json(*profile));
  return text;
}

std::string text_for(const problem& given, const engine_abilities& engine, const estimate& chosen,
                     std::span<const std::string> comments) {
  std::string text;
  for (const auto& line : comments)
    text += fmt::format("# {}\n", graph_file::printable(line));
  text += "version: 1\n";
  if (engine.is_real)
    text += fmt::format("model: {}\n", yaml_string(given.model_source));
  const double sequences =
      std::clamp(std::ceil(sequence_headroom * chosen.expected.concurrency(given.load) / 1024) * 1024, least_sequences,
                 most_sequences);
  text += "nodes:\n  gateway:\n";
  add_key(text, "kind", "gateway");
  add_key(text, "served_name", yaml_string(given.model_name));
  add_key(text, "max_sequences", static_cast<int>(sequences));
  add_key(text, "slo_ttft", fmt::format("{}ms", given.slo.ttft_ms()));
  if (given.slo.ttft_slowdown() > 0)
    add_key(text, "slo_ttft_slowdown", given.slo.ttft_slowdown());
  add_key(text, "slo_itl", fmt::format("{}ms", given.slo.itl_ms()));
  text += "  router:\n";
  add_key(text, "kind", "router");
  add_key(text, "max_queue", static_cast<int>(sequences));
  if (chosen.what.prefill)
    text += worker_text(given, engine, "prefill", *chosen.what.prefill);
  text += worker_text(given, engine, "decode", chosen.what.decode);
  return text + fmt::format("edges:\n  - gateway -> router -> {}decode\n", chosen.what.prefill ? "prefill -> " : "");
}

}  // namespace

std::string graph_text(const problem& given, const estimate& chosen, std::span<const std::string> comments) {
  return text_for(given, given.engine, chosen, comments);
}

std::string trial_text(const problem& given, const estimate& chosen) {
  return text_for(given, given.timed_engine, chosen, {});
}

absl::StatusOr<pb::GraphSpec> read_back(const problem& given, const std::string& text, const plan& part) {
  DYNAMO_ASSIGN_OR_RETURN(auto written, graph_file::parse_description(text, "the graph to be written"));
  DYNAMO_RETURN_IF_ERROR(written.set("decode", {"replicas", std::to_string(part.decode.replicas)}));
  if (part.prefill)
    DYNAMO_RETURN_IF_ERROR(written.set("prefill", {"replicas", std::to_string(part.prefill->replicas)}));
  DYNAMO_ASSIGN_OR_RETURN(const auto resolved, graph_file::validate(written));
  auto graph = resolved.spec();
  graph.mutable_models(0)->set_folder(given.model_folder.string());
  return graph;
}

}  // namespace dynamo::sizing
