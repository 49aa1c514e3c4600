#include "graph/cli/render.hpp"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <nlohmann/json.hpp>

#include "base/files.hpp"
#include "graph/cli/console.hpp"
#include "graph/render/deployment.hpp"
#include "graph/render/yaml_text.hpp"
#include "graph/supervisor/host_plan.hpp"
#include "transport/certificates.hpp"

namespace dynamo::cli {
namespace {

namespace fs = std::filesystem;
using graph_file::quote;

constexpr auto render_usage = R"(
Usage: dynamo-run render GRAPH --target kubernetes|grove [OPTIONS]
)";

constexpr auto render_examples = R"(Examples:
  dynamo-run certs certs
  dynamo-run render configs/disaggregated.yaml --target kubernetes --certs certs | kubectl apply -f -
  dynamo-run render configs/nvl72.yaml --target grove --compute-domain --certs certs > r1.yaml)";

std::string value_or(const arguments& given, const std::string& flag, const std::string& fallback) {
  return given.find(flag) != nullptr ? *given.find(flag) : fallback;
}

bool has_only(std::string_view text, std::string_view punctuation) {
  return !text.empty() && std::ranges::all_of(text, [&](char c) {
    return absl::ascii_isalnum(static_cast<unsigned char>(c)) || punctuation.find(c) != std::string_view::npos;
  });
}

absl::Status read_certificates(const fs::path& folder, render::deployment& plan) {
  DYNAMO_RETURN_IF_ERROR(graph_file::located("--certs", check_certificates(folder)));
  for (const auto* file : {authority_file, certificate_file, key_file}) {
    DYNAMO_ASSIGN_OR_RETURN(plan.certificates[file], read_text_file(folder / file, std::size_t{1} << 18U));
  }
  return absl::OkStatus();
}

absl::Status choose_certificates(const arguments& given, render::deployment& plan) {
  const auto* folder = given.find("--certs");
  if (folder != nullptr && !plan.certificate_secret.empty())
    return invalid("--certs and --secret both say where the certificates are; give one");
  if (folder != nullptr)
    return read_certificates(graph_file::expand_home(*folder), plan);
  if (!plan.certificate_secret.empty())
    return absl::OkStatus();
  auto fresh = (fs::temp_directory_path() / "dynamo-XXXXXX").string();
  if (::mkdtemp(fresh.data()) == nullptr)
    return system_error("cannot make a folder for new certificates", errno);
  auto status = make_certificates(fresh);
  if (status.ok())
    status = read_certificates(fresh, plan);
  fs::remove_all(fresh);
  return status;
}

absl::Status read_placement(const arguments& given, render::deployment& plan) {
  graph_file::names known;
  for (const auto& [name, key] : kube::node_label_keys)
    known.push_back(name);
  DYNAMO_ASSIGN_OR_RETURN(const auto labels, read_labels(given));
  for (const auto& [name, key] : labels) {
    if (!graph_file::is_among(name, known))
      return invalid("--label: unknown name {}{}", quote(name), graph_file::suggest(name, known));
    if (!key.starts_with('@') || !has_only(key.substr(1), "./_-"))
      return invalid("--label takes a label of Nodes here, as in {}=@example.com/{}, not {}", name, name, quote(key));
    plan.label_keys[name] = key.substr(1);
  }
  for (const auto& text : given.all_of("--volume")) {
    const auto colon = text.find(":/");
    if (colon == std::string::npos || !has_only(text.substr(0, colon), ".-"))
      return invalid("--volume takes CLAIM:/PATH, not {}", quote(text));
    plan.volumes.push_back(
        {text.substr(0, colon), text.substr(colon + 1, std::max(text.find_last_not_of('/'), colon + 1) - colon)});
  }
  return absl::OkStatus();
}

absl::Status check_names(const render::deployment& plan) {
  if (!kube::is_dns_label(plan.where.name))
    return invalid(
        "the name {} must start with a letter and hold only small letters, digits and '-'; give one with --name",
        quote(plan.where.name));
  if (!kube::is_dns_label("a" + plan.name_space) || plan.name_space.starts_with('-') || plan.name_space.empty())
    return invalid("--namespace: {} is not the name of a namespace", quote(plan.name_space));
  for (const auto* image : {&plan.image, &plan.gpu_image})
    if (!has_only(*image, "./:_-@"))
      return invalid("{} is not the name of an image", quote(*image));
  return absl::OkStatus();
}

