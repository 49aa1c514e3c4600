#pragma once

#include <algorithm>
#include <mutex>
#include <set>

#include "discovery/local_etcd.hpp"
#include "graph/discovery/etcd_discovery.hpp"
#include "transport/protocol.hpp"

namespace dynamo::test {

using addresses = std::set<std::string>;

/// Long enough never to run out in a test.
inline constexpr std::chrono::hours never{1};

/// Nothing here runs out, so a test shows that the one mechanism it turns on is enough.
inline constexpr discovery_timing patient{.lease = never,
                                          .beat = never,
                                          .timeout = std::chrono::seconds{30},
                                          .retry = std::chrono::milliseconds{20},
                                          .grace = never,
                                          .farewell = std::chrono::seconds{30}};

inline discovery_timing with_beats(discovery_timing timing = patient) {
  timing.beat = std::chrono::milliseconds{50};
  return timing;
}

inline pb::Host record_of(const std::string& address, std::uint32_t protocol = protocol_version) {
  pb::Host record;
  record.set_protocol(protocol);
  record.set_address(address);
  return record;
}

inline std::string url_of(std::uint16_t port) {
  return fmt::format("etcd://127.0.0.1:{}", port);
}

/// Announces itself, and keeps every view that its listener gets.
class test_host {
public:
  test_host(const std::string& address, const std::string& url, const discovery_timing& timing = patient,
            const std::string& certificates = {})
      : discovery_{must(parse_etcd_url(url)), certificates, [this](const auto& hosts) { note(hosts); }, timing} {
    announce(record_of(address));
  }

  void announce(const pb::Host& record) { discovery_.announce(record); }

  std::vector<addresses> views() const {
    const std::scoped_lock lock{mutex_};
    return views_;
  }

  bool comes_to_see(const addresses& expected) const {
    return eventually([&] {
      const auto all = views();
      return !all.empty() && all.back() == expected;
    });
  }

  /// Whether a host left the view after it had been in it.
  bool ever_lost(const std::string& address) const {
    return !std::ranges::is_partitioned(views(), [&](const auto& view) { return !view.contains(address); });
  }

private:
  void note(const std::vector<pb::Host>& hosts) {
    const std::scoped_lock lock{mutex_};
    auto& view = views_.emplace_back();
    for (const auto& host : hosts)
      view.insert(host.address());
  }

  mutable std::mutex mutex_;
  std::vector<addresses> views_;
  etcd_discovery discovery_;
};

}  // namespace dynamo::test
