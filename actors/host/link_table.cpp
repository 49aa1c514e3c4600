#include "actors/host/link_table.hpp"

#include <absl/strings/escaping.h>
#include <fmt/format.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <limits>
#include <tuple>
#include <utility>

#include "actors/weights/unfinished.hpp"
#include "transport/protocol.hpp"

namespace dynamo::host {
namespace {

/// A peer that has just died fails a few dials before the directory drops it.
constexpr int failures_to_warn = 6;
constexpr std::chrono::minutes refusal_memory{1};
constexpr std::chrono::seconds successor_patience{5};
constexpr std::size_t max_names = 8;

bool is_known(const pb::Replica& replica) {
  return pb::Role_IsValid(replica.role()) && pb::Replica::State_IsValid(replica.state());
}

void drop_unknown(google::protobuf::RepeatedPtrField<pb::Replica>& replicas) {
  replicas.erase(std::stable_partition(replicas.begin(), replicas.end(), is_known), replicas.end());
}

template <class Names>
std::string name_of(const Names& nodes, const std::string& address) {
  const auto who = nodes.empty() ? "the process" : fmt::format("{}", fmt::join(nodes, ", "));
  return absl::Utf8SafeCHexEscape(fmt::format("{} at {}", who, address));
}

/// A replica has a host only in a cluster. Hosts on loopback share their address, so any of them may be another.
bool may_be_remote(const pb::Replica& theirs, const std::map<replica_id, pb::Replica>& ours) {
  const auto& host = theirs.host();
  if (host.empty())
    return false;
  return ours.empty() || ours.begin()->second.host() != host || host.starts_with("127.") || host == "::1";
}

pb::Replica successor_of(const pb::Replica& replica) {
  pb::Replica successor;
  successor.set_node(replica.node());
  successor.set_role(replica.role());
  successor.set_model(replica.model());
  return successor;
}

void sort_replicas(google::protobuf::RepeatedPtrField<pb::Replica>& replicas) {
  std::stable_sort(replicas.pointer_begin(), replicas.pointer_end(), [](const pb::Replica* a, const pb::Replica* b) {
    return std::forward_as_tuple(a->role(), a->node(), a->id()) < std::forward_as_tuple(b->role(), b->node(), b->id());
  });
}

}  // namespace

std::string endpoint::text() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port) : fmt::format("[{}]:{}", host, port);
}

std::vector<std::string> node_names(const pb::Process& process) {
  std::vector<std::string> names;
  for (const auto& replica : process.replicas())
    if (names.size() < max_names && std::ranges::find(names, replica.node()) == names.end())
      names.push_back(replica.node());
  return names;
}

void link_table::set_directory(pb::Directory directory, time_point now) {
  directory_ = std::move(directory);
  drop_unknown(*directory_.mutable_expected());
  listed_here_.clear();
  for (auto& [id, other] : peers_)
    other.listed = false;
  const auto awaited_before = std::exchange(awaited_, {});
  for (auto& process : *directory_.mutable_processes()) {
    drop_unknown(*process.mutable_replicas());
    for (const auto& replica : process.replicas()) {
      if (const auto known = awaited_before.find(replica.id()); known != awaited_before.end())
        awaited_.insert(*known);
      else
        awaited_[replica.id()] = is_member(replica.id()) ? time_point::min() : now + linking_time;
      if (process.id() == id_)
        listed_here_[replica.id()] = &replica;
    }
    if (process.id() == id_)
      continue;
    auto& other = peers_[process.id()];
    other.listed = other.was_ever_listed = true;
    other.address = {process.host(), static_cast<std::uint16_t>(process.port())};
    other.name = name_of(node_names(process), other.address.text());
    other.ours_to_dial = process.port() != 0 && process.port() <= std::numeric_limits<std::uint16_t>::max() &&
                         std::pair{born_us_, id_} > std::pair{process.born_us(), process.id()};
  }
  absl::erase_if(seen_draining_, [this](replica_id id) { return !awaited_.contains(id) && !is_member(id); });
  admit_locals();
}

bool link_table::is_member(replica_id id) const {
  return locals_.contains(id) ||
         std::ranges::any_of(peers_, [id](const auto& entry) { return entry.second.roster.contains(id); });
}

void link_table::admit_locals() {
  for (const auto& [id, record] : listed_here_) {
    if (running_.contains(id)) {
      locals_[id] = *record;
      awaited_[id] = time_point::min();
    }
  }
}

