#include "graph/discovery/host_table.hpp"

#include "discovery/test_host.hpp"

namespace dynamo::test {
namespace {

stored_record entry(const std::string& key, store_revision changed_at) {
  return {key, record_of(key).SerializeAsString(), changed_at};
}

}  // namespace

TEST_CASE("changes to other programs' keys are not taken for a dead watch") {
  host_table table{"own"};
  table.replace({5, 2, {entry("own", 2), entry("b", 4)}}, std::nullopt);
  CHECK(table.confirm({9, 2, {entry("b", 4)}}));
  CHECK(table.revision() == 9);
  CHECK_FALSE(table.confirm({12, 2, {entry("b", 10)}}));
  CHECK_FALSE(table.confirm({12, 1, {entry("own", 2)}}));
  CHECK(table.revision() == 9);
}

TEST_CASE("a grace outlasts further listings, and ends for a host that announces itself") {
  const time_point end{never};
  host_table table{"own"};
  table.replace({9, 2, {entry("a", 8), entry("b", 9)}}, std::nullopt);
  CHECK(table.take_news()->size() == 2);
  table.replace({1}, end);
  table.replace({1}, std::nullopt);
  CHECK(table.confirm({1}));
  table.apply(entry("a", 2));
  table.expire(end - std::chrono::seconds{1});
  CHECK_FALSE(table.take_news());
  table.expire(end);
  const auto hosts = table.take_news().value();
  REQUIRE(hosts.size() == 1);
  CHECK(hosts.front().address() == "a");
}

}  // namespace dynamo::test
