/// Where a prompt's images lie, and how they enter the identity of its blocks.
#pragma once

#include <span>
#include <vector>

#include "base/status.hpp"
#include "transport/block_hash.hpp"
#include "transport/proto/sequence.pb.h"

namespace dynamo {

/// Consecutive tokens of a prompt that stand for consecutive embeddings of one image.
struct image_run {
  int first = 0;
  int count = 0;
  int image = 0;  ///< Index into the sequence's images.
  int row = 0;    ///< The embedding of the first token.

  int end() const { return first + count; }
};

/// Ascending. If the prompt and the images do not agree, as far as both go.
std::vector<image_run> find_image_runs(const pb::Sequence& sequence);

int count_image_tokens(const pb::Sequence& sequence);

/// Refuses a sequence whose prompt does not have one token for each embedding of its images.
absl::Status check_images(const pb::Sequence& sequence);

struct image_mark {
  int position = 0;     ///< Of the image's first token.
  block_hash identity;  ///< Over its whole key and its shape.
};

std::vector<image_mark> mark_images(const pb::Sequence& sequence);

block_hash marked_hash(const block_hash& parent, const image_mark& mark);

/// The hash of the block whose first token is at `first`. An image enters the block in which it begins, and by the
/// chain all that follow.
inline block_hash hash_block(block_hash parent, std::span<const token_id> tokens, int first,
                             std::span<const image_mark> marks) {
  for (const auto& mark : marks)
    if (mark.position >= first && mark.position - first < static_cast<int>(tokens.size()))
      parent = marked_hash(parent, mark);
  return child_hash(parent, tokens);
}

}  // namespace dynamo
