#include "graph/file/key_table.hpp"

#include <algorithm>
#include <array>

#include "base/shell.hpp"
#include "graph/file/external.hpp"
#include "graph/file/packing.hpp"
#include "graph/file/timing.hpp"

namespace dynamo::graph_file {
namespace {

constexpr role_set gateways = 1U << pb::GATEWAY;
constexpr role_set stages = 1U << pb::STAGE;
constexpr role_set routers = 1U << pb::ROUTER;
constexpr role_set planners = 1U << pb::PLANNER;
constexpr role_set workers = 1U << pb::PREFILL | 1U << pb::DECODE;
constexpr role_set model_runners = workers | 1U << pb::ENCODE;
constexpr role_set painters = 1U << pb::DIFFUSION;
constexpr role_set fronts = workers | painters;
constexpr role_set supervised = every_role & ~gateways;

/// Stores `expression`, in which `v` is the value that was read, in a field of the node's spec.
#define DYNAMO_STORE(expression) [](pb::NodeSpec& node, const value& v) { node.expression; }

void store_image_hosts(pb::NodeSpec& node, const value& hosts) {
  for (const auto& host : items_of(hosts.text))
    node.mutable_gateway()->mutable_images()->add_allowed_hosts(host);
}

void store_pin_quota(pb::NodeSpec& node, const value& quota) {
  if (quota.text != "auto")
    node.mutable_worker()->mutable_tiers()->set_pin_bytes(quota.number);
}

void store_kv_cache(pb::NodeSpec& node, const value& size) {
  constexpr std::uint64_t bytes_without_gpu = std::uint64_t{512} << 20U;
  node.mutable_worker()->set_kv_cache_is_auto(size.text == "auto");
  node.mutable_worker()->set_kv_cache_bytes(size.text == "auto" ? bytes_without_gpu : size.number);
}

void store_device(pb::NodeSpec& node, const value& name) {
  if (name.text != "auto")
    node.mutable_worker()->mutable_device()->set_kind(name.text == "cpu" ? pb::Device::CPU : pb::Device::CUDA);
  if (name.text.starts_with("cuda:"))
    node.mutable_worker()->mutable_device()->set_first(name.count());
}

void store_sim_start(pb::NodeSpec& node, const value& start) {
  if (start.text != "auto")
    node.mutable_worker()->mutable_sim()->set_start_ms(start.number);
}

google::protobuf::RepeatedPtrField<std::string> repeated_items(const value& list) {
  const auto items = items_of(list.text);
  return {items.begin(), items.end()};
}

void store_command(pb::NodeSpec& node, const value& line) {
  const auto words = shell_words(line.text).value();
  node.mutable_worker()->mutable_external()->mutable_command()->Assign(words.begin(), words.end());
}

void store_diffusion_engine(pb::NodeSpec& node, const value& name) {
  constexpr std::array engines{pb::OPENAI, pb::SGLANG, pb::VLLM, pb::VLLM, pb::FASTVIDEO, pb::TRTLLM};
  node.mutable_worker()->set_engine(engines.at(name.number));
}

bool is_web_url(std::string_view text) {
  return (text.starts_with("http://") || text.starts_with("https://")) && !text.ends_with("//") &&
         std::ranges::all_of(text, [](char c) { return c > ' ' && c <= '~'; });
}

absl::StatusOr<value> web_origins(const setting& written) {
  for (const auto& origin : items_of(written.text))
    if (origin != "*" && (!is_web_url(origin) || std::ranges::count(origin, '/') != 2))
      return invalid("cors_origins must be '*' or such as https://app.example.com, with no path, not {}",
                     quote(origin));
  return value{written.text};
}

absl::StatusOr<value> collector_url(const setting& written) {
  if (!written.text.empty() && (!is_web_url(written.text) || written.text.find('@') != std::string::npos))
    return invalid("otlp_endpoint must be such as http://localhost:4318, with no user or password");
  return value{written.text};
}

void store_packing(pb::NodeSpec& node, const value& wish) {
  if (wish.number != pb::Packing::ANYWHERE)
    *node.mutable_packing() = packing_of(wish);
}

}  // namespace

/// Choices that stand for an enum are in the order of its values.
const std::vector<key_row>& key_table() {
  const condition dynamo_policy{"policy", {"dynamo"}};
  const condition sim_engine{"engine", {"sim"}};
  const condition native_engine{"engine", {"native"}};
  const condition own_engine{"engine", {"native", "echo", "sim"}};
  const condition real_engine{"engine", {"native", "vllm", "sglang", "trtllm", "llamacpp", "openai"}};
  const condition external_engine{"engine", {"vllm", "sglang", "trtllm", "llamacpp", "openai"}};
  const condition staged_engine{"engine", {"sim", "vllm", "sglang", "trtllm", "llamacpp", "openai"}};
  const condition publishing_engine{"engine", {"vllm", "sglang"}};
  const condition generic_engine{"engine", {"openai"}};
  // clang-format off
  static const std::vector<key_row> table{
    {"replicas", every_role, "1", count(0, max_replicas),
     DYNAMO_STORE(set_replicas(v.count()))},
    {"placement", every_role, "thread", choice({"thread", "process"}),
     DYNAMO_STORE(set_placement(static_cast<pb::Placement>(v.number)))},
    {"topology", every_role, "any", packing_wish, store_packing},
    {"image", every_role, "", one_line, nullptr},  // Only `render` reads it.

    {"heartbeat_timeout", supervised, "3s", duration("200ms", "24h"),
     DYNAMO_STORE(set_heartbeat_timeout_ms(v.number))},
    {"restart_backoff", supervised, "100ms", duration("1ms", "24h"),
     DYNAMO_STORE(set_restart_backoff_ms(v.number))},
    {"drain_timeout", supervised, "5m", duration("0s", "24h"),
     DYNAMO_STORE(set_drain_timeout_ms(v.number))},
    {"start_timeout", supervised, "30m", duration("10ms", "24h"),
     DYNAMO_STORE(set_start_timeout_ms(v.number))},
    {"stage_timeout", stages, "10m", duration("10ms", "24h"),
     DYNAMO_STORE(set_stage_timeout_ms(v.number))},
    {"snapshot", gateways | model_runners, "true", boolean,
     DYNAMO_STORE(set_snapshot(v.number != 0))},
    {"snapshot_dir", gateways | model_runners, "", folder_path,
     DYNAMO_STORE(set_snapshot_dir(v.text))},

    {"http", gateways, "true", boolean,
     DYNAMO_STORE(mutable_gateway()->set_http(v.number != 0))},
    {"host", gateways, "127.0.0.1", host_name,
     DYNAMO_STORE(mutable_gateway()->set_host(v.text))},
    {"port", gateways, "8000", count(0, 65535),
     DYNAMO_STORE(mutable_gateway()->set_port(v.count()))},
    {"served_name", gateways, "", one_line,
     DYNAMO_STORE(mutable_gateway()->set_served_name(v.text))},
    {"chat_template", gateways, "", jinja_source,
     DYNAMO_STORE(mutable_gateway()->set_chat_template(v.text))},
    {"max_body", gateways, "45MiB", size("1KiB", "1GiB"),
     DYNAMO_STORE(mutable_gateway()->set_max_body_bytes(v.number))},
    {"max_json_depth", gateways, "64", count(4, 512),
     DYNAMO_STORE(mutable_gateway()->set_max_json_depth(v.count()))},
    {"prompt_cache", gateways, "64MiB", size_or_zero("1TiB"),
     DYNAMO_STORE(mutable_gateway()->set_prompt_cache_bytes(v.number))},
    {"max_choices", gateways, "128", count(1, 65536),
     DYNAMO_STORE(mutable_gateway()->set_max_choices(v.count()))},
    {"max_sequences", gateways, "4096", count(1, 1048576),
     DYNAMO_STORE(mutable_gateway()->set_max_sequences(v.count()))},
    {"idle_timeout", gateways, "60s", duration("10ms", "24h"),
     DYNAMO_STORE(mutable_gateway()->set_idle_timeout_ms(v.number))},
    {"drain_timeout", gateways, "5s", duration("0s", "24h"),
     DYNAMO_STORE(mutable_gateway()->set_drain_timeout_ms(v.number))},
    {"admin_key_env", gateways, "DYNAMO_ADMIN_KEY", variable_name,
     DYNAMO_STORE(mutable_gateway()->set_admin_key_env(v.text))},
    {"api_keys", gateways, "", folder_path,
     DYNAMO_STORE(mutable_gateway()->mutable_access()->set_api_keys(v.text))},
    {"api_keys_env", gateways, "DYNAMO_API_KEYS", variable_name_or_none,
     DYNAMO_STORE(mutable_gateway()->mutable_access()->set_api_keys_env(v.text))},
    {"tls_certificate", gateways, "", folder_path,
     DYNAMO_STORE(mutable_gateway()->mutable_access()->set_tls_certificate(v.text))},
    {"tls_key", gateways, "", folder_path,
     DYNAMO_STORE(mutable_gateway()->mutable_access()->set_tls_key(v.text))},
    {"cors_origins", gateways, "", web_origins,
     DYNAMO_STORE(mutable_gateway()->mutable_access()->mutable_cors_origins()->MergeFrom(repeated_items(v)))},
    {"otlp_endpoint", gateways, "", collector_url,
     DYNAMO_STORE(mutable_gateway()->mutable_traces()->set_endpoint(v.text))},
    {"otlp_sample", gateways, "1", real(1),
     DYNAMO_STORE(mutable_gateway()->mutable_traces()->set_share(v.real))},
    {"overload_status", gateways, "429", count_among({"429", "503", "529"}),
     DYNAMO_STORE(mutable_gateway()->set_overload_status(v.count()))},
    {"max_attempts", gateways, "3", count(1, 1000),
     DYNAMO_STORE(mutable_gateway()->set_max_attempts(v.count()))},
    {"failover_timeout", gateways, "60s", duration("0s", "24h"),
     DYNAMO_STORE(mutable_gateway()->set_failover_timeout_ms(v.number))},
    {"max_pin_ttl", gateways, "1h", duration("0s", "24h"),
     DYNAMO_STORE(mutable_gateway()->set_max_pin_ttl_ms(v.number))},
    {"max_images", gateways, "16", count(1, 1024),
     DYNAMO_STORE(mutable_gateway()->mutable_images()->set_max_images(v.count()))},
    {"max_image_bytes", gateways, "20MiB", size("1KiB", "256MiB"),
     DYNAMO_STORE(mutable_gateway()->mutable_images()->set_max_bytes(v.number))},
    {"max_image_pixels", gateways, "64000000", count(1, 1000000000),
     DYNAMO_STORE(mutable_gateway()->mutable_images()->set_max_pixels(v.number))},
    {"max_image_tokens", gateways, "auto", count_or_auto(1, 1048576),
     DYNAMO_STORE(mutable_gateway()->mutable_images()->set_max_tokens(v.count()))},
    {"image_fetch_timeout", gateways, "10s", duration("10ms", "10m"),
     DYNAMO_STORE(mutable_gateway()->mutable_images()->set_fetch_timeout_ms(v.number))},
    {"image_hosts", gateways, "", host_list, store_image_hosts},
    {"image_background", gateways, "white", colour,
     DYNAMO_STORE(mutable_gateway()->mutable_images()->set_background(v.count()))},
    {"max_jobs", gateways, "256", count(1, 1048576),
     DYNAMO_STORE(mutable_gateway()->mutable_media()->set_max_jobs(v.count()))},
    {"result_ttl", gateways, "1h", duration("100ms", "720h"),
     DYNAMO_STORE(mutable_gateway()->mutable_media()->set_result_ttl_ms(v.number))},
    {"result_cache", gateways, "1GiB", size("1KiB", "16TiB"),
     DYNAMO_STORE(mutable_gateway()->mutable_media()->set_result_bytes(v.number))},
    {"record_trace", gateways, "", folder_path,
     DYNAMO_STORE(mutable_gateway()->set_record_trace(v.text))},
    {"slo_ttft", gateways, "0s", duration("0s", "24h"),
     DYNAMO_STORE(mutable_gateway()->mutable_slo()->set_ttft_ms(v.number))},
    {"slo_ttft_slowdown", gateways, "0", real(1e6),
     DYNAMO_STORE(mutable_gateway()->mutable_slo()->set_ttft_slowdown(v.real))},
    {"slo_itl", gateways, "0s", duration("0s", "24h"),
     DYNAMO_STORE(mutable_gateway()->mutable_slo()->set_itl_ms(v.number))},

    {"policy", routers, "cost", choice({"round-robin", "random", "least-loaded", "dynamo", "product", "cost"}),
     DYNAMO_STORE(mutable_router()->set_policy(v.text))},
    {"overlap_weight", routers, "1", real(1e6),
     DYNAMO_STORE(mutable_router()->set_overlap_weight(v.real)), dynamo_policy},
    {"temperature", routers, "0", real(1e6),
     DYNAMO_STORE(mutable_router()->set_temperature(v.real)), dynamo_policy},
    {"max_queue", routers, "4096", count(0, 1048576),
     DYNAMO_STORE(mutable_router()->set_max_queue(v.count()))},
    {"queue_timeout", routers, "10m", duration("10ms", "24h"),
     DYNAMO_STORE(mutable_router()->set_queue_timeout_ms(v.number))},

    {"policy", planners, "slo", choice({"slo", "dynamo"}),
     DYNAMO_STORE(mutable_planner()->set_policy(v.text))},
    {"advise_only", planners, "false", boolean,
     DYNAMO_STORE(mutable_planner()->set_advise_only(v.number != 0))},
    {"gpu_budget", planners, "auto", count_or_auto(1, 1000000),
     DYNAMO_STORE(mutable_planner()->set_gpu_budget(v.count()))},
    {"interval", planners, "10s", duration("50ms", "24h"),
     DYNAMO_STORE(mutable_planner()->set_interval_ms(v.number))},
    {"scale_down_delay", planners, "2m", duration("0s", "24h"),
     DYNAMO_STORE(mutable_planner()->set_scale_down_delay_ms(v.number))},
    {"idle_delay", planners, "10m", duration("0s", "24h"),
     DYNAMO_STORE(mutable_planner()->set_idle_delay_ms(v.number))},
    {"min_replicas", model_runners, "1", count(0, max_replicas),
     DYNAMO_STORE(set_min_replicas(v.count()))},
    {"max_replicas", model_runners, "auto", count_or_auto(1, max_replicas),
     DYNAMO_STORE(set_max_replicas(v.count()))},

    {"engine", model_runners, "native", choice({"native", "echo", "sim", "vllm", "sglang", "trtllm", "llamacpp", "openai"}),
     DYNAMO_STORE(mutable_worker()->set_engine(static_cast<pb::Engine>(v.number)))},
    {"engine", painters, "openai", choice({"openai", "sglang", "vllm-omni", "vllm", "fastvideo", "trtllm"}),
     store_diffusion_engine},
    {"urls", fronts, "", server_urls,
     DYNAMO_STORE(mutable_worker()->mutable_external()->mutable_urls()->MergeFrom(repeated_items(v))), external_engine},
    {"command", fronts, "", command_line, store_command, external_engine},
    {"engine_model", fronts, "", one_line,
     DYNAMO_STORE(mutable_worker()->mutable_external()->set_model(v.text)), external_engine},
    {"api_key_env", fronts, "", variable_name_or_none,
     DYNAMO_STORE(mutable_worker()->mutable_external()->set_api_key_env(v.text)), external_engine},
    {"engine_timeout", fronts, "10s", duration("50ms", "24h"),
     DYNAMO_STORE(mutable_worker()->mutable_external()->set_timeout_ms(v.number)), external_engine},
    {"check_version", workers, "true", boolean,
     DYNAMO_STORE(mutable_worker()->mutable_external()->set_checks_version(v.number != 0)), external_engine},
    {"cache_ttl", workers, "10m", duration("0s", "24h"),
     DYNAMO_STORE(mutable_worker()->mutable_external()->set_cache_ttl_ms(v.number)), external_engine},
    {"kv_events", workers, "", event_endpoints,
     DYNAMO_STORE(mutable_worker()->mutable_external()->mutable_kv_events()->MergeFrom(repeated_items(v))), publishing_engine},
    {"kv_replay", workers, "", event_endpoints,
     DYNAMO_STORE(mutable_worker()->mutable_external()->mutable_kv_replay()->MergeFrom(repeated_items(v))), publishing_engine},
    {"engine_api", workers, "chat", choice({"chat", "completions"}),
     DYNAMO_STORE(mutable_worker()->mutable_external()->set_takes_rendered_chats(v.number != 0)), generic_engine},
    {"job_timeout", painters, "1h", duration("10ms", "24h"),
     DYNAMO_STORE(mutable_worker()->mutable_external()->set_job_timeout_ms(v.number))},
    {"max_batch", painters, "1", count(1, 1024),
     DYNAMO_STORE(mutable_worker()->set_max_batch(v.count()))},
    {"device", model_runners | painters, "auto", device_name, store_device, real_engine},
    {"kv_cache", workers, "auto", size_or_auto("1KiB", "16TiB"), store_kv_cache, own_engine},
    {"kv_dtype", workers, "f16", choice({"f16", "f32", "int8", "fp8"}),
     DYNAMO_STORE(mutable_worker()->set_kv_dtype(v.text)), own_engine},
    {"quantize", model_runners, "none", choice({"none", "int8"}),
     DYNAMO_STORE(mutable_worker()->set_quantizes(v.number != 0)), native_engine},
    {"speculate", workers, "true", boolean,
     DYNAMO_STORE(mutable_worker()->set_speculates(v.number != 0)), own_engine},
    {"block_size", workers, "16", power_of_two(4, 512),
     DYNAMO_STORE(mutable_worker()->set_block_size(v.count()))},
    {"prefill_chunk", workers, "auto", count_or_auto(1, 8192),
     DYNAMO_STORE(mutable_worker()->set_prefill_chunk(v.count())), own_engine},
    {"max_batch", workers, "64", count(1, 1024),
     DYNAMO_STORE(mutable_worker()->set_max_batch(v.count()))},
    {"threads", model_runners | painters, "auto", count_or_auto(1, 1024),
     DYNAMO_STORE(mutable_worker()->set_threads(v.count()))},
    {"kv_lease", model_runners, "10s", duration("500ms", "24h"),
     DYNAMO_STORE(mutable_worker()->set_kv_lease_ms(v.number)), own_engine},
    {"step_timeout", model_runners, "60s", duration("10ms", "24h"),
     DYNAMO_STORE(mutable_worker()->set_step_timeout_ms(v.number))},
    {"host_cache", workers, "0", size_or_zero("16TiB"),
     DYNAMO_STORE(mutable_worker()->mutable_tiers()->set_host_bytes(v.number)), own_engine},
    {"disk_cache", workers, "0", size_or_zero("1024TiB"),
     DYNAMO_STORE(mutable_worker()->mutable_tiers()->set_disk_bytes(v.number)), own_engine},
    {"disk_cache_dir", workers, "", folder_path,
     DYNAMO_STORE(mutable_worker()->mutable_tiers()->set_disk_dir(v.text)), own_engine},
    {"object_cache", workers, "0", size_or_zero("1024TiB"),
     DYNAMO_STORE(mutable_worker()->mutable_tiers()->set_object_bytes(v.number)), own_engine},
    {"object_cache_url", workers, "", bucket_address,
     DYNAMO_STORE(mutable_worker()->mutable_tiers()->set_object_url(v.text)), own_engine},
    {"object_cache_region", workers, "us-east-1", region_name,
     DYNAMO_STORE(mutable_worker()->mutable_tiers()->set_object_region(v.text)), own_engine},
    {"embedding_cache", model_runners, "512MiB", size_or_zero("16TiB"),
     DYNAMO_STORE(mutable_worker()->set_embedding_cache_bytes(v.number)), own_engine},
    {"pin_quota", workers, "auto", size_or_auto("1024TiB"), store_pin_quota, own_engine},
    {"eviction", workers, "reuse", choice({"reuse", "lru"}),
     DYNAMO_STORE(mutable_worker()->set_eviction(static_cast<pb::Eviction>(v.number))), own_engine},
    {"peer_pull", workers, "true", boolean,
     DYNAMO_STORE(mutable_worker()->set_peer_pull(v.number != 0)), own_engine},
    {"peer_weights", model_runners, "true", boolean,
     DYNAMO_STORE(mutable_worker()->set_peer_weights(v.number != 0)), own_engine},
    {"profile", model_runners, "", profile_source,
     DYNAMO_STORE(mutable_worker()->set_profile(v.text))},
    {"gpu", model_runners, "", gpu_name,
     DYNAMO_STORE(mutable_worker()->mutable_sim()->set_gpu(v.text)), sim_engine},
    {"sim_model", model_runners, "", shape_source,
     DYNAMO_STORE(mutable_worker()->mutable_sim()->set_model(v.text)), sim_engine},
    {"weight_dtype", workers, "auto", choice({"auto", "bf16", "f16", "fp8", "fp4"}),
     DYNAMO_STORE(mutable_worker()->mutable_sim()->set_weight_dtype(v.text == "auto" ? "" : v.text)), sim_engine},
    {"tensor_parallel", fronts, "1", count(1, 1024),
     DYNAMO_STORE(mutable_worker()->mutable_parallel()->set_tensor(v.count()))},
    {"pipeline_parallel", workers, "1", count(1, 1024),
     DYNAMO_STORE(mutable_worker()->mutable_parallel()->set_pipeline(v.count())), staged_engine},
    {"expert_parallel", workers, "1", count(1, 1024),
     DYNAMO_STORE(mutable_worker()->mutable_parallel()->set_expert(v.count()))},
    {"data_parallel", workers, "1", count(1, 1024),
     DYNAMO_STORE(mutable_worker()->mutable_parallel()->set_data(v.count()))},
    {"hosts", workers, "1", count(1, 1024),
     DYNAMO_STORE(mutable_worker()->mutable_parallel()->set_hosts(v.count())), real_engine},
    {"sim_start", model_runners, "auto", duration_or_auto("24h"), store_sim_start, sim_engine},
    {"sim_kv_tokens", workers, "auto", count_or_auto(1, 2000000000),
     DYNAMO_STORE(mutable_worker()->mutable_sim()->set_kv_tokens(v.number)), sim_engine},
    {"sim_step", workers, "5ms", duration("0s", "24h"),
     DYNAMO_STORE(mutable_worker()->mutable_sim()->set_step_ms(v.number)), sim_engine},
    {"sim_prefill_rate", workers, "20000", count(1, 1000000000),
     DYNAMO_STORE(mutable_worker()->mutable_sim()->set_prefill_rate(v.count())), sim_engine},
    {"sim_decode_rate", workers, "10000", count(1, 1000000000),
     DYNAMO_STORE(mutable_worker()->mutable_sim()->set_decode_rate(v.count())), sim_engine},
    {"sim_encode_rate", model_runners, "auto", count_or_auto(1, 1000000000),
     DYNAMO_STORE(mutable_worker()->mutable_sim()->set_encode_rate(v.count())), sim_engine},
    {"sim_transfer_rate", workers, "16GiB", size("1KiB", "16TiB"),
     DYNAMO_STORE(mutable_worker()->mutable_sim()->set_transfer_rate(v.number)), sim_engine},
    // These go into the worker's model.
    {"tool_parser", gateways | workers, "auto",
     choice({"auto", "hermes", "qwen3_coder", "llama3", "mistral", "deepseek", "gpt_oss"}), nullptr},
    {"reasoning_parser", gateways | workers, "auto", choice({"auto", "none", "think", "gpt_oss"}), nullptr},
    {"served_name", model_runners | painters, "", one_line, nullptr},
    {"chat_template", workers, "", jinja_source, nullptr},
  };
  // clang-format on
  return table;
}

#undef DYNAMO_STORE

}  // namespace dynamo::graph_file
