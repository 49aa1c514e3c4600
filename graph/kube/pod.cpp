#include "graph/kube/pod.hpp"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>

#include <cstdlib>

#include "base/files.hpp"
#include "graph/file/wording.hpp"

namespace dynamo::kube {
namespace {

std::string variable_or(const char* name, const char* fallback = "") {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

}  // namespace

absl::StatusOr<pod> read_pod(const std::string& discovery) {
  const auto scheme_end = discovery.find("://");
  pod self{.graph = {scheme_end == std::string::npos ? "" : discovery.substr(scheme_end + 3),
                     discovery.starts_with("grove")},
           .api_host = variable_or("KUBERNETES_SERVICE_HOST"),
           .account = variable_or("DYNAMO_SERVICE_ACCOUNT", "/var/run/secrets/kubernetes.io/serviceaccount"),
           .name = variable_or("DYNAMO_POD_NAME"),
           .uid = variable_or("DYNAMO_POD_UID"),
           .node = variable_or("DYNAMO_POD_NODE")};
  if (!is_dns_label(self.graph.name))
    return invalid("--discovery takes kubernetes://NAME or grove://NAME, with the name that 'render' gave, not {}",
                   graph_file::quote(discovery));
  std::uint32_t port = 0;
  if (self.api_host.empty() || !absl::SimpleAtoi(variable_or("KUBERNETES_SERVICE_PORT", "443"), &port) || port > 65535)
    return invalid("--discovery {} works in a pod, where KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT are set",
                   discovery);
  self.api_port = static_cast<std::uint16_t>(port);
  const auto name_space = read_text_file(self.account / "namespace", 1024);
  if (!name_space.ok())
    return invalid("--discovery {} needs the pod's service account: {}", discovery, message_of(name_space.status()));
  self.name_space = std::string{absl::StripAsciiWhitespace(*name_space)};
  return self;
}

}  // namespace dynamo::kube
