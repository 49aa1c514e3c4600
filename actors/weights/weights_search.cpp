#include "actors/weights/weights_search.hpp"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/scramble.hpp"

namespace dynamo {
namespace {

struct holder {
  const pb::Replica* record;
  pb::WeightsKey key;
};

std::optional<pb::WeightsKey> key_of(const pb::Replica& replica) {
  pb::WeightsKey key;
  if (replica.weights_key().empty() || !key.ParseFromString(replica.weights_key()))
    return std::nullopt;
  return key;
}

/// Copies that were taken on trust may be older than the files, and would otherwise keep each other alive for ever.
void drop_contradicted(std::vector<holder>& holders) {
  std::vector<std::string> checked;
  for (const auto& each : holders)
    if (each.key.standing() == pb::WeightsKey::CHECKED)
      checked.push_back(each.key.fingerprint());
  if (!checked.empty())
    std::erase_if(holders,
                  [&](const holder& each) { return std::ranges::count(checked, each.key.fingerprint()) == 0; });
}

}  // namespace

const pb::Replica* find_weights_partner(const topology& members, replica_id id) {
  if (const auto* member = members.find(id))
    return member;
  for (const auto& each : members.proto().expected())
    if (each.id() == id && !each.weights_key().empty())
      return &each;
  return nullptr;
}

bool may_download(const pb::Replica& replica) {
  const auto key = key_of(replica);
  return key && key->standing() == pb::WeightsKey::DOWNLOADS;
}

weights_search::weights_search(replica_id self, std::string model, pb::WeightsKey wanted, time_point now)
    : self_{self}, model_{std::move(model)}, wanted_{std::move(wanted)}, began_{now}, last_hope_{now} {}

weights_search::step weights_search::next(const topology& members, time_point now) {
  std::vector<holder> holders;
  bool passed_over = false;
  bool coming = false;
  const auto standing = wanted_.standing();
  // One with no key is loading, from who knows which files, or is out of reach and may be waiting for this one.
  const bool awaits_keyless = standing != pb::WeightsKey::LOADS &&
                              now - began_ < (standing == pb::WeightsKey::DOWNLOADS ? keyless_wait : last_keyless_wait);
  for (const auto* list : {&members.proto().replicas(), &members.proto().expected()}) {
    for (const auto& other : *list) {
      if (other.id() == self_ || other.id() == 0 || !runs_model(other.role()) || other.model() != model_)
        continue;
      auto key = key_of(other);
      if (!key)
        coming = coming || (!other.has_kv_format() && awaits_keyless);
      else if (key->standing() < pb::WeightsKey::ON_TRUST)
        coming = coming || goes_first(other.id(), *key);
      else if (fits(*key))
        holders.push_back({&other, *std::move(key)});
      else
        passed_over = true;
    }
  }
  drop_contradicted(holders);

  // Each worker ranks the sources in an order of its own, which spreads them.
  std::ranges::sort(holders, {}, [this](const holder& each) {
    return std::pair{each.record->state() == pb::Replica::DRAINING, scramble(self_ ^ scramble(each.record->id()))};
  });
  bool busy = false;
  for (auto& each : holders) {
    const auto shunned = shunned_until_.find(each.record->id());
    if (shunned == shunned_until_.end() || shunned->second <= now)
      return {.what = step::kind::ask, .peer = each.record->id(), .key = std::move(each.key)};
    busy = busy || shunned->second != time_point::max();
  }

  if (busy || coming) {
    last_hope_ = now;
    return {};
  }
  const auto waited = now - last_hope_;
  if (members.proto().linking() || (standing == pb::WeightsKey::DOWNLOADS && waited < download_delay) ||
      (standing == pb::WeightsKey::FAILS && waited < patience))
    return {};
  return {.what = step::kind::load, .passed_over = passed_over};
}

void weights_search::on_failed(replica_id peer, bool busy, time_point now) {
  shunned_until_[peer] = busy ? now + busy_pause : time_point::max();
  last_hope_ = now;
}

bool weights_search::fits(const pb::WeightsKey& theirs) const {
  const auto& ours = wanted_.origin();
  const auto& other = theirs.origin();
  if (theirs.layout() != wanted_.layout() ||
      (!ours.architecture().empty() && ours.architecture() != other.architecture()))
    return false;
  if (!ours.revision().empty() && ours.revision() != other.revision())
    return false;
  // The commit is not enough, since a file in a hub cache can be replaced.
  return ours.files().empty() || ours.files() == other.files();
}

bool weights_search::goes_first(replica_id other, const pb::WeightsKey& theirs) const {
  if (theirs.standing() == pb::WeightsKey::FAILS || theirs.layout() != wanted_.layout())
    return false;
  if (theirs.standing() == pb::WeightsKey::LOADS && !fits(theirs))
    return false;
  if (theirs.standing() != wanted_.standing())
    return theirs.standing() > wanted_.standing();
  return std::pair{theirs.since_us(), other} < std::pair{wanted_.since_us(), self_};
}

}  // namespace dynamo
