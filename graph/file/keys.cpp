#include "graph/file/keys.hpp"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <array>

#include "actors/topology.hpp"
#include "base/units.hpp"
#include "graph/api/kinds.hpp"
#include "graph/file/external.hpp"
#include "graph/file/key_table.hpp"
#include "graph/file/ranks.hpp"
#include "graph/file/timing.hpp"

namespace dynamo::graph_file {
namespace {

constexpr std::size_t max_name_bytes = 63;

struct kind_row {
  std::string_view name;
  pb::Role role;
};

constexpr auto kind_table = std::to_array<kind_row>({
    {"gateway", pb::GATEWAY},
    {"router", pb::ROUTER},
    {"encode", pb::ENCODE},
    {"prefill", pb::PREFILL},
    {"decode", pb::DECODE},
    {"planner", pb::PLANNER},
    {"diffusion", pb::DIFFUSION},
});

const key_row* find_row(std::string_view key) {
  const auto found = std::ranges::find(key_table(), key, &key_row::name);
  return found == key_table().end() ? nullptr : &*found;
}

std::string with_article(std::string_view kind) {
  return fmt::format("{} {}", kind.find_first_of("aeio") == 0 ? "an" : "a", kind);
}

absl::Status unknown_key(std::string_view key, std::string_view kind, const names& known) {
  DYNAMO_RETURN_IF_ERROR(refuse_reserved_key(key));
  for (const auto& [elsewhere, full] : {std::pair{"tp", "tensor_parallel"},
                                        {"ep", "expert_parallel"},
                                        {"dp", "data_parallel"},
                                        {"kv_cache_dtype", "kv_dtype"},
                                        {"quantization", "quantize"}})
    if ((key == elsewhere || (key != full && key.starts_with(full))) && is_among(full, known))
      return invalid("unknown key {} for {} node; did you mean '{}'?", quote(key), with_article(kind), full);
  if (const auto colon = key.find(':'); colon != std::string_view::npos && is_among(key.substr(0, colon), known))
    return invalid("{} needs a space after its colon", quote(key));
  if (find_row(key) == nullptr)
    return invalid("unknown key {} for {} node{}", quote(key), with_article(kind), suggest(key, known));
  names owners;
  for (const auto& [name, role] : kind_table) {
    const auto takes_key = [&, role = role](const key_row& row) { return row.name == key && row.suits(role); };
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
  // Every engine of a diffusion node is external.
  const auto& needed = result.is_diffusion() ? std::nullopt : row.only_with;
  const bool applies = !needed || is_among(result.key(needed->key).content.text, needed->texts);
  if (needed && !applies && written != nullptr) {
    DYNAMO_RETURN_IF_ERROR(located(written->place, refuse_reserved_key(row.name)));
    return invalid("{}: {} works only with '{}: {}', and the {} of {} is {}", written->place, row.name, needed->key,
                   one_of(needed->texts), needed->key, quote(node.name), result.key(needed->key).content.text);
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

/// Only the CPU has kernels for int8, so it is what `device: auto` then means.
absl::Status settle_int8(resolved_node& node) {
  const auto& worker = node.spec.worker();
  if (worker.engine() != pb::NATIVE || (!worker.quantizes() && worker.kv_dtype() != "int8"))
    return absl::OkStatus();
  if (worker.device().kind() == pb::Device::CUDA)
    return invalid("{}: '{}: int8' works only on the CPU", node.place_of("device"),
                   worker.quantizes() ? "quantize" : "kv_dtype");
  node.spec.mutable_worker()->mutable_device()->set_kind(pb::Device::CPU);
  node.overrule_default("device", {.text = "cpu"});
  return absl::OkStatus();
}

}  // namespace

const resolved_key* resolved_node::find(std::string_view name) const {
  const auto found = std::ranges::find(keys, name, &resolved_key::name);
  return found == keys.end() ? nullptr : &*found;
}

const resolved_key& resolved_node::key(std::string_view name) const {
  DYNAMO_ASSERT(find(name) != nullptr);
  return *find(name);
}

void resolved_node::overrule_default(std::string_view name, value content) {
  std::ranges::find(keys, name, &resolved_key::name)->content = std::move(content);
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
  DYNAMO_RETURN_IF_ERROR(settle_external(result));
  DYNAMO_RETURN_IF_ERROR(settle_int8(result));
  DYNAMO_RETURN_IF_ERROR(settle_ranks(result));
  if (result.is_worker() && !is_external(result.spec.worker().engine())) {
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
    if (name == kind)
      return role;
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
    return invalid("{}; only a worker with 'engine: sim' or an external one takes pipeline_parallel",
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
