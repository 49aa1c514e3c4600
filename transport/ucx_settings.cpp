#include "transport/ucx_settings.hpp"

#include <fmt/format.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <memory>

namespace dynamo {
namespace {

namespace fs = std::filesystem;

in_addr_t ipv4_of(const sockaddr& address) {
  return ntohl(reinterpret_cast<const sockaddr_in&>(address).sin_addr.s_addr);
}

const in6_addr* ipv6_of(const sockaddr& address) {
  return &reinterpret_cast<const sockaddr_in6&>(address).sin6_addr;
}

bool is_loopback(const sockaddr& address) {
  return address.sa_family == AF_INET ? ipv4_of(address) >> 24 == IN_LOOPBACKNET
                                      : IN6_IS_ADDR_LOOPBACK(ipv6_of(address));
}

bool is_same(const sockaddr& wanted, const sockaddr* other) {
  if (other == nullptr || other->sa_family != wanted.sa_family)
    return false;
  return wanted.sa_family == AF_INET ? ipv4_of(wanted) == ipv4_of(*other)
                                     : IN6_ARE_ADDR_EQUAL(ipv6_of(wanted), ipv6_of(*other));
}

std::vector<std::string> active_rdma_ports() {
  std::vector<std::string> ports;
  std::error_code absent;
  // A container may see the host's devices in /sys without being given them.
  if (!fs::exists("/dev/infiniband", absent))
    return ports;
  for (const auto& device : fs::directory_iterator{"/sys/class/infiniband", absent}) {
    for (const auto& port : fs::directory_iterator{device.path() / "ports", absent}) {
      std::string state;
      if (std::getline(std::ifstream{port.path() / "state"}, state) && state.ends_with(" ACTIVE"))
        ports.push_back(fmt::format("{}:{}", device.path().filename().string(), port.path().filename().string()));
    }
  }
  std::ranges::sort(ports);
  return ports;
}

/// Whether a value of UCX_TLS allows any of these names. It lists those to use, or after '^' those not to.
bool allows(std::string_view list, std::initializer_list<std::string_view> names) {
  const bool negated = list.starts_with('^');
  const auto padded = fmt::format(",{},", list.substr(negated ? 1 : 0));
  const auto listed = [&](std::string_view name) {
    return padded.find(fmt::format(",{},", name)) != std::string::npos;
  };
  return listed("all") || std::ranges::any_of(names, listed) != negated;
}

}  // namespace

absl::StatusOr<network_devices> find_network_devices(const std::string& host) {
  if (host.empty())
    return network_devices{};
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* addresses = nullptr;
  if (const int error = ::getaddrinfo(host.c_str(), nullptr, &hints, &addresses))
    return invalid("cannot find the address '{}': {}", host, ::gai_strerror(error));
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> own_addresses{addresses, ::freeaddrinfo};
  ifaddrs* interfaces = nullptr;
  if (::getifaddrs(&interfaces) != 0)
    return system_error("cannot list the network interfaces", errno);
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> own_interfaces{interfaces, ::freeifaddrs};

  for (const auto* address = addresses; address != nullptr; address = address->ai_next) {
    if (is_loopback(*address->ai_addr))
      return network_devices{};
    for (const auto* each = interfaces; each != nullptr; each = each->ifa_next) {
      if (!is_same(*address->ai_addr, each->ifa_addr))
        continue;
      const std::string label = each->ifa_name;  // "eth0:1" is a second address of eth0.
      return network_devices{label.substr(0, label.find(':')), address->ai_family == AF_INET6, active_rdma_ports()};
    }
  }
  return invalid("no network interface of this host has the address {}", host);
}

bool allows_cross_memory(const char* transports) {
  return transports == nullptr || allows(transports, {"sm", "shm", "cma"});
}

std::map<std::string, std::string> ucx_defaults(const network_devices& devices,
                                                const std::function<const char*(const char*)>& variable) {
  const bool alone = devices.interface.empty();
  std::map<std::string, std::string> settings{
      {"TLS", "sysv,self"},  // Opens no port. With "sm", each channel would also take room in /dev/shm, and not use it.
      // Links and leases notice a peer that has gone. Keep-alives pile up in a partition, and UCX's TCP can crash on
      // reading several at once for a closed endpoint.
      {"KEEPALIVE_INTERVAL", "inf"},
      // Otherwise UCX may let us sleep while it is still checking a transport that has no endpoint, and miss a message.
      {"ADAPTIVE_PROGRESS", "n"},
  };
  if (!alone)
    settings["TLS"] += devices.rdma_ports.empty() ? ",tcp" : ",ib,tcp";
  if (devices.reads_gpus && !devices.rdma_ports.empty())
    settings["TLS"] += ",cuda_copy";
  const char* chosen = variable("UCX_TLS");
  const std::string transports = chosen != nullptr ? chosen : settings["TLS"];

  // UCX warns of a setting that none of its transports took.
  if (allows(transports, {"sm", "shm", "mm", "posix", "sysv"})) {
    settings["MM_ERROR_HANDLING"] = "y";  // Without it, asking for errors from peers silently rules out shared memory.
    settings["MM_RX_BUFS_GROW"] = "72";   // Just over its queue's length. The default takes 4 MiB.
  }
  std::vector<std::string> usable;
  if (allows(transports, {"tcp"})) {
    usable.push_back(alone ? "lo" : devices.interface);
    settings["TCP_TX_SEG_SIZE"] = settings["TCP_RX_SEG_SIZE"] = "256K";  // Three times as fast as the default.
    if (devices.ipv6)
      settings["TCP_AF_PRIO"] = "inet6";
  }
  if (allows(transports, {"ib"}))
    usable.insert(usable.end(), devices.rdma_ports.begin(), devices.rdma_ports.end());
  if (!usable.empty())
    settings["NET_DEVICES"] = fmt::format("{}", fmt::join(usable, ","));

  // A segment that is sent must fit the one that receives it, so a user who sets either has both to themselves.
  if (variable("UCX_TCP_TX_SEG_SIZE") != nullptr || variable("UCX_TCP_RX_SEG_SIZE") != nullptr)
    std::erase_if(settings, [](const auto& setting) { return setting.first.ends_with("_SEG_SIZE"); });
  std::erase_if(settings, [&](const auto& setting) { return variable(("UCX_" + setting.first).c_str()) != nullptr; });
  return settings;
}

}  // namespace dynamo
