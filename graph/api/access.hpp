#pragma once

#include "base/status.hpp"
#include "dynamo/dynamo.hpp"
#include "graph/file/description.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo {

class dispatcher;
class frontend;
namespace media {
class image_processor;
}

/// The library's way into the public classes.
struct api_access {
  /// The validated graph. Throws an error of kind `bad_graph`.
  static pb::GraphSpec spec(const graph& description);

  static graph make_graph(graph_file::description written);

  static absl::Status can_chat(const server& running);

  /// The first gateway, below its tokenizer.
  struct token_side {
    std::shared_ptr<dispatcher> graph;
    int context_tokens = 0;                                ///< Of the first model.
    std::shared_ptr<const media::image_processor> images;  ///< Null if it takes only text.
  };
  static absl::StatusOr<token_side> token_side_of(const server& running);

  /// `graph` is the dispatcher behind `text_side`; the generation keeps it alive.
  static generation generate(const frontend& text_side, std::shared_ptr<dispatcher> graph, const request& what);
};

}  // namespace dynamo
