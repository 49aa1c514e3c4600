#include <sys/wait.h>

#include <atomic>
#include <latch>

#include "engine/hub/mock_hub.hpp"
#include "engine/kv/stores/block_format.hpp"
#include "engine/kv/stores/chain_search.hpp"
#include "local_seaweed.hpp"

namespace dynamo::test {
namespace {

using namespace std::chrono_literals;
using verb = s3_request::verb;

/// Sets the credentials in the environment, and has a part of the bucket at `url` to itself.
class object_rig : public store_rig {
public:
  explicit object_rig(std::string url, int slots = 128, std::size_t block_bytes = 5000)
      : store_rig{slots, block_bytes}, bucket{std::move(url)} {
    ::setenv("AWS_ACCESS_KEY_ID", local_seaweed::access_key, 1);
    ::setenv("AWS_SECRET_ACCESS_KEY", local_seaweed::secret_key, 1);
    ::setenv("AWS_SESSION_TOKEN", "", 1);
    ::setenv("no_proxy", "127.0.0.1", 1);
  }

  absl::StatusOr<std::unique_ptr<block_medium>> try_open(std::uint64_t capacity) const {
    pb::TierSettings settings;
    settings.set_object_bytes(capacity * block_format{blocks}.stored_bytes());
    settings.set_object_url(bucket + "/" + prefix);
    settings.set_object_region("us-east-1");
    return open_object_store(settings, blocks);
  }

