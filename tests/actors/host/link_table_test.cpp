#include "actors/host/link_table.hpp"

#include <algorithm>

#include "support/captured_log.hpp"
#include "support/environment.hpp"
#include "transport/protocol.hpp"

namespace dynamo::test {
namespace {

using namespace std::chrono_literals;
using host::link_id;
using host::link_table;
using ids = std::vector<replica_id>;

constexpr host::process_id self = 50;

pb::Process process(host::process_id id, std::int64_t born_us, const ids& replicas = {}) {
  pb::Process result;
  result.set_id(id);
  result.set_born_us(born_us);
  result.set_host("127.0.0.1");
  result.set_port(1000 + id);
  for (const auto each : replicas) {
    auto& replica = *result.add_replicas();
    replica.set_id(each);
    replica.set_node("decode");
    replica.set_role(pb::DECODE);
    replica.set_state(pb::Replica::READY);
  }
  return result;
}

pb::Directory directory(const std::vector<pb::Process>& processes) {
  pb::Directory result;
  result.mutable_processes()->Assign(processes.begin(), processes.end());
  return result;
}

pb::Hello hello(host::process_id from, link_id link, std::uint32_t protocol = protocol_version) {
  pb::Hello result;
  result.set_protocol(protocol);
  result.set_process(from);
  result.set_link(link);
  return result;
}

ids ids_of(const google::protobuf::RepeatedPtrField<pb::Replica>& replicas) {
  ids result;
  for (const auto& replica : replicas)
    result.push_back(replica.id());
  return result;
}

struct table_rig {
  /// Answers the one dial that is due.
  link_id answer(const pb::Process& peer) {
    const auto dials = table.take_actions(now).dials;
    REQUIRE(dials.size() == 1);
    REQUIRE(table.greeted(hello(peer.id(), dials[0].link), /*dialled=*/true, now));
    table.set_roster(dials[0].link, peer, now);
    return dials[0].link;
  }

  void accept(const pb::Process& peer, link_id link) {
    REQUIRE(table.greeted(hello(peer.id(), link), /*dialled=*/false, now));
    table.set_roster(link, peer, now);
  }

  pb::Topology merged() const { return table.merge(now).members; }
  ids members() const { return ids_of(merged().replicas()); }
  ids expected() const { return ids_of(merged().expected()); }

