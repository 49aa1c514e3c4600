#include "actors/gateway/departure_log.hpp"

#include <algorithm>

namespace dynamo {
namespace {

constexpr std::size_t remembered = 4096;

template <class Value>
void remember(std::deque<Value>& latest, Value value) {
  if (latest.size() == remembered)
    latest.pop_front();
  latest.push_back(value);
}

}  // namespace

void departure_log::record(const topology& before, const topology& now) {
  for (const auto& replica : before.proto().replicas())
    if (!now.has(replica.id()))
      add(replica.id(), replica.state() != pb::Replica::DRAINING);
}

void departure_log::add(replica_id id, bool died) {
  remember(latest_, {id, died});
  ++count_;
}

std::optional<bool> departure_log::died_since(replica_id id, std::uint64_t position) const {
  auto each = latest_.rbegin();
  for (auto left = count_ - position; left > 0 && each != latest_.rend(); --left, ++each)
    if (each->id == id)
      return each->died;
  return std::nullopt;
}

bool departure_log::blames(replica_id dead, bool suspect) {
  const bool explained = std::find(explained_.rbegin(), explained_.rend(), dead) != explained_.rend();
  if (suspect && !explained)
    remember(explained_, dead);
  return suspect || !explained;
}

}  // namespace dynamo
