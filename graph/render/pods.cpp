// The pod that runs one replica of a node, or one host of it.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/checksum.hpp"
#include "graph/render/deployment.hpp"
#include "graph/supervisor/host_plan.hpp"

namespace dynamo::render {
namespace {

constexpr int probe_port = 9090;
constexpr int image_user = 65532;

/// For Services to stop sending a gateway new connections.
constexpr int unlisting_seconds = 5;

/// Beyond the drain, for the process to leave.
constexpr int leaving_seconds = 10;

constexpr auto program_folder = "/opt/dynamo";

int gpus_in_pod(const pb::NodeSpec& node) {
  return takes_cores(node) && node.worker().device().kind() != pb::Device::CPU ? local_gpus(node) : 0;
}

json from_field(const char* name, const char* path) {
  return {{"name", name}, {"valueFrom", {{"fieldRef", {{"fieldPath", path}}}}}};
}

json probe_of(const char* path, const char* port, int period_seconds, int failures) {
  return {{"httpGet", {{"path", path}, {"port", port}}},
          {"periodSeconds", period_seconds},
          {"timeoutSeconds", 5},
          {"failureThreshold", failures}};
}

class pod_builder {
public:
  pod_builder(const deployment& plan, const graph_file::resolved_node& node)
      : plan_{plan}, node_{node}, spec_{node.spec} {}

  json build() {
    pod_["serviceAccountName"] = account_of(plan_, spec_);
    // Kubernetes would make variables such as VLLM_PORT out of the names of Services.
    pod_["enableServiceLinks"] = false;
    const auto drain_ms = node_.is_gateway() ? spec_.gateway().drain_timeout_ms() : spec_.drain_timeout_ms();
    pod_["terminationGracePeriodSeconds"] =
        (drain_ms + 999) / 1000 + leaving_seconds + (node_.is_gateway() ? unlisting_seconds : 0);
    pod_["securityContext"] = {{"fsGroup", image_user}, {"seccompProfile", {{"type", "RuntimeDefault"}}}};
    container_["name"] = "dynamo";
    add_program();
    add_arguments();
    add_probes();
    add_resources();
    add_volumes();
    pod_["containers"].push_back(container_);
    return pod_;
  }

private:
  static json confinement() {
    return {{"runAsNonRoot", true}, {"allowPrivilegeEscalation", false}, {"capabilities", {{"drop", {"ALL"}}}}};
  }

  void mount(const std::string& name, const std::string& path, json source) {
    json volume{{"name", name}};
    volume.update(source);
    pod_["volumes"].push_back(std::move(volume));
    container_["volumeMounts"].push_back({{"name", name}, {"mountPath", path}});
  }

  /// An engine's own image lacks our program, so that is copied in first.
  void add_program() {
    const auto& own = node_.key("image").content.text;
    container_["image"] = !own.empty()                                ? own
                          : computes(spec_) && gpus_in_pod(spec_) > 0 ? plan_.gpu_image
                                                                      : plan_.image;
    if (own.empty() || !launches_engine(spec_)) {
      container_["securityContext"] = confinement();
      return;
    }
    container_["command"] = json::array({std::string{program_folder} + "/bin/dynamo-run"});
    container_["securityContext"]["allowPrivilegeEscalation"] = false;
    mount("program", program_folder, {{"emptyDir", json::object()}});
    pod_["initContainers"].push_back(
        {{"name", "copy-program"},
         {"image", plan_.image},
         {"command", {"cp", "-R", std::string{program_folder} + "/.", "/program"}},
         {"securityContext", confinement()},
         {"volumeMounts", json::array({{{"name", "program"}, {"mountPath", "/program"}}})}});
  }

  /// Kubernetes expands $(NAME) in these, so nothing from the graph is here but the node's name.
  void add_arguments() {
    std::vector<std::string> words{"/etc/dynamo/graph/graph.yaml", "--only=" + spec_.name(),
                                   "--discovery=" + plan_.where.url(), "--advertise=$(DYNAMO_POD_IP)",
                                   "--certs=/etc/dynamo/certificates"};
    words.push_back(node_.is_gateway() ? "--http-host=$(DYNAMO_HTTP_HOST)"
                                       : fmt::format("--probe-port={}", probe_port));
    auto& variables = container_["env"];
    variables = {from_field("DYNAMO_POD_IP", "status.podIP"), from_field("DYNAMO_POD_NAME", "metadata.name"),
                 from_field("DYNAMO_POD_UID", "metadata.uid")};
    if (node_.is_gateway())
      variables.push_back(
          {{"name", "DYNAMO_HTTP_HOST"}, {"value", node_.is_set("host") ? spec_.gateway().host() : "0.0.0.0"}});
    if (account_of(plan_, spec_) == plan_.name_of("worker")) {
      variables.push_back(from_field("DYNAMO_POD_NODE", "spec.nodeName"));
      for (const auto& [name, key] : plan_.label_keys)
        words.push_back(fmt::format("--label={}=@{}", name, key));
    }
    if (hosts_of(spec_) > 1 && plan_.where.uses_grove) {
      words.emplace_back("--label=gang=$(GROVE_PCSG_INDEX)");
    } else if (hosts_of(spec_) > 1) {
      variables.push_back(from_field("DYNAMO_POD_INDEX", "metadata.labels['apps.kubernetes.io/pod-index']"));
      words.emplace_back("--label=ordinal=$(DYNAMO_POD_INDEX)");
    }
    container_["args"] = words;
    container_["envFrom"].push_back({{"secretRef", {{"name", plan_.name_of("env")}, {"optional", true}}}});
  }

