#include "actors/weights/weights_stream.hpp"

#include <deque>
#include <thread>

#include "base/checksum.hpp"
#include "support/environment.hpp"
#include "transport/error.hpp"

namespace dynamo::test {
namespace {

using namespace std::chrono_literals;

/// A source on an actor whose mailbox the test serves.
class source_rig : public node_context {
public:
  source_rig() {
    const auto fill = [](snapshot_draft& draft) {
      const auto payload = must(draft.reserve("manifest", (std::size_t{17} << 20U) + 5));
      for (std::size_t i = 0; i < payload.size(); i += 4093)
        payload[i] = static_cast<std::byte>(i / 4093);
      return absl::OkStatus();
    };
    image = must(snapshot_store{}.open_or_build({.kind = "weights"}, fill));
    source.emplace(*this, image, "key", "");
  }

  pb::WeightsOffer ask(replica_id from, const std::string& key = "key") {
    offer_.reset();
    source->on_ask(from, key);
    while (!offer_) {
      std::unique_lock lock{mutex_};
      posted_.wait(lock, [this] { return !tasks_.empty(); });
      tasks_.front()();
      tasks_.pop_front();
    }
    return *offer_;
  }

  static absl::StatusOr<snapshot> fetch(weights_reader& reader, const std::stop_token& stop = {}) {
    return snapshot_store{}.open_or_build({.kind = "weights"},
                                          [&](snapshot_draft& draft) { return reader.fetch(draft, stop); });
  }

  static absl::StatusOr<snapshot> fetch(const pb::WeightsOffer& offer) {
    weights_reader reader{1, "", 1min};
    reader.on_offer(offer);
    return fetch(reader);
  }

  replica_id id() const override { return 1; }
  time_point now() const override { return {}; }
  sequence_id fresh_id() override { return 1; }
  const topology& members() const override { return nobody_; }
  void send(replica_id /*to*/, pb::ToGateway /*message*/) override {}
  void send(replica_id /*to*/, pb::ToRouter /*message*/) override {}
  void send(replica_id /*to*/, pb::ToWorker message) override { offer_ = message.weights_offer(); }
  void post(std::function<void()> task) override {
    const std::lock_guard lock{mutex_};
    tasks_.push_back(std::move(task));
    posted_.notify_one();
  }
  void post_after(time_point::duration /*delay*/, std::function<void()> task) override { post(std::move(task)); }
  void report_ready() override {}
  void report_drained() override {}
  void report_failure(const absl::Status& /*cause*/) override {}

private:
  topology nobody_;
  std::optional<pb::WeightsOffer> offer_;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::function<void()>> tasks_;

public:
  snapshot image;
  std::optional<weights_source> source;
};

}  // namespace

TEST_CASE_FIXTURE(source_rig, "a reader gets the source's image, and refuses one that fails its checksum") {
  auto offer = ask(2);
  const auto copy = must(fetch(offer));
  CHECK(copy.manifest == image.manifest);
  CHECK(copy.payload_checksum == checksum(image.payload));

  offer.mutable_memory()->set_bytes(offer.memory().bytes() - 1);
  CHECK(fails_with(fetch(offer).status(), "fails the checksum"));
  offer.set_manifest("\xff");
  CHECK(fails_with(fetch(offer).status(), "malformed"));
  CHECK(fails_with(fetch(ask(2, "another key")).status(), "other weights"));
}

TEST_CASE_FIXTURE(source_rig, "a source serves a few readers at a time, and forgets those that are done or gone") {
  const auto is_busy = [&](replica_id reader) { return absl::IsResourceExhausted(from_proto(ask(reader).refusal())); };
  for (replica_id reader = 10; reader < 10 + weights_source::max_readers; ++reader)
    CHECK_FALSE(is_busy(reader));
  CHECK(is_busy(2));
  CHECK_FALSE(is_busy(10));
  source->on_done(10);
  CHECK_FALSE(is_busy(2));
  CHECK(is_busy(3));
  source->on_topology();
  CHECK(fetch(ask(3)).ok());
}

TEST_CASE_FIXTURE(source_rig, "a source with other weights, or a reader with no room, is not taken for a busy source") {
  const auto fails_as_busy = [](const pb::WeightsOffer& offer) {
    weights_reader reader{1, "", 1min};
    reader.on_offer(offer);
    CHECK_FALSE(fetch(reader).ok());
    return reader.found_busy();
  };
  auto too_large = ask(10);
  too_large.mutable_memory()->set_bytes(std::uint64_t{1} << 63U);
  CHECK_FALSE(fails_as_busy(too_large));
  CHECK_FALSE(fails_as_busy(ask(2, "another key")));
  for (replica_id reader = 10; reader < 10 + weights_source::max_readers; ++reader)
    ask(reader);
  CHECK(fails_as_busy(ask(2)));
}

TEST_CASE("a reader gives up on a source that is silent or has left, and when it is stopped") {
  weights_reader impatient{1, "", 1ms};
  CHECK(fails_with(source_rig::fetch(impatient).status(), "stalled"));

  weights_reader patient{1, "", 1h};
  std::stop_source stop;
  const std::jthread stopper{[&] { stop.request_stop(); }};
  CHECK(absl::IsCancelled(source_rig::fetch(patient, stop.get_token()).status()));
  const std::jthread news{[&] { patient.fail(absl::UnavailableError("it has left")); }};
  CHECK(fails_with(source_rig::fetch(patient).status(), "it has left"));
}

}  // namespace dynamo::test
