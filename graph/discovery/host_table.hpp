#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/types.hpp"
#include "graph/discovery/etcd_client.hpp"
#include "transport/proto/cluster.pb.h"

namespace dynamo {

/// This host's copy of the records in etcd. It logs a record that it cannot use, once.
class host_table {
public:
  explicit host_table(std::string own_key) : own_key_{std::move(own_key)} {}

  /// Starts afresh from a full listing. If etcd may have lost records, those that the listing lacks stay until
  /// `grace_end`, so that their hosts can announce them again.
  void replace(const etcd_listing& listing, std::optional<time_point> grace_end);

  void apply(const etcd_entry& change);

  /// Drops the records whose grace is over.
  void expire(time_point now);

  /// Whether a summary shows no change that this table lacks. If so, the table is as of the summary's revision.
  bool confirm(const etcd_listing& summary);

  etcd_revision revision() const { return revision_; }

  /// The other hosts that we can speak to, the first time and whenever they have changed.
  std::optional<std::vector<pb::Host>> take_news();

private:
  struct record {
    std::string bytes;
    std::optional<pb::Host> host;  // Nothing for our own and for those that we cannot use.
    std::string complaint;
    std::optional<time_point> grace_end;  // Set while etcd lacks it.
  };

  void store(const std::string& key, const std::string& bytes);

  std::string own_key_;
  std::map<std::string, record> records_;
  etcd_revision revision_ = 0;
  bool has_news_ = true;
};

}  // namespace dynamo
