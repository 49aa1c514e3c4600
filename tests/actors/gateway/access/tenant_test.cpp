#include "actors/gateway/access/tenant.hpp"

#include <algorithm>
#include <random>

#include "support/environment.hpp"
#include "transport/error.hpp"

namespace dynamo::test {
namespace {

struct tenancy {
  std::shared_ptr<tenant> add(const tenant_terms& terms) const {
    ++commons->tenants;
    return std::make_shared<tenant>(commons, terms);
  }

  std::shared_ptr<tenant_commons> commons = std::make_shared<tenant_commons>();
};

}  // namespace

TEST_CASE("a faulty key entry is named by its line, and no key is quoted") {
  for (const auto& [entry, cause] : {std::pair{"name=a secret", "must come first"},
                                     {"secret other-secret", "word 2"},
                                     {"secret share=nan", "share must be"},
                                     {"secret share=1 share=2", "twice"},
                                     {"secret max_strict_priority=-1", "0 or more"},
                                     {"secret cache=1", "own or shared"},
                                     {"sha256:secret", "64 hex digits"},
                                     {"secr\xc3\xa9t", "ASCII"},
                                     {"version 2", "version 1"},
                                     {"first", "listed twice"},
                                     {"secret name=one share=2", "must agree"}}) {
    std::vector<api_key> keys;
    const auto status = parse_api_keys(std::string{"first name=one\n\n"} + entry, "\n", "keys", keys);
    CHECK(fails_with(status, "keys:3: "));
    CHECK(fails_with(status, cause));
    CHECK(message_of(status).find("secr") == std::string::npos);
  }
}

TEST_CASE("a rate admits a minute's worth at once and then its pace, divided among the gateways") {
  std::mt19937 random{5};
  for (const std::size_t gateways : {1, 3}) {
    const auto client = tenancy{}.add({.name = "a", .requests_per_minute = 90});
    const auto start = std::chrono::steady_clock::now();
    double admitted = 0;
    for (auto now = start; now < start + std::chrono::minutes{10}; now += std::chrono::milliseconds{random() % 100})
      admitted += client->admit(gateways, now).ok() ? 1 : 0;
    CHECK(std::abs(admitted - (11 * 90.0 / gateways)) <= 1);
  }
}

TEST_CASE("tokens beyond the quota are a debt, and Retry-After says when it is paid") {
  const auto client = tenancy{}.add({.name = "a", .tokens_per_minute = 60});
  const auto now = std::chrono::steady_clock::now() + std::chrono::hours{1};
  must(client->seat({.capacity = 8, .prompt_tokens = 50}, now))->count_output(100);
  const auto wait = std::chrono::seconds{retry_after_seconds(client->seat({.capacity = 8}, now).status())};
  CHECK(wait.count() == 91);
  CHECK(fails_with(client->admit(1, now), "60 tokens a minute"));
  CHECK_FALSE(client->seat({.capacity = 8}, now + wait - std::chrono::seconds{1}).ok());
  CHECK(client->seat({.capacity = 8}, now + wait).ok());
}

TEST_CASE("however two tenants flood, a third finds a place, goes first and keeps to its ceilings") {
  constexpr std::size_t capacity = 40;
  const tenancy gateway;
  const std::array floods{gateway.add({.name = "a", .share = 2}), gateway.add({.name = "b"})};
  const auto other = gateway.add({.name = "c", .max_priority = 3});
  std::vector<std::unique_ptr<tenant_seat>> held;
  std::mt19937 random{9};
  for (int step = 0; step < 2000; ++step) {
    if (auto seat = floods.at(random() % 2)->seat({.capacity = capacity}, {}); seat.ok())
      held.push_back(*std::move(seat));
    if (random() % 3 == 0)
      held.erase(held.begin() + static_cast<std::ptrdiff_t>(random() % held.size()));
    REQUIRE(held.size() < capacity);
  }
  pb::Hints hints;
  hints.set_priority(9);
  hints.set_strict_priority(9);
  must(other->seat({.capacity = capacity}, {}))->mark(hints);
  CHECK((hints.is_light() && hints.priority() == 3 && hints.strict_priority() == 0));
  held.back()->mark(hints);
  CHECK_FALSE(hints.is_light());
  held.clear();
  CHECK(gateway.commons->pools[0].held == 0);
}

}  // namespace dynamo::test
