#include <absl/strings/escaping.h>

#include <cstdlib>
#include <nlohmann/json.hpp>

#include "discovery/tcp_proxy.hpp"
#include "discovery/test_host.hpp"
#include "support/captured_log.hpp"
#include "transport/certificates.hpp"

namespace dynamo::test {
namespace {

/// Made before any thread starts, as in the program: ThreadSanitizer cannot see the guard in the packaged library.
[[maybe_unused]] const auto* const first_logger = spdlog::default_logger_raw();

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using mode = tcp_proxy::mode;

json all_records() {
  return {{"key", absl::Base64Escape("/dynamo/hosts/")}, {"range_end", absl::Base64Escape("/dynamo/hosts0")}};
}

std::ptrdiff_t entries_in(const char* folder) {
  return std::distance(fs::directory_iterator{folder}, fs::directory_iterator{});
}

}  // namespace

TEST_CASE("hosts under one prefix see each other come, change and leave") {
  if (!has_etcd())
    return;
  const reserved_port no_proxy_here;
  ::setenv("http_proxy", fmt::format("http://127.0.0.1:{}", no_proxy_here.number).c_str(), 1);
  ::unsetenv("no_proxy");
  ::unsetenv("NO_PROXY");
  const local_etcd etcd;
  const test_host a{"a", url_of(etcd.port())};
  const test_host stranger{"stranger", url_of(etcd.port()) + "/dynamo2"};
  REQUIRE(a.comes_to_see({}));
  {
    const auto b = must(join_cluster({.discovery = url_of(etcd.port()) + "/dynamo/"}, [](const auto&) {}));
    b->announce(record_of("b"));
    REQUIRE(a.comes_to_see({"b"}));
    b->announce(record_of("b, changed"));
    REQUIRE(a.comes_to_see({"b, changed"}));
  }
  CHECK(a.comes_to_see({}));
  REQUIRE(stranger.comes_to_see({}));
  CHECK(stranger.views().size() == 1);
}

TEST_CASE("missed deletion: a host that left while the watch was cut disappears") {
  if (!has_etcd())
    return;
  const captured_log log{log_format::text, spdlog::level::debug};
  const local_etcd etcd;
  tcp_proxy proxy{etcd.port()};
  const test_host a{"a", url_of(proxy.port())};
  std::optional<test_host> b{std::in_place, "b", url_of(etcd.port())};
  REQUIRE(a.comes_to_see({"b"}));
  proxy.set(mode::cut);
  b.reset();
  const test_host c{"c", url_of(etcd.port())};
  REQUIRE(eventually([&] { return log.count("debug the session with etcd") >= 5; }));
  CHECK(a.views().back() == addresses{"b"});
  proxy.set(mode::open);
  CHECK(a.comes_to_see({"c"}));
  CHECK(log.count("warning etcd is away") == 1);
  CHECK(log.count("info etcd is back") == 1);
}

TEST_CASE("a watch whose start is compacted gives way to a new listing") {
  if (!has_etcd())
    return;
  const captured_log log{log_format::text, spdlog::level::debug};
  const local_etcd etcd;
  tcp_proxy proxy{etcd.port()};
  proxy.set(mode::hold_watches);
  etcd.put("/dynamo/hosts/b", record_of("b").SerializeAsString());
  const test_host a{"a", url_of(proxy.port())};
  REQUIRE(a.comes_to_see({"b"}));
  etcd.call("kv/deleterange", {{"key", absl::Base64Escape("/dynamo/hosts/b")}});
  etcd.put("/dynamo/hosts/c", record_of("c").SerializeAsString());
  etcd.call("kv/compaction", {{"revision", etcd.revision()}, {"physical", true}});
  proxy.set(mode::open);
  CHECK(a.comes_to_see({"c"}));
  CHECK(log.count("are compacted") == 1);
  CHECK(log.count("etcd is away") == 0);
  etcd.put("/dynamo/hosts/d", record_of("d").SerializeAsString());
  CHECK(a.comes_to_see({"c", "d"}));
}

TEST_CASE("a watch that dies in silence is noticed, whichever change it misses") {
  if (!has_etcd())
    return;
  const captured_log log{log_format::text, spdlog::level::debug};
  const local_etcd etcd;
  tcp_proxy proxy{etcd.port()};
  const test_host a{"a", url_of(proxy.port()), with_beats()};
  std::optional<test_host> b;
  const auto miss = [&](const std::function<void()>& change, const addresses& view) {
    // Only an open watch is muted, and one that has brought a change is open.
    etcd.put("/dynamo/hosts/x", record_of("x").SerializeAsString());
    REQUIRE(eventually([&] { return !a.views().empty() && a.views().back().contains("x"); }));
    etcd.call("kv/deleterange", {{"key", absl::Base64Escape("/dynamo/hosts/x")}});
    REQUIRE(eventually([&] { return !a.views().back().contains("x"); }));
    const auto noticed = log.count("the watch is silent");
    proxy.mute_watches();
    change();
    CHECK(a.comes_to_see(view));
    CHECK(log.count("the watch is silent") > noticed);
  };
  miss([&] { b.emplace("b", url_of(etcd.port())); }, {"b"});
  miss([&] { b->announce(record_of("b, changed")); }, {"b, changed"});
  miss([&] { b.reset(); }, {});
}

TEST_CASE("a host moves to the next endpoint when one refuses or goes silent") {
  if (!has_etcd())
    return;
  const local_etcd etcd;
  const reserved_port refusing;
  tcp_proxy first{etcd.port()};
  tcp_proxy second{etcd.port()};
  second.set(mode::cut);
  auto timing = with_beats();
  timing.timeout = 500ms;
  test_host a{"a", fmt::format("{},127.0.0.1:{},127.0.0.1:{}", url_of(refusing.number), first.port(), second.port()),
              timing};
  test_host b{"b", url_of(etcd.port())};
  REQUIRE(a.comes_to_see({"b"}));
  first.set(mode::silent);
  second.set(mode::open);
  a.announce(record_of("a, changed"));
  b.announce(record_of("b, changed"));
  CHECK(a.comes_to_see({"b, changed"}));
  CHECK(b.comes_to_see({"a, changed"}));
}

TEST_CASE("no living host leaves the view when etcd restarts") {
  if (!has_etcd())
    return;
  const captured_log log{log_format::text, spdlog::level::debug};
  local_etcd etcd;
  tcp_proxy proxy{etcd.port()};
  const test_host a{"a", url_of(etcd.port()), with_beats()};
  REQUIRE(eventually([&] { return etcd.call("kv/range", all_records()).contains("kvs"); }));
  const scratch_folder backup;
  etcd.kill();
  fs::copy(etcd.data(), backup.path(), fs::copy_options::recursive);
  etcd.start();
  test_host b{"b", url_of(proxy.port())};
  REQUIRE(a.comes_to_see({"b"}));
  for (int i = 0; i < 5; ++i)
    etcd.put("/other", "raises the revision");
  etcd.put("/dynamo/hosts/dead", record_of("dead").SerializeAsString());
  REQUIRE(a.comes_to_see({"b", "dead"}));
  REQUIRE(b.comes_to_see({"a", "dead"}));

  // b stays away until a has its new listing.
  proxy.set(mode::cut);
  etcd.kill();
  SUBCASE("with its data") {}
  SUBCASE("empty") {
    fs::remove_all(etcd.data());
  }
  SUBCASE("from a backup that holds the lease but a lower revision") {
    fs::remove_all(etcd.data());
    fs::copy(backup.path(), etcd.data(), fs::copy_options::recursive);
  }
  etcd.start();
  const test_host c{"c", url_of(etcd.port())};
  REQUIRE(a.comes_to_see({"b", "c", "dead"}));
  proxy.set(mode::open);
  CHECK(b.comes_to_see({"a", "c", "dead"}));
  CHECK(eventually(
      [&] { return !c.views().empty() && c.views().back().contains("a") && c.views().back().contains("b"); }));
  CHECK_FALSE(a.ever_lost("b"));
}

TEST_CASE("a host that does not announce itself to an empty etcd leaves after the grace") {
  if (!has_etcd())
    return;
  local_etcd etcd;
  auto timing = with_beats();
  timing.grace = 100ms;
  etcd.put("/dynamo/hosts/dead", record_of("dead").SerializeAsString());
  const test_host a{"a", url_of(etcd.port()), timing};
  REQUIRE(a.comes_to_see({"dead"}));
  etcd.kill();
  fs::remove_all(etcd.data());
  etcd.start();
  CHECK(a.comes_to_see({}));
}

TEST_CASE("a lease that is not renewed runs out, and its host comes back with a new one") {
  if (!has_etcd())
    return;
  const local_etcd etcd;
  tcp_proxy proxy{etcd.port()};
  const test_host a{"a", url_of(etcd.port())};
  auto timing = with_beats();
  timing.lease = 1s;
  const test_host b{"b", url_of(proxy.port()), timing};
  REQUIRE(a.comes_to_see({"b"}));
  proxy.set(mode::cut);
  REQUIRE(a.comes_to_see({}));
  proxy.set(mode::open);
  CHECK(a.comes_to_see({"b"}));
}

TEST_CASE("a record that is deleted or revoked behind its host's back is written again") {
  if (!has_etcd())
    return;
  const local_etcd etcd;
  tcp_proxy proxy{etcd.port()};
  const test_host a{"a", url_of(proxy.port())};
  const auto stored = [&] { return etcd.call("kv/range", all_records()).value("kvs", json::array()); };
  REQUIRE(eventually([&] { return stored().size() == 1; }));
  etcd.call("kv/deleterange", all_records());
  REQUIRE(eventually([&] { return stored().size() == 1; }));

  // Between a new session's write and its listing.
  proxy.set(mode::cut);
  etcd.call("kv/deleterange", all_records());
  proxy.set(mode::hold_listings);
  REQUIRE(eventually([&] { return stored().size() == 1; }));
  etcd.call("kv/deleterange", all_records());
  proxy.set(mode::open);
  REQUIRE(eventually([&] { return stored().size() == 1; }));

  etcd.call("lease/revoke", {{"ID", stored()[0]["lease"]}});
  REQUIRE(eventually([&] { return stored().size() == 1; }));
  CHECK(stored()[0]["value"] == absl::Base64Escape(record_of("a").SerializeAsString()));
}

TEST_CASE("another protocol is refused by name and garbage is skipped, each with one line") {
  if (!has_etcd())
    return;
  const captured_log log{log_format::text, spdlog::level::debug};
  const local_etcd etcd;
  tcp_proxy proxy{etcd.port()};
  const test_host a{"a", url_of(proxy.port())};
  REQUIRE(a.comes_to_see({}));
  auto newer = record_of("10.0.0.7", protocol_version + 1);
  for (int i = 0; i < 2; ++i) {
    (*newer.mutable_nodes())["decode"] = i;
    etcd.put("/dynamo/hosts/newer", newer.SerializeAsString());
    // Its third field is not a Directory.
    etcd.put("/dynamo/hosts/reshaped", record_of("new\nline", 99).SerializeAsString() + "\x1a\x01\xff");
    etcd.put("/dynamo/hosts/garbage", std::string(i + 1, '\xff'));
    etcd.put("/dynamo/hosts/empty", "");
  }
  etcd.put("/dynamo/hosts/b", record_of("b").SerializeAsString());
  REQUIRE(a.comes_to_see({"b"}));
  proxy.set(mode::cut);
  etcd.put("/dynamo/hosts/b", record_of("b", 98).SerializeAsString());
  proxy.set(mode::open);
  REQUIRE(a.comes_to_see({}));
  CHECK(log.count(
            fmt::format("error refusing the host at '10.0.0.7': it speaks protocol version {}, and this one speaks {}",
                        protocol_version + 1, protocol_version)) == 1);
  CHECK(log.count("error refusing the host at 'new\\nline': it speaks protocol version 99") == 1);
  CHECK(log.count("warning skipping the key '/dynamo/hosts/garbage'") == 1);
  CHECK(log.count("warning skipping the key '/dynamo/hosts/empty'") == 1);
}

TEST_CASE("churn: 1,000 announcements are coalesced, and threads and sockets end with their owner") {
  if (!has_etcd())
    return;
  const local_etcd etcd;
  test_host a{"a", url_of(etcd.port())};
  const test_host b{"b", url_of(etcd.port())};
  REQUIRE(b.comes_to_see({"a"}));
  REQUIRE(a.comes_to_see({"b"}));
  const auto threads = entries_in("/proc/self/task");
  const auto descriptors = entries_in("/proc/self/fd");
  const auto revision = etcd.revision();
  for (int i = 1; i <= 1000; ++i)
    a.announce(record_of(std::to_string(i)));
  REQUIRE(b.comes_to_see({"1000"}));
  CHECK(etcd.revision() - revision < 500);
  for (int i = 0; i < 20; ++i)
    REQUIRE(test_host("c", url_of(etcd.port())).comes_to_see({"1000", "b"}));
  CHECK(b.comes_to_see({"1000"}));
  CHECK(etcd.call("lease/leases", json::object())["leases"].size() == 2);
  CHECK(eventually([&] { return entries_in("/proc/self/task") <= threads; }));
  // Each of the two may have had only one of its two connections open.
  CHECK(entries_in("/proc/self/fd") <= descriptors + 2);
}

TEST_CASE("leaving does not wait for a call to an etcd that is silent") {
  if (!has_etcd())
    return;
  const local_etcd etcd;
  tcp_proxy proxy{etcd.port()};
  auto timing = with_beats();
  timing.timeout = never;
  timing.farewell = 100ms;
  const test_host a{"a", url_of(etcd.port())};
  {
    test_host b{"b", url_of(proxy.port()), timing};
    REQUIRE(a.comes_to_see({"b"}));
    proxy.set(mode::silent);
    b.announce(record_of("b, changed"));
    REQUIRE(eventually([&] { return proxy.swallowed() > 0; }));
  }
  CHECK(etcd.call("lease/leases", json::object())["leases"].size() == 2);
}

TEST_CASE("etcds:// takes only an etcd of the graph's own authority") {
  if (!has_etcd())
    return;
  const captured_log log{log_format::text, spdlog::level::debug};
  const scratch_folder ours;
  const scratch_folder theirs;
  REQUIRE(make_certificates(ours.path()).ok());
  REQUIRE(make_certificates(theirs.path()).ok());
  const local_etcd etcd{ours.path()};
  const auto url = fmt::format("etcds://127.0.0.1:{}", etcd.port());
  // etcd would accept this host's certificate, so the refusal is the host's.
  for (const auto* name : {certificate_file, key_file})
    fs::copy_file(ours.path() / name, theirs.path() / name, fs::copy_options::overwrite_existing);
  const test_host doubter{"doubter", url, patient, theirs.path()};
  REQUIRE(eventually([&] { return log.count("etcd is away") > 0; }));
  CHECK(log.count("certificate") > 0);
  const test_host a{"a", url, patient, ours.path()};
  const test_host b{"b", url, patient, ours.path()};
  CHECK(a.comes_to_see({"b"}));
  CHECK(doubter.views().empty());
}

}  // namespace dynamo::test
