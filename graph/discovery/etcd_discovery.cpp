#include "graph/discovery/etcd_discovery.hpp"

#include <absl/strings/match.h>
#include <spdlog/spdlog.h>

#include <algorithm>

namespace dynamo {
namespace {

using std::chrono::steady_clock;

/// An etcd that is spoken to in the wrong way hangs up or answers in its own, which libcurl reports in these words.
std::string scheme_advice(bool uses_tls, const absl::Status& cause) {
  const auto says = [&](const char* words) { return absl::StrContains(cause.message(), words); };
  if (uses_tls && (says("SSL_ERROR_SYSCALL") || says("wrong version number") || says("unexpected eof")))
    return "; if it has no TLS, use etcd://";
  if (!uses_tls && (says("Empty reply") || says("reset by peer") || says("HTTP/0.9") || says("HTTPS server")))
    return "; if it has TLS, use etcds://";
  return "";
}

}  // namespace

etcd_discovery::etcd_discovery(etcd_url url, std::string certificates, listener on_change,
                               const discovery_timing& timing)
    : url_{std::move(url)},
      certificates_{std::move(certificates)},
      on_change_{std::move(on_change)},
      timing_{timing},
      prefix_{url_.prefix + "/hosts/"},
      key_{prefix_ + std::to_string(id_)},
      connection_{etcd_tls(certificates_), timing.timeout},
      table_{key_},
      thread_{&etcd_discovery::run, this} {}

etcd_discovery::~etcd_discovery() {
  connection_.interrupt();
  thread_.join();
  if (!may_have_lease_)
    return;
  // If this fails, the lease runs out by itself.
  store_connection last{etcd_tls(certificates_), timing_.farewell};
  etcd_client{last, origin()}.revoke(id_).IgnoreError();
}

void etcd_discovery::announce(const pb::Host& record) {
  auto bytes = record.SerializeAsString();
  const std::scoped_lock lock{mutex_};
  if (record_ == bytes)
    return;
  record_ = std::move(bytes);
  is_record_new_ = true;
  connection_.wake();
}

std::string etcd_discovery::origin() const {
  return (url_.uses_tls ? "https://" : "http://") + url_.endpoints[endpoint_].text();
}

void etcd_discovery::run() {
  bool is_away = false;
  bool has_joined = false;
  std::size_t failures = 0;  // In a row, of sessions to begin.
  while (true) {
    const auto endpoint = url_.endpoints[endpoint_].text();
    absl::Status status;
    {
      etcd_client etcd{connection_, origin()};
      const auto renewed = steady_clock::now();
      status = begin(etcd);
      failures = status.ok() ? 0 : failures + 1;
      if (status.ok() && std::exchange(is_away, false))
        spdlog::info("etcd is back, at {}", endpoint);
      if (status.ok() && !std::exchange(has_joined, true)) {
        auto others = table_.take_news().value_or(std::vector<pb::Host>{});
        spdlog::info("joined etcd at {} under the prefix {}; other hosts there: {}", endpoint, url_.prefix,
                     others.size());
        on_change_(std::move(others));
      }
      if (status.ok()) {
        // The news first: a host that comes back must not act on what it knew before.
        if (auto hosts = table_.take_news())
          on_change_(*std::move(hosts));
        listed_until_ = renewed + timing_.lease;
        status = follow(etcd);
      }
    }
    if (connection_.interrupted())
      return;
    spdlog::debug("the session with etcd at {} ended: {}", endpoint, message_of(status));
    if (failures == url_.endpoints.size() && !std::exchange(is_away, true))
      spdlog::warn("etcd is away ({}: {}{}); serving goes on, but no new host or process is found until it is back",
                   endpoint, message_of(status), has_joined ? "" : scheme_advice(url_.uses_tls, status));
    if (failures % url_.endpoints.size() == 0)
      connection_.pause(steady_clock::now() + timing_.retry);
    if (connection_.interrupted())
      return;
    endpoint_ = (endpoint_ + 1) % url_.endpoints.size();
  }
}

absl::Status etcd_discovery::begin(etcd_client& etcd) {
  if (const auto revision = etcd.keep_alive(id_); absl::IsNotFound(revision.status())) {
    may_have_lease_ = may_have_lost_records_ = true;
    DYNAMO_RETURN_IF_ERROR(etcd.grant(id_, timing_.lease));
  } else {
    DYNAMO_RETURN_IF_ERROR(revision.status());
    may_have_lost_records_ |= *revision < table_.revision();
  }
  // Writing first makes an etcd that takes no writes count as away.
  written_at_ = awaited_ = 0;
  DYNAMO_RETURN_IF_ERROR(write_record(etcd));
  DYNAMO_ASSIGN_OR_RETURN(const auto listing, etcd.list(prefix_));
  // The watch will not tell what happened to the record between the write and the listing.
  is_record_stale_ = written_at_ != 0 && std::ranges::none_of(listing.entries, [&](const stored_record& each) {
                       return each.key == key_ && each.changed_at == written_at_;
                     });
  const bool has_lost = std::exchange(may_have_lost_records_, false);
  table_.replace(listing, has_lost ? std::optional{steady_clock::now() + timing_.grace} : std::nullopt);
  etcd.watch(prefix_, listing.revision + 1);
  return absl::OkStatus();
}

absl::Status etcd_discovery::follow(etcd_client& etcd) {
  auto next_beat = steady_clock::now() + timing_.beat;
  auto next_write = steady_clock::now();
  while (!connection_.interrupted()) {
    if (auto hosts = table_.take_news())
      on_change_(*std::move(hosts));
    connection_.wait(must_write() ? std::min(next_write, next_beat) : next_beat);
    DYNAMO_ASSIGN_OR_RETURN(const auto changes, etcd.take_changes());
    for (const auto& change : changes) {
      table_.apply(change);
      // Someone deleted it, or a write that we gave up on arrived late.
      is_record_stale_ |= change.key == key_ && change.changed_at > written_at_;
    }
    if (steady_clock::now() >= next_beat) {
      DYNAMO_RETURN_IF_ERROR(beat(etcd));
      next_beat = steady_clock::now() + timing_.beat;
    }
    if (steady_clock::now() >= next_write && must_write()) {
      DYNAMO_RETURN_IF_ERROR(write_record(etcd));
      next_write = steady_clock::now() + timing_.spacing;
    }
  }
  return absl::OkStatus();
}

/// A watch that has died in silence looks like one with nothing to say, until etcd shows a change that it lacks.
absl::Status etcd_discovery::beat(etcd_client& etcd) {
  const auto renewed = steady_clock::now();
  DYNAMO_ASSIGN_OR_RETURN(const auto revision, etcd.keep_alive(id_));
  if (revision < table_.revision())
    return absl::UnavailableError("its revision went back");
  if (table_.revision() < awaited_)
    return absl::UnavailableError("the watch is silent");
  listed_until_ = renewed + timing_.lease;
  table_.expire(steady_clock::now());
  if (revision == table_.revision())
    return absl::OkStatus();
  // The changes may be to keys that are not ours.
  DYNAMO_ASSIGN_OR_RETURN(const auto summary, etcd.summarise(prefix_));
  if (!table_.confirm(summary))
    awaited_ = table_.revision() + 1;
  return absl::OkStatus();
}

bool etcd_discovery::must_write() {
  const std::scoped_lock lock{mutex_};
  return is_record_new_ || is_record_stale_;
}

absl::Status etcd_discovery::write_record(etcd_client& etcd) {
  std::unique_lock lock{mutex_};
  const auto bytes = record_;
  is_record_new_ = is_record_stale_ = false;
  lock.unlock();
  if (bytes) {
    DYNAMO_ASSIGN_OR_RETURN(written_at_, etcd.put(key_, *bytes, id_));
  }
  return absl::OkStatus();
}

}  // namespace dynamo
