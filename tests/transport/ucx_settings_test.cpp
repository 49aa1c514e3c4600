#include "transport/ucx_settings.hpp"

#include "support/environment.hpp"

namespace dynamo::test {
namespace {

using settings = std::map<std::string, std::string>;

settings defaults(const network_devices& devices, const settings& environment = {}) {
  return ucx_defaults(devices, [&](const char* name) {
    const auto found = environment.find(name);
    return found == environment.end() ? nullptr : found->second.c_str();
  });
}

}  // namespace

TEST_CASE("UCX stays off the network unless the host has an address there") {
  for (const auto* host : {"", "127.0.0.1", "127.3.2.1", "::1"})
    CHECK(must(find_network_devices(host)).interface.empty());
  CHECK(fails_with(find_network_devices("ff02::1").status(), "has the address ff02::1"));
  CHECK(defaults({}).at("TLS") == "sysv,self");
  CHECK_FALSE(defaults({}).contains("NET_DEVICES"));
  for (const auto* transports : {"tcp", "all", "^ib", "sm,tcp"})
    CHECK(defaults({}, {{"UCX_TLS", transports}}).at("NET_DEVICES") == "lo");
}

TEST_CASE("a list of transports without cma turns direct reads between processes off") {
  CHECK(allows_cross_memory(nullptr));
  for (const auto* transports : {"all", "sm,self", "tcp,cma", "^ib"})
    CHECK(allows_cross_memory(transports));
  for (const auto* transports : {"tcp", "sysv,self", "^cma", "^sm"})
    CHECK_FALSE(allows_cross_memory(transports));
}

TEST_CASE("in a cluster UCX uses the address's interface and the RDMA ports") {
  CHECK(defaults({.interface = "eth1"}).at("TLS") == "sysv,self,tcp");
  const auto chosen = defaults({.interface = "eth1", .ipv6 = true, .rdma_ports = {"mlx5_0:1"}});
  CHECK(chosen.at("TLS") == "sysv,self,ib,tcp");
  CHECK(chosen.at("NET_DEVICES") == "eth1,mlx5_0:1");
  CHECK(chosen.at("TCP_AF_PRIO") == "inet6");
}

TEST_CASE("the user's UCX variables win, and no setting is left for a transport that they rule out") {
  const network_devices devices{.interface = "eth1"};
  CHECK(defaults(devices, {{"UCX_TLS", "tcp"}, {"UCX_NET_DEVICES", "eth2"}, {"UCX_TCP_RX_SEG_SIZE", "64K"}}) ==
        settings{{"ADAPTIVE_PROGRESS", "n"}, {"KEEPALIVE_INTERVAL", "inf"}});
  CHECK(defaults(devices, {{"UCX_TLS", "^tcp"}, {"UCX_KEEPALIVE_INTERVAL", "1s"}}) ==
        settings{{"ADAPTIVE_PROGRESS", "n"}, {"MM_ERROR_HANDLING", "y"}, {"MM_RX_BUFS_GROW", "72"}});
}

}  // namespace dynamo::test
