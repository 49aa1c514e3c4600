#include "graph/file/keys.hpp"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <array>

#include "base/units.hpp"
#include "graph/api/kinds.hpp"
#include "graph/file/ranks.hpp"
#include "graph/file/timing.hpp"

namespace dynamo::graph_file {
namespace {

constexpr std::size_t max_name_bytes = 63;

struct kind_row {
  std::string_view name;
  std::optional<pb::Role> role;  // Nothing for a kind that this version lacks.
};

constexpr auto kind_table = std::to_array<kind_row>({
    {"gateway", pb::GATEWAY},
    {"router", pb::ROUTER},
    {"encode", pb::ENCODE},
    {"prefill", pb::PREFILL},
    {"decode", pb::DECODE},
    {"planner", pb::PLANNER},
    {"diffusion", std::nullopt},
});

using role_set = unsigned;
constexpr role_set gateways = 1U << pb::GATEWAY;
constexpr role_set stages = 1U << pb::STAGE;
constexpr role_set routers = 1U << pb::ROUTER;
constexpr role_set planners = 1U << pb::PLANNER;
constexpr role_set workers = 1U << pb::PREFILL | 1U << pb::DECODE;
constexpr role_set model_runners = workers | 1U << pb::ENCODE;
constexpr role_set every_role = ~0U;
constexpr role_set supervised = every_role & ~gateways;

/// Another key of the node, earlier in the table, and the value that it must have.
struct condition {
  std::string_view key;
  std::string_view text;
};

constexpr condition dynamo_policy{"policy", "dynamo"};
constexpr condition sim_engine{"engine", "sim"};
constexpr condition native_engine{"engine", "native"};

struct key_row {
  std::string_view name;
  role_set roles;
  std::string_view fallback;
  value_reader read;
  void (*store)(pb::NodeSpec&, const value&);
  std::optional<condition> only_with = std::nullopt;

