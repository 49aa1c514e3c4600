#pragma once

#include "base/status.hpp"
#include "engine/hub/cache.hpp"
#include "engine/hub/client.hpp"

namespace dynamo::hub {

/// Puts `file` into its snapshot, continuing from whatever an earlier attempt left and showing progress on stderr.
/// The file appears there only once it is whole, verified and on disk.
absl::Status download(client& hub, const model_cache& cache, const remote_file& file);

}  // namespace dynamo::hub
