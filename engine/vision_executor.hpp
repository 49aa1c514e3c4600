#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/status.hpp"
#include "transport/proto/sequence.pb.h"

namespace dynamo {

/// One image on its way from a file to embeddings.
struct encode_task {
  pb::Image image;
  std::shared_ptr<const std::string> file;

  // The executor sets the rest.
  int done_tokens = 0;
  std::vector<float> embeddings;  ///< `embedding_width` for each token, whatever it was batched with.
  absl::Status status;            ///< Why this image cannot be encoded. It reads on from "the image".
  std::shared_ptr<void> state;

  bool is_over() const { return !status.ok() || done_tokens == static_cast<int>(image.tokens()); }
};

struct vision_info {
  std::string weights_fingerprint;  ///< These three are as in the `executor_info` of the same model.
  int context_length = 0;
  int embedding_width = 0;
  std::string device;
  int batch_tokens = 0;  ///< A launch of more gains no speed.
};

/// A model's preprocessing, vision tower and connector on one device.
class vision_executor {
public:
  /// An error means that the device is lost.
  using completion = std::function<void(absl::Status)>;

  /// Waits for the launch in flight.
  virtual ~vision_executor() = default;

  virtual const vision_info& info() const = 0;

  /// Advances the tasks, in order, by as many whole tiles or untiled images as fit in `most_tokens`, and at least one.
  /// Returns at once, and calls `done` on any thread. One launch runs at a time, and until it is done the tasks are
  /// the executor's.
  virtual void launch(std::vector<std::shared_ptr<encode_task>> tasks, int most_tokens, completion done) = 0;
};

}  // namespace dynamo