  bool suits(pb::Role role) const { return (roles >> role & 1U) != 0; }
};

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

/// Every key but `kind` and `model`. Choices that stand for an enum are in the order of its values.
const std::vector<key_row>& key_table() {
  // clang-format off
  static const std::vector<key_row> table{
    {"replicas", every_role, "1", count(0, max_replicas),
     DYNAMO_STORE(set_replicas(v.count()))},
    {"placement", every_role, "thread", choice({"thread", "process"}),
     DYNAMO_STORE(set_placement(static_cast<pb::Placement>(v.number)))},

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

    {"engine", model_runners, "native", choice({"native", "echo", "sim"}, {"vllm", "sglang", "trtllm", "llamacpp", "openai"}),
     DYNAMO_STORE(mutable_worker()->set_engine(static_cast<pb::Engine>(v.number)))},
    {"device", model_runners, "auto", device_name, store_device, native_engine},
    {"kv_cache", workers, "auto", size_or_auto("1KiB", "16TiB"), store_kv_cache},
    {"kv_dtype", workers, "f16", choice({"f16", "f32", "fp8"}),
     DYNAMO_STORE(mutable_worker()->set_kv_dtype(v.text))},
    {"block_size", workers, "16", power_of_two(4, 512),
     DYNAMO_STORE(mutable_worker()->set_block_size(v.count()))},
    {"prefill_chunk", workers, "auto", count_or_auto(1, 8192),
     DYNAMO_STORE(mutable_worker()->set_prefill_chunk(v.count()))},
    {"max_batch", workers, "64", count(1, 1024),
     DYNAMO_STORE(mutable_worker()->set_max_batch(v.count()))},
    {"threads", model_runners, "auto", count_or_auto(1, 1024),
     DYNAMO_STORE(mutable_worker()->set_threads(v.count()))},
    {"kv_lease", model_runners, "10s", duration("500ms", "24h"),
     DYNAMO_STORE(mutable_worker()->set_kv_lease_ms(v.number))},
    {"step_timeout", model_runners, "60s", duration("10ms", "24h"),
     DYNAMO_STORE(mutable_worker()->set_step_timeout_ms(v.number))},
    {"host_cache", workers, "0", size_or_zero("16TiB"),
     DYNAMO_STORE(mutable_worker()->mutable_tiers()->set_host_bytes(v.number))},
    {"disk_cache", workers, "0", size_or_zero("1024TiB"),
     DYNAMO_STORE(mutable_worker()->mutable_tiers()->set_disk_bytes(v.number))},
    {"disk_cache_dir", workers, "", folder_path,
     DYNAMO_STORE(mutable_worker()->mutable_tiers()->set_disk_dir(v.text))},
    {"object_cache", workers, "0", size_or_zero("1024TiB"),
     DYNAMO_STORE(mutable_worker()->mutable_tiers()->set_object_bytes(v.number))},
    {"object_cache_url", workers, "", bucket_address,
     DYNAMO_STORE(mutable_worker()->mutable_tiers()->set_object_url(v.text))},
    {"object_cache_region", workers, "us-east-1", region_name,
     DYNAMO_STORE(mutable_worker()->mutable_tiers()->set_object_region(v.text))},
    {"embedding_cache", model_runners, "512MiB", size_or_zero("16TiB"),
     DYNAMO_STORE(mutable_worker()->set_embedding_cache_bytes(v.number))},
    {"pin_quota", workers, "auto", size_or_auto("1024TiB"), store_pin_quota},
    {"eviction", workers, "reuse", choice({"reuse", "lru"}),
     DYNAMO_STORE(mutable_worker()->set_eviction(static_cast<pb::Eviction>(v.number)))},
    {"peer_pull", workers, "true", boolean,
     DYNAMO_STORE(mutable_worker()->set_peer_pull(v.number != 0))},
    {"peer_weights", model_runners, "true", boolean,
     DYNAMO_STORE(mutable_worker()->set_peer_weights(v.number != 0))},
    {"profile", model_runners, "", profile_source,
     DYNAMO_STORE(mutable_worker()->set_profile(v.text))},
    {"gpu", model_runners, "", gpu_name,
     DYNAMO_STORE(mutable_worker()->mutable_sim()->set_gpu(v.text)), sim_engine},
    {"sim_model", model_runners, "", shape_source,
     DYNAMO_STORE(mutable_worker()->mutable_sim()->set_model(v.text)), sim_engine},
    {"weight_dtype", workers, "auto", choice({"auto", "bf16", "f16", "fp8", "fp4"}),
     DYNAMO_STORE(mutable_worker()->mutable_sim()->set_weight_dtype(v.text == "auto" ? "" : v.text)), sim_engine},
    {"tensor_parallel", workers, "1", count(1, 1024),
     DYNAMO_STORE(mutable_worker()->mutable_parallel()->set_tensor(v.count()))},
    {"pipeline_parallel", workers, "1", count(1, 1024),
     DYNAMO_STORE(mutable_worker()->mutable_parallel()->set_pipeline(v.count())), sim_engine},
    {"expert_parallel", workers, "1", count(1, 1024),
     DYNAMO_STORE(mutable_worker()->mutable_parallel()->set_expert(v.count()))},
    {"data_parallel", workers, "1", count(1, 1024),
     DYNAMO_STORE(mutable_worker()->mutable_parallel()->set_data(v.count()))},
    {"hosts", workers, "1", count(1, 1024),
     DYNAMO_STORE(mutable_worker()->mutable_parallel()->set_hosts(v.count())), native_engine},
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
    // These two go into the worker's model.
    {"served_name", workers, "", one_line, nullptr},
    {"chat_template", workers, "", jinja_source, nullptr},
  };
  // clang-format on
  return table;
}

#undef DYNAMO_STORE

const key_row* find_row(std::string_view key) {
  const auto found = std::ranges::find(key_table(), key, &key_row::name);
  return found == key_table().end() ? nullptr : &*found;
}

std::string with_article(std::string_view kind) {
  return fmt::format("{} {}", kind.find_first_of("aeio") == 0 ? "an" : "a", kind);
}

absl::Status unknown_key(std::string_view key, std::string_view kind, const names& known) {
  DYNAMO_RETURN_IF_ERROR(refuse_reserved_key(key));
  for (const auto& [brief, full] :
       {std::pair{"tp", "tensor_parallel"}, {"ep", "expert_parallel"}, {"dp", "data_parallel"}})
    if ((key == brief || (key != full && key.starts_with(full))) && is_among(full, known))
      return invalid("unknown key {} for {} node; did you mean '{}'?", quote(key), with_article(kind), full);
  if (const auto colon = key.find(':'); colon != std::string_view::npos && is_among(key.substr(0, colon), known))
    return invalid("{} needs a space after its colon", quote(key));
  if (find_row(key) == nullptr)
    return invalid("unknown key {} for {} node{}", quote(key), with_article(kind), suggest(key, known));
  names owners;
  for (const auto& [name, role] : kind_table) {
    const auto takes_key = [&, role = role](const key_row& row) { return row.name == key && role && row.suits(*role); };
    if (std::ranges::any_of(key_table(), takes_key))
      owners.push_back(name);
  }
  if (owners.empty())
    return invalid("{} is a key of a kind that a program registers, not of {} node", quote(key), with_article(kind));
  return invalid("{} is a key of {} node, not of {} node", quote(key), with_article(one_of(owners)),
                 with_article(kind));
}

absl::Status check_keys(const node_description& node, const pb::NodeSpec& spec,
                        const std::vector<std::string>& declared) {
  names known{"kind", "model"};
  for (const auto& row : key_table()) {
    if (row.suits(spec.role()) && std::ranges::find(declared, row.name) == declared.end())
      known.push_back(row.name);
  }
  known.insert(known.end(), declared.begin(), declared.end());
  for (const auto& written : node.settings) {
    if (!is_among(written.key, known))
      return located(written.place, unknown_key(written.key, spec.kind(), known));
  }
  return absl::OkStatus();
}

absl::Status read_kind(const node_description& node, pb::NodeSpec& spec) {
  const auto* written = node.find("kind");
  if (written == nullptr) {
    for (const auto& other : node.settings) {
      if (nearest(other.key, {"kind"}) || other.key == "type")
        return invalid("{}: unknown key {}; did you mean 'kind'?", other.place, quote(other.key));
    }
    return invalid("{}: the node {} needs a kind, such as 'kind: {}'", node.place, quote(node.name),
                   role_of_kind(node.name).ok() ? node.name : "decode");
  }
  DYNAMO_ASSIGN_OR_RETURN(const auto kind, read_value(*written, any_text));
  const auto role = role_of_kind(kind.text);
  DYNAMO_RETURN_IF_ERROR(located(written->place, role.status()));
  spec.set_kind(kind.text);
  spec.set_role(*role);
  return absl::OkStatus();
}

/// Stores the row's value in the spec, and lists the key if it applies. A registered kind's own key hides ours.
absl::Status resolve_key(const key_row& row, const node_description& node, bool is_hidden, resolved_node& result) {
  const setting fallback{.key = std::string{row.name}, .text = std::string{row.fallback}};
  const auto* written = is_hidden ? nullptr : node.find(row.name);
  const auto& needed = row.only_with;
  const bool applies = !needed || result.key(needed->key).content.text == needed->text;
  if (needed && !applies && written != nullptr) {
    DYNAMO_RETURN_IF_ERROR(located(written->place, refuse_reserved_key(row.name)));
    return invalid("{}: {} works only with '{}: {}', and the {} of {} is {}", written->place, row.name, needed->key,
                   needed->text, needed->key, quote(node.name), result.key(needed->key).content.text);
  }
  DYNAMO_ASSIGN_OR_RETURN(auto content, read_value(written != nullptr ? *written : fallback, row.read));
  if (row.store != nullptr)
    row.store(result.spec, content);
  if (applies && !is_hidden)
    result.keys.push_back(
        {fallback.key, std::move(content), written != nullptr ? std::optional{written->place} : std::nullopt});
  return absl::OkStatus();
}

/// A tier that has a size must be told where to keep its blocks. Simulated workers keep none.
absl::Status check_tier(const resolved_node& worker, std::string_view size, std::string_view location,
                        std::string_view meaning) {
  if (worker.spec.worker().engine() == pb::SIM || worker.key(size).content.number == 0 ||
      !worker.key(location).content.text.empty())
    return absl::OkStatus();
  return invalid("{}: {} needs {}, {}", worker.place_of(size), size, location, meaning);
}

}  // namespace

const resolved_key& resolved_node::key(std::string_view name) const {
  const auto found = std::ranges::find(keys, name, &resolved_key::name);
  DYNAMO_ASSERT(found != keys.end());
  return *found;
}

const std::string& resolved_node::place_of(std::string_view name) const {
  const auto& set_at = key(name).place;
  return set_at ? *set_at : place;
}

absl::StatusOr<resolved_node> resolve_node(const node_description& node) {
  DYNAMO_RETURN_IF_ERROR(located(node.place, check_name(node.name)));
  resolved_node result{.place = node.place};
  result.spec.set_name(node.name);
  DYNAMO_RETURN_IF_ERROR(read_kind(node, result.spec));
  const auto declared = find_kind(result.spec.kind()).value_or(registered_kind{}).keys;
  DYNAMO_RETURN_IF_ERROR(check_keys(node, result.spec, declared));

  for (const auto& row : key_table()) {
    if (row.suits(result.spec.role()))
      DYNAMO_RETURN_IF_ERROR(resolve_key(row, node, std::ranges::find(declared, row.name) != declared.end(), result));
  }
  if (result.is_encoder() && result.spec.worker().engine() == pb::ECHO)
    return invalid("{}: the echo engine has no vision tower, so an encode node cannot run it; use native or sim",
                   result.place_of("engine"));
  DYNAMO_RETURN_IF_ERROR(settle_ranks(result));
  if (result.is_worker()) {
    DYNAMO_RETURN_IF_ERROR(settle_timing_keys(result));
    const auto& tiers = result.spec.worker().tiers();
    if (tiers.host_bytes() > 0 && tiers.pin_bytes() > tiers.host_bytes())
      return invalid("{}: a pin_quota of {} is more than the host_cache of {}, which holds the pins",
                     result.place_of("pin_quota"), format_bytes(tiers.pin_bytes()), format_bytes(tiers.host_bytes()));
    DYNAMO_RETURN_IF_ERROR(check_tier(result, "disk_cache", "disk_cache_dir", "the folder for its files"));
    DYNAMO_RETURN_IF_ERROR(
        check_tier(result, "object_cache", "object_cache_url", "such as http://localhost:8333/BUCKET"));
  }
  for (const auto& key : declared) {
    if (const auto* written = node.find(key)) {
      DYNAMO_ASSIGN_OR_RETURN(auto content, read_value(*written, any_text));
      (*result.spec.mutable_stage())[key] = content.text;
      result.keys.push_back({key, std::move(content), written->place});
    }
  }
  if (const auto* written = node.find("model"))
    result.model = *written;
  return result;
}

absl::StatusOr<pb::Role> role_of_kind(const std::string& kind) {
  names known;
  for (const auto& [name, role] : kind_table) {
    if (name == kind && !role)
      return unsupported("the kind " + quote(kind));
    if (name == kind)
      return *role;
    if (role)
      known.push_back(name);
  }
  const auto registered = registered_kinds();
  if (std::ranges::find(registered, kind) != registered.end())
    return pb::STAGE;
  known.insert(known.end(), registered.begin(), registered.end());
  return invalid("unknown kind {}{}", quote(kind), suggest(kind, known));
}

bool is_reserved_kind(std::string_view kind) {
  return std::ranges::find(kind_table, kind, &kind_row::name) != kind_table.end();
}

bool is_node_key(std::string_view key) {
  return is_common_key(key) || find_row(key) != nullptr;
}

bool is_common_key(std::string_view key) {
  const auto* row = find_row(key);
  return key == "kind" || key == "model" || (row != nullptr && row->roles == every_role);
}

absl::Status refuse_reserved_key(std::string_view key) {
  if (key.starts_with("lora") || key.ends_with("_lora") || key == "adapters")
    return unsupported(fmt::format("LoRA (the key {})", quote(key)));
  if (key.starts_with("pipeline") || key == "pp")
    return invalid("{}; only a worker with 'engine: sim' takes pipeline_parallel",
                   message_of(unsupported(fmt::format("pipeline parallelism (the key {})", quote(key)))));
  return absl::OkStatus();
}

absl::Status check_name(std::string_view name) {
  const auto is_allowed = [](unsigned char c) { return absl::ascii_isalnum(c) || c == '_' || c == '-'; };
  if (name.empty() || name.size() > max_name_bytes || !absl::ascii_isalpha(static_cast<unsigned char>(name.front())) ||
      !std::ranges::all_of(name, is_allowed))
    return invalid("the name {} must start with a letter and hold at most {} ASCII letters, digits, '_' and '-'",
                   quote(name), max_name_bytes);
  return absl::OkStatus();
}

}  // namespace dynamo::graph_file
