/// How each family of models sizes an image and writes it into a prompt.
#pragma once

#include <memory>

#include "media/preprocessing/recipe.hpp"
#include "media/processor.hpp"

namespace dynamo::media {

/// In both, `common` is the part of the recipe that is the same for all images: its filter, patches and normalisation.
struct idefics3_settings {
  image_recipe common;
  int longest_edge = 0;  ///< 0 leaves an image its size.
  bool splits = true;
  int tile = 0;
  int tile_tokens = 0;
};

struct qwen3_vl_settings {
  image_recipe common;
  int min_pixels = 0;
  int max_pixels = 0;
};

std::shared_ptr<const image_processor> make_processor(const idefics3_settings& settings);
std::shared_ptr<const image_processor> make_processor(const qwen3_vl_settings& settings);

}  // namespace dynamo::media
