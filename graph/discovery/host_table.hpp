#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/types.hpp"
#include "transport/proto/cluster.pb.h"

namespace dynamo {

/// Counts the changes to all of a store's keys.
using store_revision = std::int64_t;

struct stored_record {
  std::string key;
  std::optional<std::string> value;  ///< Nothing for a deletion.
  store_revision changed_at = 0;
};

struct record_listing {
  store_revision revision = 0;
  std::size_t count = 0;  ///< Of all the keys that it is about.
  std::vector<stored_record> entries;
};

/// This host's copy of the records in etcd or Kubernetes. It logs a record that it cannot use, once.
class host_table {
public:
  explicit host_table(std::string own_key) : own_key_{std::move(own_key)} {}

  /// Starts afresh from a full listing. If the store may have lost records, those that the listing lacks stay until
  /// `grace_end`, so that their hosts can announce them again.
  void replace(const record_listing& listing, std::optional<time_point> grace_end);

  void apply(const stored_record& change);

  /// Drops the records whose grace is over.
  void expire(time_point now);

  /// Whether a summary shows no change that this table lacks. If so, the table is as of the summary's revision.
  bool confirm(const record_listing& summary);

  store_revision revision() const { return revision_; }

  /// The other hosts that we can speak to, the first time and whenever they have changed.
  std::optional<std::vector<pb::Host>> take_news();

private:
  struct record {
    std::string bytes;
    std::optional<pb::Host> host;  // Nothing for our own and for those that we cannot use.
    std::string complaint;
    std::optional<time_point> grace_end;  // Set while the store lacks it.
  };

  void store(const std::string& key, const std::string& bytes);

  std::string own_key_;
  std::map<std::string, record> records_;
  store_revision revision_ = 0;
  bool has_news_ = true;
};

}  // namespace dynamo
