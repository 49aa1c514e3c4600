#include "graph/supervisor/external_node.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <future>
#include <utility>

#include "actors/diffusion/diffusion_node.hpp"
#include "actors/external/fronted_worker.hpp"
#include "actors/external/placeholders.hpp"
#include "engine/model/model_outline.hpp"
#include "graph/supervisor/host_plan.hpp"
#include "graph/supervisor/machine.hpp"
#include "text/utf8.hpp"

namespace dynamo {
namespace {

using placeholder_values = std::map<std::string, std::string>;

constexpr auto loopback_address = "127.0.0.1";

const std::string& source_of(const pb::Launch& launch) {
  return launch.models().empty() ? launch.node().worker().external().source() : launch.models(0).source();
}

/// The hosts of a replica all learn where its first is.
absl::Status meet_other_hosts(const pb::Launch& launch, int port, const roster_exchange& exchange,
                              placeholder_values& values) {
  pb::RankCard card;
  card.set_rank(launch.rank());
  card.set_pid(::getpid());
  card.set_address(values.at("host"));
  card.set_port(port);
  card.set_transfer_port(std::stoi(values.at("transfer_port")));
  DYNAMO_ASSIGN_OR_RETURN(const auto roster, hosts_of(launch.node()) > 1 ? exchange(card) : pb::Roster{});
  const auto& first = roster.cards().empty() ? card : roster.cards(0);
  values["leader"] = first.address();
  values["leader_port"] = std::to_string(first.port());
  values["transfer_port"] = std::to_string(first.transfer_port());
  return absl::OkStatus();
}

absl::StatusOr<placeholder_values> values_for(const pb::Launch& launch, const roster_exchange& exchange) {
  const auto& node = launch.node();
  const auto& split = node.worker().parallel();
  const auto degree = [](std::uint32_t given) { return std::to_string(std::max(given, 1U)); };
  placeholder_values values{{"model", source_of(launch)},
                            {"host", launch.network().host().empty() ? loopback_address : launch.network().host()},
                            {"threads", degree(launch.threads())},
                            {"gpus", degree(gpus_of(node))},
                            {"tensor_parallel", degree(split.tensor())},
                            {"pipeline_parallel", degree(split.pipeline())},
                            {"data_parallel", degree(split.data())},
                            {"expert_parallel", degree(split.expert())},
                            {"hosts", degree(split.hosts())},
                            {"host_rank", std::to_string(launch.rank())},
                            {"headless", launch.rank() > 0 ? "--headless" : ""}};
  DYNAMO_ASSIGN_OR_RETURN(const auto ports,
                          external::find_free_ports(values.at("host"), external::port_placeholders.size() + 1));
  for (std::size_t index = 0; index < external::port_placeholders.size(); ++index)
    values.emplace(external::port_placeholders[index], std::to_string(ports[index]));
  DYNAMO_RETURN_IF_ERROR(meet_other_hosts(launch, ports.back(), exchange, values));
  return values;
}

external::engine_command command_for(const pb::Launch& launch, const placeholder_values& values) {
  const auto& keys = launch.node().worker();
  external::engine_command command{.words = external::fill_command(keys.external(), values),
                                   .label = fmt::format("{} {}", launch.node().name(), launch.id())};
  const auto visible = visible_gpus();
  std::vector<std::string> own;
  for (const auto gpu : launch.gpus())
    own.push_back(gpu < visible.size() ? visible[gpu] : std::to_string(gpu));
  if (keys.device().kind() != pb::Device::AUTO)
    command.variables["CUDA_VISIBLE_DEVICES"] = fmt::to_string(fmt::join(own, ","));
  command.variables["PYTHONUNBUFFERED"] = "1";
  return command;
}

absl::StatusOr<external::engine_site> site_for(const pb::Launch& launch, const roster_exchange& exchange) {
  const auto& settings = launch.node().worker().external();
  if (const auto index = static_cast<int>(launch.ordinal()); settings.command().empty()) {
    const auto entry = [index](const auto& list) { return index < list.size() ? list[index] : std::string{}; };
    return external::engine_site{
        .url = entry(settings.urls()), .events = entry(settings.kv_events()), .replay = entry(settings.kv_replay())};
  }
  DYNAMO_ASSIGN_OR_RETURN(const auto values, values_for(launch, exchange));
  const bool listens_on_host = std::ranges::any_of(
      settings.command(), [](const std::string& word) { return word == "{host}" || word == "--host={host}"; });
  const auto endpoint = [&](const char* port) {
    return external::mentions(settings, port) ? fmt::format("tcp://{}:{}", loopback_address, values.at(port)) : "";
  };
  return external::engine_site{.url = "http://" + web::authority(listens_on_host ? values.at("host") : loopback_address,
                                                                 std::stoi(values.at("port"))),
                               .command = command_for(launch, values),
                               .events = endpoint("events_port"),
                               .replay = endpoint("replay_port")};
}

absl::StatusOr<external::expectation> expectation_for(const pb::Launch& launch) {
  const auto& node = launch.node();
  external::expectation wanted{.role = node.role(), .settings = node.worker().external()};
  if (!source_of(launch).empty())
    wanted.model_names = {source_of(launch), launch.models().empty() ? node.model() : launch.models(0).name()};
  if (node.role() == pb::DIFFUSION)
    return wanted;
  const auto& folder = launch.models(0).folder();
  if (folder.empty()) {
    wanted.vocabulary = tokenizer::bytes();
    return wanted;
  }
  DYNAMO_ASSIGN_OR_RETURN(const auto outline, load_model_outline(folder));
  DYNAMO_ASSIGN_OR_RETURN(wanted.vocabulary, tokenizer::load(folder, {node.snapshot(), node.snapshot_dir()}));
  const auto tokens = static_cast<token_id>(wanted.vocabulary->vocab_size());
  wanted.vocab_size = std::max<std::int64_t>(outline.vocab_size, tokens);
  wanted.hidden_size = outline.hidden_size;
  wanted.context_tokens = outline.context_length;
  for (token_id id = 0; id < tokens; ++id)
    if (!is_utf8(wanted.vocabulary->token_bytes(id)))
      wanted.fragments.push_back(id);
  return wanted;
}

}  // namespace

absl::StatusOr<any_node> make_external_node(const pb::Launch& launch, std::shared_ptr<node_context> context,
                                            pb::Replica& record, std::function<void(pb::Replica)> announce,
                                            const roster_exchange& exchange) {
  external::front_setup setup{.context = std::move(context), .node = launch.node(), .announce = std::move(announce)};
  DYNAMO_ASSIGN_OR_RETURN(setup.wanted, expectation_for(launch));
  DYNAMO_ASSIGN_OR_RETURN(setup.site, site_for(launch, exchange));
  record.mutable_search();
  if (launch.node().role() == pb::DIFFUSION)
    return external::make_diffusion_node(std::move(setup));
  auto made = std::make_shared<external::fronted_worker>(std::move(setup));
  DYNAMO_RETURN_IF_ERROR(made->start());
  return made;
}

absl::Status run_engine_follower(const pb::Launch& launch, const roster_exchange& exchange) {
  DYNAMO_ASSIGN_OR_RETURN(const auto values, values_for(launch, exchange));
  std::promise<absl::Status> ended;
  DYNAMO_ASSIGN_OR_RETURN(const auto engine,
                          external::engine_process::start(command_for(launch, values), [&](absl::Status cause) {
                            ended.set_value(std::move(cause));
                          }));
  return ended.get_future().get();
}

}  // namespace dynamo