void add_notes(const arguments& given, const render::deployment& plan) {
  if (given.find("--certs") == nullptr && plan.certificate_secret.empty())
    tell(
        "the Secret has new certificates, which pods of an earlier rendering will not accept; --certs keeps them the "
        "same");
  for (const auto& node : plan.graph.nodes) {
    if (launches_engine(node.spec) && !node.is_set("image"))
      tell(fmt::format("{} has no image, so --image must hold its engine too", node.spec.name()));
    if (node.runs_model() && node.spec.worker().engine() == pb::NATIVE &&
        node.spec.worker().device().kind() == pb::Device::AUTO && given.find("--gpu-image") == nullptr &&
        given.find("--image") != nullptr)
      tell(fmt::format("{0} asks for a GPU and runs --image; give --gpu-image, or --set {0}.device=cpu",
                       node.spec.name()));
    if (plan.where.uses_grove && node.spec.replicas() == 0 && kube::workload_of(plan.where, node.spec))
      tell(fmt::format("Grove cannot start {} with no replica, so it starts with one", node.spec.name()));
  }
}

absl::Status run_render(const arguments& given) {
  if (given.operands.empty())
    return invalid("expected a graph file; see --help");
  const auto target = value_or(given, "--target", "");
  if (target != "kubernetes" && target != "grove")
    return invalid("render needs --target kubernetes or --target grove{}",
                   target.empty() ? "" : ", not " + quote(target));
  DYNAMO_ASSIGN_OR_RETURN(const auto written, read_graph(given));
  render::deployment plan{
      .where = {value_or(given, "--name", kube::object_name(fs::path{given.operands.front()}.stem().string())),
                target == "grove"},
      .name_space = value_or(given, "--namespace", "default"),
      .image = value_or(given, "--image", fmt::format("dynamo:{}-cpu", version())),
      .gpu_image = value_or(given, "--gpu-image", value_or(given, "--image", fmt::format("dynamo:{}-cuda", version()))),
      .certificate_secret = value_or(given, "--secret", ""),
      .topology_name = value_or(given, "--topology-name", "grove-topology"),
      .has_compute_domain = given.find("--compute-domain") != nullptr};
  DYNAMO_ASSIGN_OR_RETURN(plan.graph, graph_file::validate(written));
  DYNAMO_ASSIGN_OR_RETURN(plan.graph_text, render::portable_graph(written, plan.graph));
  DYNAMO_RETURN_IF_ERROR(check_names(plan));
  DYNAMO_RETURN_IF_ERROR(read_placement(given, plan));
  DYNAMO_RETURN_IF_ERROR(choose_certificates(given, plan));
  DYNAMO_ASSIGN_OR_RETURN(const auto objects, render::manifests(plan));
  add_notes(given, plan);
  if (given.find("--json") != nullptr)
    return print(dump_json({{"apiVersion", "v1"}, {"kind", "List"}, {"items", objects}}) + "\n");
  std::string text;
  for (const auto& object : objects)
    text += (text.empty() ? "" : "---\n") + render::yaml_text(object);
  return print(text);
}

}  // namespace

tool render_tool() {
  return {.name = "render",
          .summary = "Write a graph as manifests for Kubernetes or Grove",
          .usage = render_usage,
          .examples = render_examples,
          .takes_graph = true,
          .flags = {{"--target", "TARGET", "kubernetes for Deployments, or grove for a PodCliqueSet"},
                    {"--name", "NAME", "What the objects' names start with (default: the file's name)"},
                    {"--namespace", "NAME", "Where they go (default: default)"},
                    {"--image", "IMAGE", "This program's image (default: dynamo:VERSION-cpu)"},
                    {"--gpu-image", "IMAGE",
                     "The same for native workers on GPUs (default: --image, or dynamo:VERSION-cuda)"},
                    {"--certs", "DIR", "Put these certificates in the Secret (default: new ones)"},
                    {"--secret", "NAME", "Use a Secret that has them already, and write none"},
                    {"--volume", "CLAIM:PATH", "Mount a PersistentVolumeClaim in every pod; may be repeated"},
                    {"--label", "NAME=@KEY", "The label of Nodes that holds a rack, block or such; may be repeated"},
                    {"--topology-name", "NAME", "Grove's description of the cluster (default: grove-topology)"},
                    {"--compute-domain", "", "Join the GPU pods in a ComputeDomain, for NVLink between hosts"},
                    {"--json", "", "Print a List in JSON instead of YAML"}},
          .run = run_render};
}

}  // namespace dynamo::cli