  std::unique_ptr<block_medium> open(std::uint64_t capacity = 100'000) const { return must(try_open(capacity)); }

  std::string url_of(const std::string& key) const { return bucket + "/" + prefix + "/kv-blocks/" + key; }
  std::string url_of(int block) const {
    return url_of(block_format{blocks}.folder() + "/" + block_name(hash_of(block)));
  }

  /// Of any kind, up to 1000.
  int objects() const {
    const auto page = must(local_seaweed::call(verb::get, bucket + "?list-type=2&prefix=" + prefix + "%2F"));
    int count = 0;
    for (auto at = page.find("<Key>"); at != std::string::npos; at = page.find("<Key>", at + 1))
      ++count;
    return count;
  }

  std::string bucket;
  std::string prefix = std::to_string(random_id());
};

}  // namespace

TEST_CASE("blocks that one worker puts in the bucket are found and read by another of the same format") {
  const auto* server = local_seaweed::shared();
  if (server == nullptr)
    return;
  // Large enough for libcurl to send "Expect".
  for (const auto& [count, block_bytes] : {std::pair{40, 5000}, {2, 1'100'000}}) {
    object_rig rig{server->bucket(), count + 1, static_cast<std::size_t>(block_bytes)};
    CHECK(rig.write(*rig.open(), 0, count).blocks == count);
    const auto other = rig.open();
    CHECK(store_rig::find(*other, 0, count).status.ok());
    CHECK(store_rig::find(*other, 0, 125).blocks == count);
    CHECK(store_rig::find(*other, 0, 0).status.ok());
    CHECK(rig.read(*other, 0, count).blocks == count);
    const auto beyond = rig.read(*other, 0, count + 1);
    CHECK(beyond.blocks == count);
    CHECK(absl::IsNotFound(beyond.status));

    rig.blocks.format.set_weights("tuned");
    CHECK(store_rig::find(*rig.open(), 0, count).blocks == 0);
    CHECK(absl::IsNotFound(rig.read(*rig.open(), 0, count).status));
  }
}

TEST_CASE("a damaged object is deleted, and the blocks before it count") {
  const auto* server = local_seaweed::shared();
  if (server == nullptr)
    return;
  const object_rig rig{server->bucket()};
  const auto store = rig.open();
  rig.write(*store, 0, 4);
  const auto good = must(local_seaweed::call(verb::get, rig.url_of(2)));
  auto flipped = good;
  flipped.back() ^= 1;
  for (const auto& content : {std::string{}, good.substr(0, 100), good + "x", std::string(1 << 20, 'x'), flipped,
                              must(local_seaweed::call(verb::get, rig.url_of(3)))}) {
    must(local_seaweed::call(verb::put, rig.url_of(2), content));
    std::ranges::fill(rig.slot(3), std::byte{7});
    const auto result = rig.read(*store, 0, 3);
    CHECK(result.blocks == 2);
    CHECK(absl::IsDataLoss(result.status));
    CHECK(fails_with(result.status, rig.url_of(2) + " is damaged"));
    CHECK(rig.slot(3).front() == std::byte{7});
    CHECK(rig.objects() == 3);
  }
}

TEST_CASE("a refusal or a missing bucket is explained, and no secret is repeated") {
  const auto* server = local_seaweed::shared();
  if (server == nullptr)
    return;
  const object_rig absent{server->origin() + "/absent"};
  CHECK(fails_with(absent.write(*absent.open(), 0, 1).status, "the bucket does not exist"));
  CHECK(fails_with(absent.read(*absent.open(), 0, 1).status, "the bucket does not exist"));

  const object_rig rig{server->bucket()};
  ::setenv("AWS_SECRET_ACCESS_KEY", "hunter2", 1);
  const auto refused = rig.write(*rig.open(), 0, 2).status;
  CHECK(fails_with(refused, rig.bucket + ": the answer was HTTP 403 SignatureDoesNotMatch; check AWS_ACCESS_KEY_ID"));
  CHECK(absl::IsPermissionDenied(store_rig::find(*rig.open(), 0, 2).status));
  ::setenv("AWS_SECRET_ACCESS_KEY", "hunter2\n", 1);
  CHECK(message_of(rig.try_open(1).status()) ==
        "AWS_SECRET_ACCESS_KEY holds a line break or another control character");
  ::unsetenv("AWS_SECRET_ACCESS_KEY");
  CHECK(fails_with(rig.try_open(1).status(), "needs both"));
  ::unsetenv("AWS_ACCESS_KEY_ID");
  CHECK(fails_with(rig.write(*rig.open(), 0, 2).status, "AccessDenied; set AWS_ACCESS_KEY_ID"));
  CHECK(fails_with(rig.try_open(0).status(), "too small for one block"));
  CHECK(rig.objects() == 0);
}

TEST_CASE("the bucket keeps to its cap across runs and formats, losing its oldest blocks and nothing else") {
  const auto* server = local_seaweed::shared();
  if (server == nullptr)
    return;
  object_rig rig{server->bucket()};
  const auto name = block_name(store_rig::hash_of(0));
  const auto format = block_format{rig.blocks}.folder();
  const std::vector<std::string> foreign{"notes", format + "/notes.kv", "vault/" + name,
                                         "inner/" + format + "/" + name};
  for (const auto& key : foreign)
    must(local_seaweed::call(verb::put, rig.url_of(key), std::string(100'000, 'x')));
  rig.write(*rig.open(32), 0, 24);
  CHECK(rig.objects() == 4 + 24);
  std::this_thread::sleep_for(1100ms);  // Objects are dated in whole seconds.

  rig.blocks.format.set_weights("tuned");
  {
    const auto store = rig.open(32);
    CHECK(rig.write(*store, 0, 24).blocks == 24);
    CHECK(rig.read(*store, 0, 24).blocks == 24);
    for (int first = 24; first < 120; first += 48) {
      CHECK(rig.write(*store, first, first + 48).blocks == 48);
      CHECK(rig.objects() <= 4 + 32);
      CHECK(rig.objects() >= 4 + 28);
    }
  }
  const auto smaller = rig.open(8);
  CHECK(eventually([&] { return rig.objects() <= 4 + 8; }));
  for (const auto& key : foreign)
    CHECK(local_seaweed::call(verb::head, rig.url_of(key)).ok());
}

TEST_CASE("a read overtakes a long write, and a sweep counts every page of the listing") {
  const auto* server = local_seaweed::shared();
  if (server == nullptr)
    return;
  const object_rig rig{server->bucket(), 1020, 8};
  auto store = rig.open();
  rig.write(*store, 0, 1);
  std::atomic<int> written = -1;
  store->write(store_rig::batch_of(1, 1020), [&](const transfer_result& result) { written = result.blocks; });
  CHECK(store_rig::find(*store, 0, 1).blocks == 1);
  CHECK(rig.read(*store, 0, 1).blocks == 1);
  CHECK(written == -1);
  CHECK(eventually([&] { return written != -1; }));
  store = rig.open(1120);
  REQUIRE(written == 1019);
  CHECK(eventually([&] { return rig.objects() == 1120 - 1120 / 8; }));
}

TEST_CASE("a frozen or dead server fails every batch, and the store works again once it is back") {
  auto* server = local_seaweed::shared();
  if (server == nullptr)
    return;
  const object_rig rig{server->bucket()};
  const auto store = rig.open();
  rig.write(*store, 0, 64);
  server->signal(SIGSTOP);
  ::waitpid(server->pid(), nullptr, WUNTRACED);
  rig.open()->read(store_rig::batch_of(100, 101), [](const transfer_result&) { FAIL_CHECK("its store has ended"); });
  std::latch ended{21};
  const auto timed_out = [&](const transfer_result& result) {
    CHECK(result.blocks == 0);
    CHECK(fails_with(result.status, "the server was silent for 3 s"));
    ended.count_down();
  };
  for (int first = 0; first < 7 * 9; first += 9) {
    store->read(store_rig::batch_of(first, first + 9), timed_out);
    store->write(store_rig::batch_of(64, 80), timed_out);
    store->find(store_rig::hashes(0, 64), timed_out);
  }
  ended.wait();
  server->signal(SIGCONT);
  CHECK(eventually([&] { return rig.read(*store, 0, 64).blocks == 64; }));

  server->kill();
  CHECK(fails_with(rig.read(*store, 0, 4).status, "cannot read " + rig.url_of(0)));
  CHECK(absl::IsUnavailable(rig.write(*store, 0, 4).status));
  CHECK(absl::IsUnavailable(store_rig::find(*rig.open(), 0, 4).status));
}

TEST_CASE("the end of a stored chain is found in a few rounds, and none or all of it in one") {
  for (const int length : {0, 1, 2, 3, 11, 125, 730}) {
    const auto chain = store_rig::hashes(0, length);
    for (int stored = 0; stored <= length; stored += length > 125 ? 73 : 1) {
      chain_search search{chain, 8};
      int rounds = 0;
      for (; search.probe_count() > 0; ++rounds) {
        std::size_t hits = 0;
        while (std::cmp_less(hits, search.probe_count()) &&
               std::ranges::find(chain, search.probe(hits)) - chain.begin() < stored)
          ++hits;
        search.learn({static_cast<int>(hits), absl::NotFoundError("")});
      }
      CHECK(search.result().blocks == stored);
      CHECK(search.result().status.ok() == (stored == length));
      CHECK(rounds <= (stored == 0 || stored == length ? 1 : 4));
    }
  }
}

TEST_CASE("writes stop when the bucket cannot be kept to its cap, and a redirect is not followed") {
  std::atomic<int> puts = 0;
  std::atomic<int> strays = 0;
  const loopback_server server{[&](const httplib::Request& request, httplib::Response& response) {
    const bool signs_token =
        request.get_header_value("Authorization").find("x-amz-security-token") != std::string::npos;
    strays += request.path == "/elsewhere" || !signs_token ? 1 : 0;
    puts += request.method == "PUT" ? 1 : 0;
    response.status = request.method == "PUT" ? 200 : 403;
    response.set_content("<Error><Code>AccessDenied</Code><Message>hunter2</Message></Error>", "text/xml");
    if (request.has_param("list-type") && puts == 0) {
      response.status = 200;
      response.set_content("<ListBucketResult/>", "text/xml");
    }
    if (request.method == "GET" && !request.has_param("list-type"))
      response.set_redirect("/elsewhere", 307);
  }};
  const object_rig rig{server.url() + "/blocks"};
  ::setenv("AWS_SESSION_TOKEN", "hunter2", 1);
  const auto store = rig.open(32);
  const auto result = rig.write(*store, 0, 32);
  CHECK(result.blocks == 4);
  CHECK(fails_with(result.status, "cannot write to object_cache: cannot list " + rig.bucket));
  CHECK(message_of(result.status).find("hunter2") == std::string::npos);
  CHECK(rig.write(*store, 0, 32).blocks == 0);
  CHECK(puts == 4);
  CHECK(fails_with(rig.read(*store, 0, 1).status, "HTTP 307"));
  CHECK(strays == 0);
}

}  // namespace dynamo::test
