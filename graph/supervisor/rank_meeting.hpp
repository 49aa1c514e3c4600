#pragma once

#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "base/status.hpp"
#include "base/types.hpp"
#include "transport/proto/cluster.pb.h"

namespace dynamo {

/// How one host's shares of replicas that span hosts find their partners. Every host shows its shares to the others.
/// Of the free shares with one recipe, the lowest id lists itself and one free share of enough other hosts, and they
/// agree by copying the list. Once all have, the list stands, and a member that departs from it ends the replica.
class rank_meeting {
public:
  struct news {
    enum class kind : std::uint8_t {
      formed,   ///< `place` says which run of ranks is this host's.
      carded,   ///< `roster` is whole.
      ready,    ///< The first share's replica is. Not told to that share.
      leaving,  ///< Another member's host wants the replica drained.
      left,     ///< A member has gone after that.
      broken    ///< A member has gone without warning.
    };

    replica_id share = 0;
    kind what = kind::formed;
    int place = 0;
    pb::Roster roster;
  };

  void add(replica_id id, std::string recipe, int hosts);
  void remove(replica_id id) { own_.erase(id); }

  /// Null for an id that is no share. Its cards and its two flags are the caller's to set.
  pb::RankShare* find(replica_id id);

  /// Tells each piece of news once.
  std::vector<news> update(std::span<const pb::Host> others);

  std::vector<pb::RankShare> shares() const;

private:
  struct own_share {
    pb::RankShare shown;
    int hosts = 0;
    std::set<news::kind> told;
  };

  using listing = std::map<replica_id, const pb::RankShare*>;

  void seek(own_share& own, std::span<const pb::Host> others, const listing& all) const;
  static void follow_up(own_share& own, const listing& all, std::vector<news>& found);

  std::map<replica_id, own_share> own_;
};

}  // namespace dynamo