  void add_probes() {
    const auto* port = node_.is_gateway() ? "http" : "probes";
    container_["ports"].push_back(
        {{"name", port}, {"containerPort", node_.is_gateway() ? spec_.gateway().port() : probe_port}});
    // /live answers while a model loads, so no start-up probe has to guess how long that takes.
    container_["livenessProbe"] = probe_of("/live", port, 10, 6);
    container_["readinessProbe"] = probe_of("/health", port, 2, 3);
    if (!spec_.gateway().access().tls_key().empty())
      for (const auto* probe : {"livenessProbe", "readinessProbe"})
        container_[probe]["httpGet"]["scheme"] = "HTTPS";
    if (node_.is_gateway())
      container_["lifecycle"]["preStop"]["sleep"]["seconds"] = unlisting_seconds;
  }

  void add_resources() {
    const int gpus = gpus_in_pod(spec_);
    const auto threads = takes_cores(spec_) ? spec_.worker().threads() * local_ranks(spec_) : 0;
    auto& resources = container_["resources"];
    resources["requests"]["cpu"] =
        takes_cores(spec_) ? std::to_string(std::max<std::uint32_t>({threads, static_cast<std::uint32_t>(gpus), 1}))
                           : "500m";
    if (gpus == 0)
      return;
    resources["limits"]["nvidia.com/gpu"] = std::to_string(gpus);
    pod_["tolerations"].push_back({{"key", "nvidia.com/gpu"}, {"operator", "Exists"}, {"effect", "NoSchedule"}});
    if (plan_.has_compute_domain) {
      pod_["resourceClaims"].push_back({{"name", "channel"}, {"resourceClaimTemplateName", plan_.name_of("channel")}});
      resources["claims"].push_back({{"name", "channel"}});
    }
  }

  void add_volumes() {
    const auto secret = plan_.certificate_secret.empty() ? plan_.name_of("certificates") : plan_.certificate_secret;
    mount("graph", "/etc/dynamo/graph", {{"configMap", {{"name", plan_.name_of("graph")}}}});
    mount("certificates", "/etc/dynamo/certificates", {{"secret", {{"secretName", secret}, {"defaultMode", 0440}}}});
    if (takes_cores(spec_))  // NCCL and PyTorch need more than a container's 64 MiB.
      mount("shared-memory", "/dev/shm", {{"emptyDir", {{"medium", "Memory"}}}});
    for (std::size_t index = 0; index < plan_.volumes.size(); ++index)
      mount(fmt::format("claim-{}", index), plan_.volumes[index].path,
            {{"persistentVolumeClaim", {{"claimName", plan_.volumes[index].name}}}});
    const auto& disk = spec_.worker().tiers().disk_dir();
    const auto holds_disk = [&](const volume_claim& claim) { return (disk + '/').starts_with(claim.path + '/'); };
    if (!disk.empty() && std::ranges::none_of(plan_.volumes, holds_disk))
      mount("disk-cache", disk, {{"emptyDir", json::object()}});
  }

  const deployment& plan_;
  const graph_file::resolved_node& node_;
  const pb::NodeSpec& spec_;
  json pod_;
  json container_;
};

}  // namespace

/// A pod reads its graph and its certificates when it starts, so a change of either must replace it.
json pod_annotations(const deployment& plan) {
  auto all = plan.graph_text;
  for (const auto& [file, content] : plan.certificates)
    all += content;
  return {{"dynamo/revision", fmt::format("{:016x}", checksum(std::as_bytes(std::span{all})))}};
}

json pod_spec(const deployment& plan, const graph_file::resolved_node& node) {
  return pod_builder{plan, node}.build();
}

}  // namespace dynamo::render
