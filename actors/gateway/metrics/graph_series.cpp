#include "actors/gateway/metrics/graph_series.hpp"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "actors/gateway/graph_view.hpp"
#include "actors/topology.hpp"

namespace dynamo::metrics {
namespace {

labels component_labels(const pb::Replica& replica) {
  // "backend" is Dynamo's word for a decode worker.
  const auto component =
      replica.role() == pb::DECODE ? "backend" : absl::AsciiStrToLower(pb::Role_Name(replica.role()));
  return {{"dynamo_namespace", "dynamo"},
          {"dynamo_component", component},
          {"dynamo_endpoint", "generate"},
          {"worker_id", std::to_string(replica.id())},
          {"node", replica.node()}};
}

void expose_requests(exposition& out, const labels& component, const pb::Load& load) {
  out.counter("dynamo_component_requests_total", "Sequences that a replica has received", component, load.requests());
  out.gauge("dynamo_component_inflight_requests", "Sequences that a replica holds", component, load.active_requests());
}

void expose_diffusion(exposition& out, const pb::Replica& replica) {
  const auto names = with(component_labels(replica), {{"model", replica.model()}});
  expose_requests(out, names, replica.load());
  out.counter("dynamo_diffusion_failed_jobs_total", "Jobs that a replica has failed", names, replica.load().errors());
  out.counter("dynamo_diffusion_seconds_total", "Time that a replica's jobs have run", names,
              replica.load().request_seconds());
}

void expose_tier(exposition& out, const labels& worker, const pb::TierLoad& load, std::uint64_t block_bytes) {
  const auto names = with(worker, {{"tier", std::string{tier_name(load.tier())}}});
  if (load.total_blocks() > 0) {
    out.gauge("dynamo_kv_tier_capacity_blocks", "Blocks that a tier can hold", names, load.total_blocks());
    out.gauge("dynamo_kv_tier_capacity_bytes", "Bytes of KV that a tier can hold", names,
              load.total_blocks() * block_bytes);
    out.gauge("dynamo_kv_tier_stored_blocks", "Blocks in a tier", names, load.stored_blocks());
    out.gauge("dynamo_kv_tier_stored_bytes", "Bytes of KV in a tier", names, load.stored_blocks() * block_bytes);
  }
  out.counter("dynamo_kv_tier_written_blocks_total", "Blocks copied into a tier", names, load.written_blocks());
  out.counter("dynamo_kv_tier_sought_blocks_total", "Blocks of prompts that no nearer tier held", names,
              load.sought_blocks());
  out.counter("dynamo_kv_tier_restored_blocks_total", "Blocks brought from a tier to the device", names,
              load.restored_blocks());
  out.counter("dynamo_kv_tier_failures_total", "Transfers that failed, timed out or met damage", names,
              load.failures());
  out.counter("dynamo_kv_tier_restore_seconds_total", "Time spent on restoring from a tier", names,
              load.restore_seconds());
}

/// The same figures under the names of Dynamo's block manager, whose "d" is a device or a disk.
void expose_kvbm(exposition& out, const labels& names, const pb::Replica& worker) {
  std::optional<std::uint64_t> matched_blocks;
  for (const auto& load : worker.load().tiers()) {
    const auto hit_rate = static_cast<double>(load.restored_blocks()) /
                          static_cast<double>(std::max<std::uint64_t>(load.sought_blocks(), 1));
    if (load.tier() == pb::HOST) {
      out.counter("kvbm_offload_blocks_d2h", "Blocks copied into the host tier", names, load.written_blocks());
      out.counter("kvbm_onboard_blocks_h2d", "Blocks restored from the host tier", names, load.restored_blocks());
      out.gauge("kvbm_host_cache_hit_rate", "Blocks restored from the host tier over those sought", names, hit_rate);
    } else if (load.tier() == pb::DISK) {
      out.counter("kvbm_offload_blocks_h2d", "Blocks copied to the disk tier", names, load.written_blocks());
      out.counter("kvbm_onboard_blocks_d2d", "Blocks restored from the disk tier", names, load.restored_blocks());
      out.gauge("kvbm_disk_cache_hit_rate", "Blocks restored from the disk tier over those sought", names, hit_rate);
    }
    if (load.tier() != pb::PEER)
      matched_blocks = matched_blocks.value_or(0) + load.restored_blocks();
  }
  if (matched_blocks)
    out.counter("kvbm_matched_tokens", "Tokens restored from the host, disk and object tiers", names,
                *matched_blocks * worker.kv_format().block_size());
}

void expose_cache(exposition& out, const pb::Replica& worker, const std::string& model) {
  const auto& load = worker.load();
  const labels names{{"worker_id", std::to_string(worker.id())}, {"node", worker.node()}, {"model", model}};
  out.gauge("dynamo_kv_pinned_blocks", "Blocks that a worker keeps until their pins end", names, load.pinned_blocks());
  out.gauge("dynamo_kv_pin_quota_blocks", "Blocks that a worker may pin", names, load.pin_quota_blocks());
  out.counter("dynamo_speculation_guessed_tokens_total", "Guessed tokens that steps have checked", names,
              load.guessed_tokens());
  out.counter("dynamo_speculation_accepted_tokens_total", "Guessed tokens that were right", names, load.good_guesses());
  for (const auto& tier : load.tiers())
    expose_tier(out, names, tier, worker.block_bytes());
  expose_kvbm(out, names, worker);
}

void expose_tower(exposition& out, const pb::Replica& host, const std::string& model) {
  const auto& load = host.load().encoder();
  const labels names{{"worker_id", std::to_string(host.id())}, {"node", host.node()}, {"model", model}};
  out.gauge("dynamo_encoder_queued_images", "Images that are being encoded or wait for it", names,
            load.queued_images());
  out.counter("dynamo_encoder_images_total", "Images that have been encoded", names, load.encoded_images());
  out.counter("dynamo_encoder_tokens_total", "Image tokens that have been encoded", names, load.encoded_tokens());
  out.counter("dynamo_encoder_seconds_total", "Time spent on encoding", names, load.encode_seconds());
  out.counter("dynamo_encoder_failures_total", "Images that could not be encoded", names, load.failures());
  out.gauge("dynamo_embedding_cache_capacity_bytes", "Bytes that an embedding cache keeps", names, load.cache_bytes());
  out.gauge("dynamo_embedding_cache_stored_bytes", "Bytes in an embedding cache", names, load.cached_bytes());
  out.gauge("dynamo_embedding_cache_stored_images", "Images in an embedding cache", names, load.cached_images());
  out.counter("dynamo_embedding_cache_hits_total", "Images that were found in an embedding cache", names, load.hits());
  out.counter("dynamo_embedding_cache_joins_total", "Images that were already being encoded for another sequence",
              names, load.joins());
  out.counter("dynamo_embedding_cache_evictions_total", "Images that an embedding cache has given up", names,
              load.evictions());
}

void expose_worker(exposition& out, const pb::Replica& worker, const std::string& model, const worker_meters& seen) {
  const auto& load = worker.load();
  const auto component = with(component_labels(worker), {{"model", model}});
  expose_requests(out, component, load);
  out.counter("dynamo_component_errors_total", "Sequences that a worker has failed",
              with(component, {{"error_type", "generate"}}), load.errors());
  out.histogram("dynamo_component_request_duration_seconds", "Time that a sequence has spent on a worker", component,
                load.finished_requests(), load.request_seconds());
  const auto rank = with(component, {{"dp_rank", "0"}});
  out.gauge("dynamo_component_total_blocks", "Blocks in a worker's KV pool", rank, load.total_blocks());
  out.gauge("dynamo_component_gpu_cache_usage_percent", "The part of a KV pool that is in use, from 0 to 1", rank,
            load.used_blocks() / std::max<double>(load.total_blocks(), 1));

  const labels names{{"worker_id", std::to_string(worker.id())},
                     {"dp_rank", "0"},
                     {"worker_type", worker.role() == pb::PREFILL ? "prefill" : "decode"}};
  out.gauge("dynamo_frontend_worker_active_decode_blocks", "KV blocks in use on a worker", names, load.used_blocks());
  out.gauge("dynamo_frontend_worker_active_prefill_tokens", "Prompt tokens that a worker has yet to compute", names,
            load.prefill_tokens());
  if (const double seconds = seen.first_token_seconds; !std::isnan(seconds))
    out.gauge("dynamo_frontend_worker_last_time_to_first_token_seconds",
              "The latest time to a first token whose prompt a worker computed", names, seconds);
  if (const double seconds = seen.inter_token_seconds; !std::isnan(seconds))
    out.gauge("dynamo_frontend_worker_last_inter_token_latency_seconds",
              "The latest time between two tokens from a worker", names, seconds);
}

void expose_router(exposition& out, const pb::Replica& router, const router_meters& seen) {
  const auto& load = router.load();
  const labels id{{"router_id", std::to_string(router.id())}};
  const auto component = with(component_labels(router), id);
  expose_requests(out, component, load);
  out.counter("dynamo_component_kv_cache_events_applied", "Blocks stored or removed in a router's index",
              with(component, {{"status", "ok"}}), load.block_events());
  out.histogram("dynamo_component_router_kv_hit_rate", "The part of a prompt that a router expected to be cached",
                component, seen.hit_rate);
  out.counter("dynamo_router_kv_event_gaps_total", "Gaps that a router has found in workers' block events", id,
              load.block_event_gaps());
  out.gauge("dynamo_frontend_router_queue_pending_requests", "Sequences in a router's queue", id,
            load.queued_requests());
  out.counter("dynamo_frontend_router_queue_backpressure_total", "Sequences that a router has refused for overload", id,
              load.refused_requests());
  out.histogram("dynamo_router_overhead_block_hashing_ms", "Time to hash a prompt", id, seen.hashing_ms);
  out.histogram("dynamo_router_overhead_indexer_find_matches_ms", "Time to look a prompt up in the index", id,
                seen.matching_ms);
  out.histogram("dynamo_router_overhead_scheduling_ms", "Time to choose among the workers", id, seen.choosing_ms);
  out.histogram("dynamo_router_overhead_total_ms", "Time for a whole routing decision", id, seen.total_ms);
}

void expose_node(exposition& out, const node_view& node) {
  const labels names{{"node", node.name}, {"kind", node.kind}};
  std::map<std::string_view, int> states{{"waiting", 0}, {"starting", 0}, {"ready", 0}, {"draining", 0}};
  for (const auto* replicas : {&node.members, &node.expected})
    for (const auto& replica : *replicas)
      ++states[replica.id() == 0 ? "waiting" : state_name(replica.state())];
  for (const auto& [state, count] : states)
    out.gauge("dynamo_graph_replicas", "Replicas of a node", with(names, {{"state", std::string{state}}}), count);
  out.counter("dynamo_graph_restarts_total", "Restarts of a node's replicas", names, node.health.restarts());
  out.gauge("dynamo_graph_crash_loop", "1 while a node's replicas keep failing", names,
            node.health.crash_loop() ? 1 : 0);
}

}  // namespace

void expose_graph(exposition& out, const pb::GraphSpec& spec, const pb::Topology& topology, gateway_meters& seen) {
  std::map<std::string, std::uint32_t> largest_pools;
  for (const auto& node : view_graph(spec, topology)) {
    expose_node(out, node);
    for (const auto& replica : node.members) {
      if (replica.role() == pb::ROUTER)
        expose_router(out, replica, *seen.router(replica.id()));
      const auto model = model_name(spec, replica.model());
      if (replica.role() == pb::ENCODE)
        expose_requests(out, with(component_labels(replica), {{"model", model.value_or("")}}), replica.load());
      if (replica.role() == pb::EMBEDDER)
        expose_requests(out, with(component_labels(replica), {{"model", replica.model()}}), replica.load());
      if (replica.role() == pb::DIFFUSION)
        expose_diffusion(out, replica);
      if (replica.role() == pb::GATEWAY && replica.has_load() &&
          std::ranges::any_of(spec.nodes(), takes_jobs, &pb::NodeSpec::role))
        out.gauge("dynamo_frontend_queued_media_jobs", "Image, video and embedding jobs that wait for a replica", {},
                  replica.load().queued_requests());
      if (replica.load().has_encoder())
        expose_tower(out, replica, model.value_or(""));
      if (!is_worker(replica.role()))
        continue;
      expose_worker(out, replica, model.value_or(""), *seen.worker(replica.id()));
      expose_cache(out, replica, model.value_or(""));
      if (model)
        largest_pools[*model] = std::max(largest_pools[*model], replica.load().total_blocks());
    }
  }
  for (const auto& [model, blocks] : largest_pools)
    out.gauge("dynamo_frontend_model_total_kv_blocks", "Blocks in the largest KV pool among a model's workers",
              {{"model", model}}, blocks);
}

}  // namespace dynamo::metrics
