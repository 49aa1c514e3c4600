#include "actors/weights/weights_search.hpp"

#include <algorithm>
#include <random>

#include "support/environment.hpp"

namespace dynamo::test {
namespace {

using namespace std::chrono_literals;
using kind = weights_search::step::kind;
using key = pb::WeightsKey;

constexpr replica_id self = 50;

key key_of(key::Standing standing, const std::string& files = "", const std::string& revision = "") {
  key result;
  result.set_standing(standing);
  result.set_layout("panels");
  result.mutable_origin()->set_files(files);
  result.mutable_origin()->set_revision(revision);
  if (standing >= key::ON_TRUST)
    result.set_fingerprint("of " + files);
  return result;
}

struct search_rig {
  /// One with no key is still loading.
  pb::Replica& add(replica_id id, const std::optional<key>& theirs) {
    const bool is_member = theirs && theirs->standing() >= key::ON_TRUST;
    auto& record = is_member ? *graph.add_replicas() : *graph.add_expected();
    record.set_id(id);
    record.set_role(pb::DECODE);
    record.set_model("model");
    record.set_weights_key(theirs ? theirs->SerializeAsString() : "");
    if (is_member)
      record.mutable_kv_format();
    return record;
  }

  weights_search begin(const key& wanted, replica_id id = self) const { return {id, "model", wanted, now}; }
  weights_search::step next(weights_search& search, time_point::duration later = {}) {
    return search.next(topology{graph}, now += later);
  }
  weights_search::step first_step(const key& wanted, replica_id id = self) {
    auto search = begin(wanted, id);
    return next(search);
  }

  pb::Topology graph;
  time_point now = time_point{} + 1h;
};

}  // namespace

TEST_CASE_FIXTURE(search_rig, "a peer's weights are taken only if nothing on this host contradicts them") {
  auto theirs = key_of(key::CHECKED, "files", "commit");
  theirs.mutable_origin()->set_architecture("llama");
  add(1, theirs);
  CHECK(first_step(key_of(key::FAILS)).peer == 1);
  CHECK(first_step(key_of(key::LOADS, "files")).peer == 1);
  CHECK(first_step(key_of(key::LOADS, "files", "commit")).peer == 1);
  CHECK(first_step(key_of(key::DOWNLOADS, "", "commit")).peer == 1);

  auto other_layout = key_of(key::LOADS, "files");
  other_layout.set_layout("rows");
  auto other_config = key_of(key::LOADS, "files");
  other_config.mutable_origin()->set_architecture("llama with yarn");
  for (const auto& ours : {key_of(key::LOADS, "new"), key_of(key::LOADS, "files", "new"),
                           key_of(key::LOADS, "replaced", "commit"), other_layout, other_config}) {
    const auto step = first_step(ours);
    CHECK((step.what == kind::load && step.passed_over));
  }
  graph.mutable_replicas(0)->set_model("another");
  CHECK(first_step(key_of(key::FAILS)).peer == 0);
}

TEST_CASE_FIXTURE(search_rig, "a copy that was taken on trust gives way to weights that a host has checked") {
  add(1, key_of(key::ON_TRUST, "old"));
  CHECK(first_step(key_of(key::FAILS)).peer == 1);
  add(2, key_of(key::CHECKED, "new"));
  for (replica_id id = 10; id < 30; ++id)
    CHECK(first_step(key_of(key::FAILS), id).peer == 2);
}

TEST_CASE_FIXTURE(search_rig, "workers spread over the sources, and ask one that drains last") {
  for (replica_id id = 1; id <= 4; ++id)
    add(id, key_of(key::CHECKED, "files")).set_state(id == 4 ? pb::Replica::DRAINING : pb::Replica::READY);
  std::map<replica_id, int> asked;
  for (replica_id id = 100; id < 400; ++id)
    ++asked[first_step(key_of(key::FAILS), id).peer];
  REQUIRE(asked.size() == 3);
  for (const auto& [id, count] : asked)
    CHECK((id != 4 && count > 70));
}

TEST_CASE_FIXTURE(search_rig,
                  "a source that fails is followed by another and then by storage, and a busy one is awaited") {
  add(1, key_of(key::CHECKED, "files"));
  add(2, key_of(key::CHECKED, "files"));
  auto search = begin(key_of(key::LOADS, "files"));
  const auto first = next(search).peer;
  search.on_failed(first, false, now);
  const auto second = next(search).peer;
  CHECK(first + second == 3);
  search.on_failed(second, true, now);
  CHECK(next(search).what == kind::wait);
  CHECK(next(search, weights_search::busy_pause).peer == second);
  search.on_failed(second, false, now);
  CHECK(next(search).what == kind::load);
}

TEST_CASE_FIXTURE(search_rig, "a worker with no files waits while a peer loads, and not long for nobody") {
  auto search = begin(key_of(key::FAILS));
  add(1, key_of(key::FAILS));
  add(2, key_of(key::DOWNLOADS));
  CHECK(next(search, 1h).what == kind::wait);
  CHECK(first_step(key_of(key::LOADS, "files")).what == kind::load);
  graph.mutable_expected()->RemoveLast();
  CHECK(next(search, weights_search::patience - 1ms).what == kind::wait);
  CHECK(next(search, 1ms).what == kind::load);
}

TEST_CASE_FIXTURE(search_rig, "a peer that is listed but out of reach is not awaited for ever") {
  add(1, std::nullopt);
  CHECK(first_step(key_of(key::LOADS, "files")).what == kind::load);
  for (const auto& [standing, limit] : {std::pair{key::DOWNLOADS, weights_search::keyless_wait},
                                        std::pair{key::FAILS, weights_search::last_keyless_wait}}) {
    auto search = begin(key_of(standing));
    CHECK(next(search, limit - 1ms).what == kind::wait);
    CHECK(next(search, weights_search::patience).what == kind::load);
  }
}

TEST_CASE_FIXTURE(search_rig, "a worker that has the files leaves them to an earlier one that has the same") {
  add(1, key_of(key::LOADS, "files"));
  CHECK(first_step(key_of(key::LOADS, "files")).what == kind::wait);
  CHECK(first_step(key_of(key::LOADS, "others")).what == kind::load);
  auto earlier = key_of(key::LOADS, "files");
  earlier.set_since_us(-1);
  CHECK(first_step(earlier).what == kind::load);
}

TEST_CASE_FIXTURE(search_rig, "storage waits for the links that are being made") {
  graph.set_linking(true);
  CHECK(first_step(key_of(key::LOADS, "files")).what == kind::wait);
}

TEST_CASE_FIXTURE(search_rig, "of workers that start together with no source, exactly one downloads") {
  for (unsigned seed = 0; seed < 50; ++seed) {
    std::mt19937 random{seed};
    graph.Clear();
    std::vector<weights_search> searches;
    for (replica_id id = 1; id <= 6; ++id) {
      auto wanted = key_of(id == 3 || random() % 2 == 0 ? key::DOWNLOADS : key::FAILS);
      wanted.set_since_us(static_cast<std::int64_t>(random() % 3));
      CHECK(may_download(add(id, wanted)) == (wanted.standing() == key::DOWNLOADS));
      searches.push_back(begin(wanted, id));
    }
    const auto loads = [&](weights_search& search) { return next(search).what == kind::load; };
    CHECK(std::ranges::count_if(searches, loads) == 0);
    now += 1h;
    CHECK(std::ranges::count_if(searches, loads) == 1);
  }
}

}  // namespace dynamo::test