void link_table::start_local(replica_id id) {
  running_.insert(id);
  if (listed_here_.contains(id))
    admit_locals();
}

void link_table::stop_local(replica_id id) {
  running_.erase(id);
  locals_.erase(id);
}

std::vector<replica_id> link_table::unlisted_locals() const {
  std::vector<replica_id> ids;
  for (const auto& [id, record] : locals_)
    if (!listed_here_.contains(id))
      ids.push_back(id);
  return ids;
}

bool link_table::greeted(const pb::Hello& theirs, bool dialled, time_point now) {
  if (dialled ? find(theirs.link()) == nullptr : owners_.contains(theirs.link()))
    return false;
  auto& other = peers_[theirs.process()];
  if (!other.listed)
    other.name = name_of(theirs.nodes(), theirs.address());
  if (!dialled && other.link != 0)
    drop_link(other, "it has dialled again", now);
  if (theirs.protocol() != protocol_version) {
    if (other.state != phase::gone)
      spdlog::error("{} is refused: it speaks protocol version {}, and this process speaks version {}", other.name,
                    theirs.protocol(), protocol_version);
    give_up(other, now + refusal_memory);
    return false;
  }
  other.link = theirs.link();
  owners_[other.link] = theirs.process();
  other.state = phase::opening;
  other.due = now + roster_timeout;
  return true;
}

void link_table::set_roster(link_id link, const pb::Process& roster, time_point now) {
  auto* other = find(link);
  if (other == nullptr || other->state == phase::dialling)
    return;
  if (std::exchange(other->state, phase::linked) != phase::linked) {
    other->linked_at = now;
    spdlog::log(std::exchange(other->missed, false) ? spdlog::level::info : spdlog::level::debug, "linked to {}",
                other->name);
  }
  other->roster.clear();
  for (const auto& replica : roster.replicas()) {
    if (replica.id() == 0 || !is_known(replica)) {
      spdlog::warn("replica {} of {} is ignored: its id, role or state is not valid", replica.id(), other->name);
      continue;
    }
    other->roster[replica.id()] = replica;
    if (replica.state() == pb::Replica::DRAINING)
      seen_draining_.insert(replica.id());
    if (const auto found = awaited_.find(replica.id()); found != awaited_.end())
      found->second = time_point::min();
  }
}

void link_table::broken(link_id link, const std::string& cause, time_point now) {
  if (auto* other = find(link))
    drop_link(*other, cause, now);
}

void link_table::parted(link_id link, time_point now) {
  if (auto* other = find(link)) {
    cuts_.push_back(link);
    other->roster.clear();
    give_up(*other, now);
  }
}

void link_table::give_up(peer& other, time_point forget_at) {
  owners_.erase(std::exchange(other.link, 0));
  other.state = phase::gone;
  other.due = forget_at;
}

void link_table::drop_link(peer& other, const std::string& cause, time_point now) {
  // A link that breaks as soon as it is made backs off like one that cannot be made.
  if (other.state == phase::linked && now - other.linked_at >= slowest_retry)
    other.failures = 0;
  ++other.failures;
  if (!other.roster.empty() && !ending_) {
    // The supervisor reports a death on this host, once rather than from every process.
    other.missed = may_be_remote(other.roster.begin()->second, locals_);
    std::vector<replica_id> ids;
    for (const auto& [id, replica] : other.roster)
      if (ids.size() < max_names)
        ids.push_back(id);
    spdlog::log(other.missed ? spdlog::level::warn : spdlog::level::debug,
                "the link to {} is broken, and its replicas are out of reach ({}{}): {}", other.name,
                fmt::join(ids, ", "), other.roster.size() > ids.size() ? " and more" : "", cause);
    // A link can be quicker than etcd, which may then stay away.
    for (const auto& [id, replica] : other.roster)
      if (other.missed && !other.was_ever_listed && replica.state() != pb::Replica::DRAINING)
        unlisted_successors_.emplace(now + successor_patience, successor_of(replica));
  } else if (other.failures == failures_to_warn && other.listed && other.ours_to_dial) {
    other.missed = true;
    spdlog::warn("cannot link to {}, and will keep trying: {}", other.name, cause);
  }
  cuts_.push_back(other.link);
  owners_.erase(std::exchange(other.link, 0));
  other.roster.clear();
  other.state = phase::idle;
  other.due =
      now + std::min<time_point::duration>(first_retry * (1 << std::min(other.failures - 1, 16)), slowest_retry);
}

