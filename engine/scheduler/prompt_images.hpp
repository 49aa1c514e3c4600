#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "base/types.hpp"
#include "engine/batch_plan.hpp"
#include "transport/image_marks.hpp"

namespace dynamo {

struct image_embeddings {
  std::vector<float> values;  ///< A row for each token. Empty for a simulated device.
  replica_id encoder = 0;
  bool was_cached = false;
};

/// One sequence's images: the positions that they give its tokens, and those of their embeddings that are at hand.
class prompt_images {
public:
  /// For a sequence that has passed `check_images`.
  explicit prompt_images(const pb::Sequence& request);

  bool empty() const { return images_.empty(); }

  /// How many of the tokens from `first` on can be computed with the embeddings at hand, up to `most`.
  int ready_tokens(int first, int most) const;

  /// The images that have a token from `first` up to `end`, and whose embeddings are not at hand.
  std::vector<int> missing(int first, int end) const;

  /// Keeps the time that is spent waiting for embeddings.
  void set_waiting(bool waiting, time_point now);

  void supply(int index, image_embeddings embeddings, time_point now);

  /// Frees the embeddings of the images that have no token at `position` or after it.
  void drop_before(int position);
  void drop_all();

  /// Completes the plan's last sequence, whose tokens are ready and have been given consecutive positions.
  void add_to(batch_plan& plan) const;

  /// `imported` is what a prefill worker has said, if one has computed the prompt.
  pb::Encoding record(const pb::Encoding& imported = {}) const;

private:
  enum class origin : std::uint8_t { skipped, cached, encoded };

  struct image {
    int tokens = 0;
    int end = 0;
    std::optional<std::vector<float>> values;
    origin source = origin::skipped;
  };

  /// An image whose tokens have positions on three axes. It takes as many of them as its longer side has tokens.
  struct grid {
    int first = 0;
    int end = 0;
    int width = 0;
    int position = 0;       // Of its first token.
    int next_position = 0;  // Of the token after its last.
  };

  void place(batch_plan& plan, const batch_sequence& chunk) const;

  std::vector<image> images_;
  std::vector<image_run> runs_;
  std::vector<grid> grids_;
  std::uint64_t digest_ = 0;
  std::vector<replica_id> encoders_;
  std::optional<time_point> waiting_since_;
  time_point::duration waited_{};
};

/// Gives the tokens that lack them a height and a width equal to their position.
void complete_axes(batch_plan& plan);

}  // namespace dynamo
