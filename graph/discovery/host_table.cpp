#include "graph/discovery/host_table.hpp"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "graph/file/wording.hpp"
#include "transport/protocol.hpp"

namespace dynamo {

void host_table::replace(const record_listing& listing, std::optional<time_point> grace_end) {
  for (auto& [key, held] : records_) {
    if (grace_end || !held.grace_end)
      held.grace_end = grace_end.value_or(time_point::min());
  }
  for (const auto& entry : listing.entries)
    store(entry.key, *entry.value);
  expire(time_point::min());
  revision_ = listing.revision;
}

void host_table::apply(const stored_record& change) {
  revision_ = std::max(revision_, change.changed_at);
  if (change.value)
    store(change.key, *change.value);
  else if (const auto gone = records_.extract(change.key))
    has_news_ |= gone.mapped().host.has_value();
}

void host_table::store(const std::string& key, const std::string& bytes) {
  const auto [place, is_new] = records_.try_emplace(key);
  auto& held = place->second;
  held.grace_end.reset();
  if (key == own_key_ || (!is_new && held.bytes == bytes))
    return;
  held.bytes = bytes;
  pb::Host host;
  const bool parses = host.ParseFromString(bytes);
  const bool is_usable = parses && host.protocol() == protocol_version;
  has_news_ |= is_usable || held.host.has_value();
  if (is_usable) {
    held.host = std::move(host);
    held.complaint.clear();
    return;
  }
  held.host.reset();
  // Another version's record may fail to parse, but only after the two fields that every version starts with.
  const bool is_foreign = host.protocol() != 0 && host.protocol() != protocol_version;
  auto complaint = is_foreign
                       ? fmt::format("refusing the host at {}: it speaks protocol version {}, and this one speaks {}",
                                     graph_file::quote(host.address()), host.protocol(), protocol_version)
                       : fmt::format("skipping the key {}: it is not a host's record", graph_file::quote(key));
  if (complaint != held.complaint)
    spdlog::log(is_foreign ? spdlog::level::err : spdlog::level::warn, "{}", complaint);
  held.complaint = std::move(complaint);
}

void host_table::expire(time_point now) {
  std::erase_if(records_, [&](const auto& pair) {
    const bool is_over = pair.second.grace_end && *pair.second.grace_end <= now;
    has_news_ |= is_over && pair.second.host;
    return is_over;
  });
}

bool host_table::confirm(const record_listing& summary) {
  // A write shows in the last change, and a deletion without one shows in the count.
  const auto count = std::ranges::count_if(records_, [](const auto& pair) { return !pair.second.grace_end; });
  if (summary.count != static_cast<std::size_t>(count) ||
      (!summary.entries.empty() && summary.entries.front().changed_at > revision_))
    return false;
  revision_ = std::max(revision_, summary.revision);
  return true;
}

std::optional<std::vector<pb::Host>> host_table::take_news() {
  if (!std::exchange(has_news_, false))
    return std::nullopt;
  std::vector<pb::Host> hosts;
  for (const auto& [key, held] : records_) {
    if (held.host)
      hosts.push_back(*held.host);
  }
  return hosts;
}

}  // namespace dynamo
