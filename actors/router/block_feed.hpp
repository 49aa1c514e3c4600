#pragma once

#include <cstdint>
#include <optional>

#include "actors/router/prefix_index.hpp"
#include "base/types.hpp"
#include "transport/proto/messages.pb.h"

namespace dynamo {

/// Applies the numbered block events of one life of one worker to an index. After a gap the index claims nothing of the
/// worker until a snapshot has come.
class block_feed {
public:
  struct outcome {
    std::size_t stored = 0;  ///< Blocks, as are the next two. A snapshot counts as none.
    std::size_t removed = 0;
    std::size_t stored_on_device = 0;
    bool found_gap = false;
    bool needs_snapshot = false;  ///< Set again now and then, in case the snapshot is lost too.
  };

  outcome apply(const pb::BlockEvents& batch, prefix_index& index, prefix_index::slot worker, time_point now);

private:
  std::uint64_t applied_ = 0;
  std::optional<time_point> asked_;  // When a snapshot was, while one is awaited.
};

}  // namespace dynamo
