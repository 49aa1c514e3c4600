#pragma once

#include <memory>
#include <string>
#include <vector>

#include "actors/gateway/media/media_model.hpp"
#include "base/status.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo {

class span_exporter;
class tenant_directory;
class trace_recorder;
struct text_model;

/// A model that a gateway's edges lead to.
struct catalog_entry {
  pb::Model model;
  std::shared_ptr<const text_model> text;
};

/// All that one gateway needs to serve one version of a graph. Making it is slow and can fail; putting it to use is
/// neither.
struct model_catalog {
  /// Reads tokenizers and templates from the models' folders, except those that `previous` has. It may be null.
  static absl::StatusOr<std::shared_ptr<const model_catalog>> load(const pb::GraphSpec& spec,
                                                                   const pb::NodeSpec& gateway,
                                                                   const model_catalog* previous);

  pb::GraphSpec spec;
  pb::GatewaySettings settings;
  bool has_stages = false;
  std::vector<catalog_entry> entries;  ///< These two are in the graph's order, and not both empty.
  std::vector<media_model> media;
  std::shared_ptr<trace_recorder> recorder;   ///< Null unless `record_trace` is set.
  std::shared_ptr<tenant_directory> tenants;  ///< Null if no API key is needed.
  std::shared_ptr<span_exporter> spans;       ///< Null unless `otlp_endpoint` is set.
};

}  // namespace dynamo
