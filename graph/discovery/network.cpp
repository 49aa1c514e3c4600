#include "graph/discovery/network.hpp"

#include <absl/strings/numbers.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <filesystem>

#include "base/unique_fd.hpp"
#include "graph/discovery/etcd_url.hpp"
#include "graph/file/wording.hpp"
#include "graph/kube/pod.hpp"
#include "transport/certificates.hpp"

namespace dynamo {
namespace {

using graph_file::quote;

struct socket_address {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  unique_fd datagram_socket() const { return unique_fd{::socket(storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0)}; }

  std::string numeric() {
    std::array<char, NI_MAXHOST> text{};
    ::getnameinfo(get(), size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
    return text.data();
  }
};

/// IPv4 comes first, so that the hosts agree on a family when a name has both.
absl::StatusOr<std::vector<socket_address>> resolve(const std::string& host, std::uint16_t port) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (const int error = ::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found); error != 0)
    return invalid("cannot resolve {}: {}", quote(host), ::gai_strerror(error));
  std::vector<socket_address> result;
  for (const auto* entry = found; entry != nullptr; entry = entry->ai_next) {
    auto& address = result.emplace_back();
    std::memcpy(&address.storage, entry->ai_addr, entry->ai_addrlen);
    address.size = entry->ai_addrlen;
  }
  ::freeaddrinfo(found);
  std::ranges::stable_partition(result, [](const auto& address) { return address.storage.ss_family == AF_INET; });
  return result;
}

/// Connecting a datagram socket picks the route and sends nothing.
absl::StatusOr<std::string> address_towards(const etcd_endpoint& endpoint) {
  DYNAMO_ASSIGN_OR_RETURN(auto targets, resolve(endpoint.host, endpoint.port));
  int error = 0;
  for (auto& target : targets) {
    const auto probe = target.datagram_socket();
    socket_address local;
    if (::connect(probe.get(), target.get(), target.size) == 0 &&
        ::getsockname(probe.get(), local.get(), &local.size) == 0)
      return local.numeric();
    error = errno;
  }
  return system_error("there is no route to " + endpoint.text(), error);
}

absl::StatusOr<std::string> address_towards(const etcd_url& url) {
  absl::Status first_failure;
  for (const auto& endpoint : url.endpoints) {
    auto address = address_towards(endpoint);
    if (address.ok())
      return address;
    first_failure.Update(address.status());
  }
  return invalid("--discovery: {}; to start all the same, give this host's address with --advertise",
                 message_of(first_failure));
}

bool is_loopback(std::string_view numeric) {
  return numeric.starts_with("127.") || numeric == "::1";
}

absl::Status check_exposure(const std::string& numeric, const cluster_options& options) {
  if (is_loopback(numeric) || !options.certificates.empty() || options.insecure)
    return absl::OkStatus();
  return invalid(
      "this host's nodes would listen on {}, beyond loopback, without TLS; give --certs DIR, which 'dynamo-run certs "
      "DIR' makes, or --insecure-plaintext if all who can reach that address may control the graph",
      numeric);
}

absl::StatusOr<std::string> advertised_address(const cluster_options& options) {
  auto candidates = resolve(options.advertise, 0);
  if (!candidates.ok())
    return graph_file::located("--advertise", candidates.status());
  for (auto& candidate : *candidates) {
    auto text = candidate.numeric();
    if (text == "0.0.0.0" || text == "::")
      return invalid("--advertise takes the one address that other hosts dial, not {}", quote(options.advertise));
    DYNAMO_RETURN_IF_ERROR(check_exposure(text, options));
    if (::bind(candidate.datagram_socket().get(), candidate.get(), candidate.size) == 0)
      return text;
  }
  return invalid("--advertise: {} is not an address of this host", quote(options.advertise));
}

absl::Status check_single_host(const cluster_options& options) {
  for (const auto& [flag, is_given] : {std::pair{"--only", !options.only.empty()},
                                       {"--advertise", !options.advertise.empty()},
                                       {"--certs", !options.certificates.empty()},
                                       {"--insecure-plaintext", options.insecure},
                                       {"--label", !options.labels.empty()},
                                       {"--probe-port", options.probe_port != 0}}) {
    if (is_given)
      return invalid("{} is for a graph that spans hosts, and needs --discovery etcd://HOST:PORT", flag);
  }
  return absl::OkStatus();
}

absl::Status check_labels(const cluster_options& options) {
  const graph_file::names known{"region", "zone", "datacenter", "block", "rack", "host", "nvlink", "gang", "ordinal"};
  for (const auto& [name, value] : options.labels) {
    if (!graph_file::is_among(name, known))
      return invalid("--label: unknown name {}{}", quote(name), graph_file::suggest(name, known));
    std::uint32_t ordinal = 0;
    if (value.empty() || (name == "ordinal" && !absl::SimpleAtoi(value, &ordinal)))
      return invalid("--label: {} needs {}", name, name == "ordinal" ? "a whole number" : "a value");
    if (value.starts_with('@') && (!options.is_on_kubernetes() || name == "gang"))
      return invalid("--label: {} cannot come from a label of a Kubernetes Node here", name);
  }
  return absl::OkStatus();
}

/// Only the way to it matters here, so an API server passes for an etcd.
absl::StatusOr<etcd_url> store_of(const cluster_options& options) {
  if (!options.is_on_kubernetes())
    return parse_etcd_url(options.discovery);
  DYNAMO_ASSIGN_OR_RETURN(const auto pod, kube::read_pod(options.discovery));
  return etcd_url{.endpoints = {{pod.api_host, pod.api_port}}};
}

}  // namespace

bool cluster_options::runs(const std::string& node) const {
  return only.empty() || std::ranges::find(only, node) != only.end();
}

absl::StatusOr<pb::Network> choose_network(const cluster_options& options) {
  pb::Network network;
  if (options.discovery.empty()) {
    DYNAMO_RETURN_IF_ERROR(check_single_host(options));
    return network;
  }
  DYNAMO_RETURN_IF_ERROR(check_labels(options));
  DYNAMO_ASSIGN_OR_RETURN(const auto url, store_of(options));
  if (!options.certificates.empty()) {
    if (options.insecure)
      return invalid("--certs turns TLS on and --insecure-plaintext does without it; give one of them");
    DYNAMO_RETURN_IF_ERROR(graph_file::located("--certs", check_certificates(options.certificates)));
    network.set_certificates(std::filesystem::absolute(options.certificates).string());
  } else if (url.uses_tls) {
    return invalid("--discovery etcds:// needs --certs DIR");
  }
  DYNAMO_ASSIGN_OR_RETURN(*network.mutable_host(),
                          options.advertise.empty() ? address_towards(url) : advertised_address(options));
  DYNAMO_RETURN_IF_ERROR(check_exposure(network.host(), options));
  return network;
}

}  // namespace dynamo
