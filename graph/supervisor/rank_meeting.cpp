#include "graph/supervisor/rank_meeting.hpp"

#include <algorithm>
#include <utility>

namespace dynamo {
namespace {

bool agrees(const pb::RankShare& a, const pb::RankShare& b) {
  return std::ranges::equal(a.members(), b.members());
}

bool lists(const pb::RankShare& share, replica_id id) {
  return std::ranges::count(share.members(), id) > 0;
}

}  // namespace

void rank_meeting::add(replica_id id, std::string recipe, int hosts) {
  auto& own = own_[id];
  own.shown.set_id(id);
  own.shown.set_recipe(std::move(recipe));
  own.hosts = hosts;
}

pb::RankShare* rank_meeting::find(replica_id id) {
  const auto found = own_.find(id);
  return found == own_.end() ? nullptr : &found->second.shown;
}

std::vector<pb::RankShare> rank_meeting::shares() const {
  std::vector<pb::RankShare> all;
  all.reserve(own_.size());
  for (const auto& [id, own] : own_)
    all.push_back(own.shown);
  return all;
}

std::vector<rank_meeting::news> rank_meeting::update(std::span<const pb::Host> others) {
  listing all;
  for (const auto& host : others)
    for (const auto& share : host.shares())
      all[share.id()] = &share;
  for (const auto& [id, own] : own_)
    all[id] = &own.shown;
  std::vector<news> found;
  for (auto& [id, own] : own_) {
    if (!own.shown.members().empty())
      follow_up(own, all, found);
    if (own.shown.members().empty()) {
      seek(own, others, all);
      if (!own.shown.members().empty())
        follow_up(own, all, found);
    }
  }
  return found;
}

void rank_meeting::seek(own_share& own, std::span<const pb::Host> others, const listing& all) const {
  auto& self = own.shown;
  std::set<replica_id> spoken_for;
  for (const auto& [id, other] : all) {
    if (other->recipe() != self.recipe() || other->members().empty() || other->members(0) != id)
      continue;
    if (lists(*other, self.id()) && other->members_size() == own.hosts) {
      *self.mutable_members() = other->members();
      return;
    }
    spoken_for.insert(other->members().begin(), other->members().end());
  }
  const auto is_free = [&](const pb::RankShare& share) {
    return share.recipe() == self.recipe() && share.members().empty() && !spoken_for.contains(share.id());
  };
  if (std::ranges::any_of(all, [&](const auto& entry) { return entry.first < self.id() && is_free(*entry.second); }))
    return;

  // Hosts with the most free shares go first, or those of one host might be left with only each other.
  std::vector<std::pair<std::ptrdiff_t, replica_id>> offers;
  for (const auto& host : others)
    if (const auto first = std::ranges::find_if(host.shares(), is_free); first != host.shares().end())
      offers.emplace_back(-std::ranges::count_if(host.shares(), is_free), first->id());
  if (std::ssize(offers) < own.hosts - 1)
    return;
  std::ranges::sort(offers);
  self.add_members(self.id());
  for (const auto& offer : std::span{offers}.first(own.hosts - 1))
    self.add_members(offer.second);
}

void rank_meeting::follow_up(own_share& own, const listing& all, std::vector<news>& found) {
  using kind = news::kind;
  auto& self = own.shown;
  const bool has_formed = own.told.contains(kind::formed);
  const auto place = static_cast<int>(std::ranges::find(self.members(), self.id()) - self.members().begin());
  const auto tell = [&](kind what, pb::Roster roster = {}) {
    if (own.told.insert(what).second)
      found.push_back({self.id(), what, place, std::move(roster)});
  };
  std::vector<const pb::RankShare*> members;
  bool is_off = false;
  for (const auto id : self.members()) {
    const auto other = all.find(id);
    if (other != all.end() && agrees(*other->second, self))
      members.push_back(other->second);
    else  // One that is still free may yet agree, but the first must stand by its list.
      is_off = is_off || has_formed || other == all.end() || !other->second->members().empty() || id == self.members(0);
  }
  if (is_off && !has_formed)
    return self.clear_members();
  if (is_off)
    return tell(self.leaving() || own.told.contains(kind::leaving) ? kind::left : kind::broken);
  if (std::ssize(members) < own.hosts)
    return;
  tell(kind::formed);
  if (std::ranges::none_of(members, [](const pb::RankShare* member) { return member->cards().empty(); })) {
    pb::Roster roster;
    for (const auto* member : members)
      roster.mutable_cards()->MergeFrom(member->cards());
    tell(kind::carded, std::move(roster));
  }
  if (place > 0 && members.front()->ready())
    tell(kind::ready);
  if (!self.leaving() && std::ranges::any_of(members, &pb::RankShare::leaving))
    tell(kind::leaving);
}

}  // namespace dynamo
