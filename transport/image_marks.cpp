#include "transport/image_marks.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

namespace dynamo {

std::vector<image_run> find_image_runs(const pb::Sequence& sequence) {
  std::vector<image_run> runs;
  int image = 0;
  std::uint32_t row = 0;
  for (int position = 0; position < sequence.prompt_size() && image < sequence.images_size(); ++position) {
    if (sequence.prompt(position) != sequence.image_token())
      continue;
    if (row == 0 || runs.back().end() != position)
      runs.push_back({.first = position, .image = image, .row = static_cast<int>(row)});
    ++runs.back().count;
    if (++row >= sequence.images(image).tokens()) {
      ++image;
      row = 0;
    }
  }
  return runs;
}

int count_image_tokens(const pb::Sequence& sequence) {
  int tokens = 0;
  for (const auto& image : sequence.images())
    tokens += static_cast<int>(image.tokens());
  return tokens;
}

absl::Status check_images(const pb::Sequence& sequence) {
  if (sequence.images().empty())
    return absl::OkStatus();
  std::int64_t embeddings = 0;
  for (int index = 0; index < sequence.images_size(); ++index) {
    const auto& image = sequence.images(index);
    if (image.key().empty() || image.tokens() == 0)
      return invalid("image {} has no key or no tokens", index + 1);
    const bool has_grid = image.grid_height() != 0 || image.grid_width() != 0;
    if (has_grid && std::uint64_t{image.grid_height()} * image.grid_width() != image.tokens())
      return invalid("image {} has {} tokens, which do not form {} rows of {}", index + 1, image.tokens(),
                     image.grid_height(), image.grid_width());
    embeddings += image.tokens();
  }
  const auto& prompt = sequence.prompt();
  if (const auto found = std::count(prompt.begin(), prompt.end(), sequence.image_token()); found != embeddings)
    return invalid("the prompt has {} image tokens, and its images have {}", found, embeddings);
  for (const auto& run : find_image_runs(sequence))
    if (run.row > 0 && sequence.images(run.image).grid_width() != 0)
      return invalid("the prompt has text among the tokens of image {}, which form a grid", run.image + 1);
  return absl::OkStatus();
}

std::vector<image_mark> mark_images(const pb::Sequence& sequence) {
  std::vector<image_mark> marks;
  for (const auto& run : find_image_runs(sequence)) {
    if (const auto& image = sequence.images(run.image); run.row == 0)
      marks.push_back({run.first, root_hash(image.key(), fmt::format("{} {} {}", image.tokens(), image.grid_height(),
                                                                     image.grid_width()))});
  }
  return marks;
}

block_hash marked_hash(const block_hash& parent, const image_mark& mark) {
  std::array<token_id, 5> words{mark.position};  // No block has that many tokens.
  std::memcpy(&words[1], &mark.identity, sizeof mark.identity);
  return child_hash(parent, words);
}

}  // namespace dynamo