link_table::peer* link_table::find(link_id link) {
  const auto found = owners_.find(link);
  return found == owners_.end() ? nullptr : &peers_.at(found->second);
}

bool link_table::carries(link_id link, replica_id sender) const {
  const auto found = owners_.find(link);
  return found != owners_.end() && peers_.at(found->second).roster.contains(sender);
}

link_table::actions link_table::take_actions(time_point now) {
  actions todo;
  for (auto& [id, other] : peers_) {
    if (other.state == phase::opening && other.due <= now) {
      drop_link(other, "it fell silent after its hello", now);
    } else if (other.state == phase::idle && other.listed && other.ours_to_dial && other.due <= now) {
      other.state = phase::dialling;
      other.link = random_id();
      owners_[other.link] = id;
      todo.dials.push_back({.link = other.link, .process = id, .address = other.address});
    }
  }
  std::erase_if(peers_, [now](const auto& entry) {
    const auto& other = entry.second;
    return !other.listed && (other.state == phase::idle || (other.state == phase::gone && other.due <= now));
  });
  unlisted_successors_.erase(unlisted_successors_.begin(), unlisted_successors_.upper_bound(now));
  todo.cuts = std::exchange(cuts_, {});
  return todo;
}

time_point link_table::next_deadline(time_point now) const {
  auto next = time_point::max();
  for (const auto& [id, other] : peers_)
    if (other.state == phase::opening || (other.state == phase::idle && other.listed && other.ours_to_dial))
      next = std::min(next, other.due);
  for (const auto& [id, until] : awaited_)
    if (until > now)
      next = std::min(next, until);
  if (const auto first = unlisted_successors_.upper_bound(now); first != unlisted_successors_.end())
    next = std::min(next, first->first);
  return next;
}

pb::Process link_table::roster() const {
  pb::Process process;
  process.set_id(id_);
  for (const auto& [id, record] : locals_)
    *process.add_replicas() = record;
  return process;
}

link_table::merged link_table::merge(time_point now) const {
  merged result;
  auto& members = result.members;
  absl::flat_hash_set<replica_id> unfinished;
  const auto add = [&](const pb::Replica& record) {
    *(is_unfinished(record) ? members.add_expected() : members.add_replicas()) = record;
    if (is_unfinished(record))
      unfinished.insert(record.id());
  };
  for (const auto& [id, record] : locals_)
    add(record);
  for (const auto& [process, other] : peers_)
    for (const auto& [id, record] : other.roster)
      if (!locals_.contains(id) && result.links.emplace(id, other.link).second)
        add(record);

  const auto is_absent = [&](const pb::Replica& each) {
    return !locals_.contains(each.id()) && !result.links.contains(each.id());
  };
  // A link can be quicker than the news that a replica has finished loading.
  for (const auto& replica : directory_.expected())
    if (is_absent(replica))
      *members.add_expected() = replica;
  for (const auto& process : directory_.processes()) {
    const bool here = process.id() == id_;
    const bool gone = !here && peers_.at(process.id()).state == phase::gone;
    for (const auto& replica : process.replicas()) {
      if (replica.state() != pb::Replica::DRAINING && seen_draining_.contains(replica.id())) {
        // The listing is stale, and the next may well have a successor.
        *members.add_expected() = successor_of(replica);
        continue;
      }
      if (unfinished.contains(replica.id()) && !is_unfinished(replica))
        members.set_linking(true);  // Its next roster is on the way.
      if (gone || !is_absent(replica))
        continue;
      members.set_linking(members.linking() || awaited_.at(replica.id()) > now);
      if (!here && replica.state() != pb::Replica::DRAINING)
        (*members.add_expected() = replica).clear_weights_key();  // It cannot be asked for them.
    }
  }
  for (const auto& [until, successor] : unlisted_successors_)
    if (until > now)
      *members.add_expected() = successor;
  for (auto& replica : *members.mutable_expected())
    replica.set_state(pb::Replica::STARTING);
  sort_replicas(*members.mutable_replicas());
  sort_replicas(*members.mutable_expected());
  *members.mutable_edges() = directory_.edges();
  *members.mutable_health() = directory_.health();
  return result;
}

}  // namespace dynamo::host