  captured_log log{log_format::text};
  time_point now = time_point{} + 1h;
  link_table table{process(self, 100)};
};

}  // namespace

TEST_CASE_FIXTURE(table_rig, "a process dials those that are older and have a port, with ties broken by id") {
  auto closed = process(3, 1);
  closed.set_port(0);
  table.set_directory(
      directory({process(1, 101), closed, process(49, 100), process(self, 100), process(51, 100), process(60, 99)}),
      now);
  const auto dials = table.take_actions(now).dials;
  REQUIRE(dials.size() == 2);
  CHECK(dials[0].process == 49);
  CHECK(dials[1].address.text() == "127.0.0.1:1060");
  CHECK(table.take_actions(now + 1h).dials.empty());
}

TEST_CASE_FIXTURE(table_rig, "a broken link is a warning only if it leads to another host") {
  const auto on_host = [](const char* host, host::process_id id) {
    auto result = process(id, 200, {id + 100});
    result.mutable_replicas(0)->set_host(host);
    return result;
  };
  table.set_directory(directory({on_host("192.0.2.1", self)}), now);
  table.start_local(self + 100);
  for (const auto& peer : {on_host("", 1), on_host("192.0.2.1", 2), on_host("192.0.2.2", 3)}) {
    accept(peer, peer.id());
    table.broken(peer.id(), "cut", now);
  }
  REQUIRE(log.lines().size() == 1);
  CHECK(log.count("warning the link to") == 1);
  CHECK(log.count("(103): cut") == 1);
}

TEST_CASE_FIXTURE(table_rig, "dials back off to a second, warn once, and end when the directory drops the peer") {
  table.set_directory(directory({process(1, 1)}), now);
  std::vector<std::int64_t> waits;
  for (int attempt = 0; attempt < 100; ++attempt) {
    const auto dials = table.take_actions(now).dials;
    REQUIRE(dials.size() == 1);
    table.broken(dials[0].link, "no luck", now);
    const auto next = table.next_deadline(now);
    CHECK(table.take_actions(next - 1ms).dials.empty());
    waits.push_back((next - std::exchange(now, next)) / 1ms);
  }
  CHECK(std::ranges::is_sorted(waits));
  CHECK(waits.front() == 20);
  CHECK(waits.back() == 1000);
  REQUIRE(log.lines().size() == 1);
  CHECK(log.lines()[0].find("127.0.0.1:1001, and will keep trying: no luck") != std::string::npos);

  SUBCASE("a link that has lasted starts afresh") {
    const auto link = answer(process(1, 1));
    now += 1s;
    table.broken(link, "cut", now);
    CHECK(table.next_deadline(now) == now + link_table::first_retry);
  }
  SUBCASE("one that breaks at once does not") {
    table.broken(answer(process(1, 1)), "cut", now);
    CHECK(table.next_deadline(now) == now + link_table::slowest_retry);
  }
  SUBCASE("unlisted") {
    table.set_directory({}, now);
    CHECK(table.take_actions(now).dials.empty());
    CHECK(table.next_deadline(now) == time_point::max());
  }
}

TEST_CASE_FIXTURE(table_rig, "members come from rosters, whatever the directory says") {
  table.set_directory(directory({process(1, 1, {11})}), now);
  CHECK(members().empty());
  const auto link = answer(process(1, 1, {12}));
  accept(process(2, 200, {21}), 7);
  CHECK(members() == ids{12, 21});
  CHECK(table.carries(link, 12));
  CHECK_FALSE(table.carries(link, 21));

  table.set_directory({}, now);
  CHECK(table.take_actions(now + 1h).cuts.empty());
  CHECK(members() == ids{12, 21});
  table.broken(link, "cut", now);
  CHECK(members() == ids{21});
}

TEST_CASE_FIXTURE(table_rig, "a second hello ends the first link, and news of that link is then ignored") {
  accept(process(2, 200, {21}), 7);
  CHECK_FALSE(table.greeted(hello(3, 7), false, now));
  REQUIRE(table.greeted(hello(2, 8), false, now));
  CHECK(table.take_actions(now).cuts == std::vector<link_id>{7});
  table.set_roster(7, process(2, 200, {22}), now);
  CHECK(members().empty());
  table.set_roster(8, process(2, 200, {21}), now);
  table.broken(7, "late", now);
  CHECK(table.merge(now).links.at(21) == 8);
}

TEST_CASE_FIXTURE(table_rig, "a link that brings no roster is cut") {
  REQUIRE(table.greeted(hello(2, 7), false, now));
  now = table.next_deadline(now);
  CHECK(table.take_actions(now - 1ms).cuts.empty());
  CHECK(table.take_actions(now).cuts == std::vector<link_id>{7});
}

TEST_CASE_FIXTURE(table_rig, "a replica here is a member while it runs and is listed") {
  table.start_local(1);
  CHECK(members().empty());
  table.set_directory(directory({process(self, 100, {1, 2})}), now);
  CHECK(members() == ids{1});
  CHECK(expected().empty());
  table.start_local(2);
  CHECK(ids_of(table.roster().replicas()) == ids{1, 2});

  table.stop_local(1);
  table.set_directory(directory({process(self, 100, {1})}), now);
  CHECK(members() == ids{2});
  CHECK(table.unlisted_locals() == ids{2});
}

TEST_CASE_FIXTURE(table_rig, "listed replicas are expected until they are members, unless they drain") {
  auto peer = process(1, 1, {11, 12});
  peer.mutable_replicas(1)->set_state(pb::Replica::DRAINING);
  auto listing = directory({peer});
  listing.add_expected()->set_node("gateway");
  listing.add_edges()->set_to("decode");
  listing.add_health()->set_restarts(3);
  table.set_directory(listing, now);
  CHECK(expected() == ids{0, 11});
  CHECK(merged().expected(1).state() == pb::Replica::STARTING);
  CHECK(merged().edges(0).to() == "decode");
  CHECK(merged().health(0).restarts() == 3);

  const auto link = answer(peer);
  CHECK(expected() == ids{0});
  SUBCASE("a broken link may come back") {
    table.broken(link, "cut", now);
    CHECK(expected() == ids{0, 11});
  }
  SUBCASE("a process that has said goodbye will not") {
    table.parted(link, now);
    CHECK(members().empty());
    CHECK(expected() == ids{0});
    CHECK(table.take_actions(now + 1h).dials.empty());
  }
}

TEST_CASE_FIXTURE(table_rig, "a remote replica that is lost before it was ever listed is expected for a while") {
  auto peer = process(1, 200, {11, 12});
  for (auto& replica : *peer.mutable_replicas())
    replica.set_host("192.0.2.2");
  peer.mutable_replicas(1)->set_state(pb::Replica::DRAINING);
  accept(peer, 7);
  SUBCASE("its link breaks") {
    table.broken(7, "cut", now);
    table.take_actions(now);
    REQUIRE(expected() == ids{0});
    CHECK(merged().expected(0).node() == "decode");
    REQUIRE(table.next_deadline(now) == now + 5s);
    now += 5s;
    CHECK(table.next_deadline(now) == time_point::max());
  }
  SUBCASE("but not if it says goodbye") {
    table.parted(7, now);
  }
  SUBCASE("nor if the directory has dropped it") {
    table.set_directory(directory({peer}), now);
    table.set_directory({}, now);
    table.broken(7, "cut", now);
  }
  CHECK(expected().empty());
}

TEST_CASE_FIXTURE(table_rig, "a successor is expected until the directory knows that a replica drains") {
  auto peer = process(1, 1, {11});
  peer.mutable_replicas(0)->set_model("key");
  const auto stale = directory({peer});
  table.set_directory(stale, now);
  const auto link = answer(peer);
  peer.mutable_replicas(0)->set_state(pb::Replica::DRAINING);
  table.set_roster(link, peer, now);
  REQUIRE(expected() == ids{0});
  CHECK(merged().expected(0).model() == "key");
  CHECK(merged().expected(0).role() == pb::DECODE);
  table.parted(link, now);
  table.set_directory(stale, now);
  CHECK(expected() == ids{0});
  table.set_directory(directory({peer}), now);
  CHECK(expected().empty());
}

TEST_CASE_FIXTURE(table_rig, "linking lasts until a new replica is a member, or for two seconds from its listing") {
  const auto listing = directory({process(2, 200, {21})});
  table.set_directory(listing, now);
  now += 1s;
  table.set_directory(listing, now);
  CHECK(merged().linking());
  SUBCASE("it lapses") {
    CHECK(table.next_deadline(now) == now + 1s);
    now += 1s;
    CHECK_FALSE(merged().linking());
  }
  SUBCASE("it does not return with a break") {
    accept(listing.processes(0), 7);
    CHECK_FALSE(merged().linking());
    table.broken(7, "cut", now);
    CHECK_FALSE(merged().linking());
  }
}

TEST_CASE_FIXTURE(table_rig, "another protocol is refused once, and neither dialled again nor expected") {
  table.set_directory(directory({process(1, 1, {11})}), now);
  CHECK_FALSE(table.greeted(hello(1, table.take_actions(now).dials.at(0).link, 99), true, now));
  CHECK_FALSE(table.greeted(hello(1, 7, 99), false, now));
  CHECK(log.lines().size() == 1);
  CHECK(table.take_actions(now + 1h).dials.empty());
  CHECK(expected().empty());
  CHECK_FALSE(merged().linking());
}

TEST_CASE_FIXTURE(table_rig, "members are ordered by role, node and id, without repeats or unknown values") {
  auto peer = process(2, 200, {9, 8, 7, 6, 5, 4, 0});
  peer.mutable_replicas(0)->set_role(pb::ROUTER);
  peer.mutable_replicas(1)->set_node("a");
  peer.mutable_replicas(4)->set_role(static_cast<pb::Role>(77));
  peer.mutable_replicas(5)->set_state(static_cast<pb::Replica::State>(77));
  accept(peer, 7);
  accept(process(3, 200, {7}), 8);
  CHECK(members() == ids{9, 8, 6, 7});

  peer.mutable_replicas()->RemoveLast();
  table.set_directory(directory({peer}), now);
  CHECK(expected().empty());
}

TEST_CASE_FIXTURE(table_rig, "a worker that is unfinished can be reached, but is no member until its record is whole") {
  auto peer = process(1, 1, {7});
  peer.mutable_replicas(0)->set_weights_key("key");
  table.set_directory(directory({peer}), now);
  CHECK(merged().expected(0).weights_key().empty());
  const auto link = answer(peer);
  CHECK(members().empty());
  REQUIRE(expected() == ids{7});
  CHECK(merged().expected(0).weights_key() == "key");
  CHECK(table.merge(now).links.contains(7));
  CHECK_FALSE(merged().linking());

  peer.mutable_replicas(0)->mutable_kv_format();
  table.set_directory(directory({peer}), now);
  CHECK(merged().linking());
  table.set_roster(link, peer, now);
  CHECK(members() == ids{7});
  CHECK((expected().empty() && !merged().linking()));
}

}  // namespace dynamo::test
