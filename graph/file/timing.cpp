#include "graph/file/timing.hpp"

#include <absl/strings/numbers.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/files.hpp"
#include "base/json.hpp"
#include "engine/timing/hardware.hpp"
#include "engine/timing/model_shape.hpp"
#include "engine/timing/profile.hpp"
#include "engine/timing/worker_timing.hpp"

namespace dynamo::graph_file {
namespace {

constexpr std::size_t max_profile_bytes = std::size_t{1} << 16;

absl::Status in_printable_words(const absl::Status& cause) {
  return cause.ok() ? cause : invalid("{}", printable(message_of(cause)));
}

absl::StatusOr<timing_profile> load_profile(const setting& written) {
  const auto file = find_path(written);
  if (!file)
    return invalid("the profile {} does not exist", quote(written.text));
  DYNAMO_ASSIGN_OR_RETURN(const auto text, read_text_file(*file, max_profile_bytes));
  auto profile = parse_profile(text);
  DYNAMO_RETURN_IF_ERROR(located(file->string(), profile.status()));
  return profile;
}

/// Whether the key was left out, in which case it now reads "auto".
bool leave_open(resolved_node& worker, std::string_view name) {
  auto& key = *std::ranges::find(worker.keys, name, &resolved_key::name);
  if (!key.place)
    key.content = {"auto"};
  return !key.place;
}

/// Nothing if that takes a model which is not on this host yet, or the worker is not simulated.
absl::StatusOr<std::optional<worker_timing>> timing_so_far(const resolved_node& node, const resolved_graph& graph) {
  if (!node.is_worker() || node.spec.worker().engine() != pb::SIM)
    return std::nullopt;
  auto settings = node.spec.worker();
  const auto& source = std::ranges::find(graph.models, node.spec.model(), &pb::Model::key)->source();
  std::string folder;
  if (settings.sim().model().empty() && !source.empty()) {
    if (settings.sim().gpu().empty())
      return std::nullopt;
    if (std::error_code ignored; std::filesystem::is_directory(source, ignored))
      folder = source;
    else if (known_model(source))
      settings.mutable_sim()->set_model(source);
    else
      return std::nullopt;
  }
  auto timing = timing_of(settings, folder);
  DYNAMO_RETURN_IF_ERROR(located(node.place_of("gpu"), in_printable_words(timing.status())));
  return *std::move(timing);
}

}  // namespace

std::string profile_as_json(const yaml_value& map) {
  auto fields = json::object();
  for (const auto& field : map.children) {
    double number = 0;
    if (field.key != "description" && absl::SimpleAtod(field.text, &number) && std::isfinite(number))
      fields[field.key] = number;
    else
      fields[field.key] = field.type == yaml_type::scalar ? json(field.text) : json{};
  }
  return dump_json(fields);
}

absl::StatusOr<value> profile_source(const setting& written) {
  if (written.text.empty())
    return value{};
  const auto profile = written.text.starts_with('{') ? parse_profile(written.text) : load_profile(written);
  DYNAMO_RETURN_IF_ERROR(in_printable_words(profile.status()));
  return value{format_profile(*profile)};
}

absl::StatusOr<value> gpu_name(const setting& written) {
  if (written.text.empty())
    return value{};
  DYNAMO_ASSIGN_OR_RETURN(const auto gpu, find_hardware(written.text));
  return value{std::string{gpu.name}};
}

absl::StatusOr<value> shape_source(const setting& written) {
  if (written.text.empty())
    return value{};
  DYNAMO_RETURN_IF_ERROR(one_line(written).status());
  auto source = find_path(written).value_or(written.text).string();
  DYNAMO_RETURN_IF_ERROR(in_printable_words(find_model_shape(source).status()));
  return value{std::move(source)};
}

absl::Status settle_timing_keys(resolved_node& worker) {
  auto& settings = *worker.spec.mutable_worker();
  if (settings.engine() != pb::SIM) {
    if (settings.kv_dtype() == "fp8")
      return invalid("{}: kv_dtype fp8 works only with 'engine: sim'; use int8, f16 or f32",
                     worker.place_of("kv_dtype"));
    return absl::OkStatus();
  }
  auto& sim = *settings.mutable_sim();
  const bool has_gpu = !sim.gpu().empty();
  if (!has_gpu && !sim.weight_dtype().empty())
    return invalid("{}: weight_dtype needs a gpu", worker.place_of("weight_dtype"));
  if (sim.kv_tokens() > 0 && !settings.kv_cache_is_auto())
    return invalid("{}: kv_cache and sim_kv_tokens ({}) both size the pool; remove one, or set sim_kv_tokens to auto",
                   worker.place_of("kv_cache"), worker.place_of("sim_kv_tokens"));
  if ((has_gpu || sim.kv_tokens() > 0) && settings.kv_cache_is_auto())
    settings.clear_kv_cache_bytes();
  if ((has_gpu || !settings.profile().empty()) && leave_open(worker, "sim_transfer_rate"))
    sim.clear_transfer_rate();
  return absl::OkStatus();
}

absl::Status check_timing(const resolved_graph& graph) {
  std::vector<std::optional<worker_timing>> timings;
  for (const auto& node : graph.nodes) {
    DYNAMO_ASSIGN_OR_RETURN(timings.emplace_back(), timing_so_far(node, graph));
  }
  for (const auto& edge : graph.edges) {
    const auto& from = timings[edge.from];
    const auto& to = timings[edge.to];
    if (from && to && from->kv_token_bytes != to->kv_token_bytes)
      return invalid("{}: a token's KV takes {} bytes in {} but {} in {}; both nodes need the same sim_model",
                     edge.place, from->kv_token_bytes, quote(graph.nodes[edge.from].spec.name()), to->kv_token_bytes,
                     quote(graph.nodes[edge.to].spec.name()));
  }
  return absl::OkStatus();
}

}  // namespace dynamo::graph_file
