#include "graph/discovery/network.hpp"

#include "graph/discovery/etcd_url.hpp"
#include "support/environment.hpp"
#include "transport/certificates.hpp"

namespace dynamo::test {

TEST_CASE("a discovery URL has endpoints, ports and a prefix, with defaults") {
  const auto plain = must(parse_etcd_url("etcd://etcd-0.example/"));
  CHECK_FALSE(plain.uses_tls);
  CHECK(plain.endpoints.at(0).text() == "etcd-0.example:2379");
  CHECK(plain.prefix == "/dynamo");

  const auto full = must(parse_etcd_url("etcds://a:1,[::1],[fd00::2]:65535/team/x/"));
  CHECK(full.uses_tls);
  CHECK(full.endpoints.at(0).port == 1);
  CHECK(full.endpoints.at(1).host == "::1");
  CHECK(full.endpoints.at(2).text() == "[fd00::2]:65535");
  CHECK(full.prefix == "/team/x");
}

TEST_CASE("a bad discovery URL gets its cause") {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"http://a:2379", "takes etcd://HOST"},
      {"etcd://", "'' is not HOST"},
      {"etcd://a,,b", "'' is not HOST"},
      {"etcd://a,etcd://b", "the port of 'etcd:'"},
      {"etcd://::1", "[IPV6]:PORT"},
      {"etcd://[::1", "[IPV6]:PORT"},
      {"etcd://[a]:1", "[IPV6]:PORT"},
      {"etcd://[::1]x", "[IPV6]:PORT"},
      {"etcd://a b", "'a b' is not HOST"},
      {"etcd://a:0", "from 1 to 65535"},
      {"etcd://a:65536", "from 1 to 65535"},
      {"etcd://a:1x", "from 1 to 65535"},
      {"etcd://a/b?c\n", "the prefix '/b?c\\n'"},
  };
  for (const auto& [url, error] : cases)
    CHECK(fails_with(parse_etcd_url(url).status(), error));
  const auto with_password = parse_etcd_url("etcd://root:secret@a").status();
  CHECK(fails_with(with_password, "no user or password"));
  CHECK(message_of(with_password).find("secret") == std::string::npos);
}

TEST_CASE("a host listens on loopback alone, else on its route to etcd or where it is told") {
  CHECK(must(choose_network({})).host().empty());
  CHECK(must(choose_network({.discovery = "etcd://127.0.0.1"})).host() == "127.0.0.1");
  const scratch_folder folder;
  REQUIRE(make_certificates(folder.path()).ok());
  const auto network =
      must(choose_network({.discovery = "etcds://127.0.0.1", .advertise = "127.0.0.2", .certificates = folder.path()}));
  CHECK(network.host() == "127.0.0.2");
  CHECK(network.certificates() == folder.path());
}

TEST_CASE("cluster options that cannot work are bad usage") {
  const std::string url = "etcd://127.0.0.1";
  const scratch_folder empty;
  const std::vector<std::pair<cluster_options, std::string>> cases{
      {{.only = {"decode"}}, "--only is for a graph that spans hosts, and needs --discovery"},
      {{.certificates = "certs"}, "--certs is for a graph that spans hosts"},
      {{.discovery = url, .advertise = "192.0.2.1"}, "give --certs DIR"},
      {{.discovery = url, .advertise = "192.0.2.1"}, "or --insecure-plaintext"},
      {{.discovery = url, .advertise = "192.0.2.1", .insecure = true}, "'192.0.2.1' is not an address of this host"},
      {{.discovery = url, .advertise = "0.0.0.0", .insecure = true}, "the one address that other hosts dial"},
      {{.discovery = url, .certificates = "certs", .insecure = true}, "give one of them"},
      {{.discovery = url, .certificates = empty.path()}, "ca.pem: No such file"},
      {{.discovery = "etcds://127.0.0.1"}, "needs --certs"},
  };
  for (const auto& [options, error] : cases) {
    const auto status = choose_network(options).status();
    CHECK(fails_with(status, error));
    CHECK(absl::IsInvalidArgument(status));
  }
}

}  // namespace dynamo::test
