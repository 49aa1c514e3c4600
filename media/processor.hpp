/// What a model's own processor does to an image. The gateway plans it, and an encoder carries the plan out.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "media/image.hpp"

namespace dynamo::media {

struct image_plan {
  int tokens = 0;
  int grid_height = 0;  ///< For a model whose positions have three axes: the shape of those tokens. Otherwise 0.
  int grid_width = 0;
  std::string placeholder;  ///< Takes the place of `marker()` in the prompt, and has `token()` once for each token.
  std::string recipe;       ///< All that `make_patches` needs to know. Equal recipes do equal things.
};

/// Thread-safe.
class image_processor {
public:
  /// Null for a model that takes no images.
  static absl::StatusOr<std::shared_ptr<const image_processor>> load(const std::filesystem::path& folder);

  virtual ~image_processor() = default;

  /// What the chat template writes for an image.
  virtual const std::string& marker() const = 0;

  /// The special token that stands for one embedding.
  virtual const std::string& token() const = 0;

  /// The image is shrunk until it has at most `max_tokens`, or as few as it can. 0 sets no limit beyond the model's.
  /// Errors are as `decode_image`'s.
  virtual absl::StatusOr<image_plan> plan(image_size size, int max_tokens, std::uint32_t background) const = 0;
};

/// Patches that attend to one another: a tile, or a whole image.
struct patch_grid {
  int height = 0;
  int width = 0;
};

struct image_patches {
  std::vector<patch_grid> grids;  ///< In the order of their tokens.
  int patch_values = 0;

  /// Normalised, a patch after a patch. Idefics3 has a grid's patches row by row, each as [channel][y][x]. Qwen3-VL
  /// has them in merged blocks, each as [channel][frame][y][x].
  std::vector<float> values;
};

/// Errors are as `decode_image`'s.
absl::StatusOr<image_patches> make_patches(std::string_view file, std::string_view recipe);

/// The 32 bytes that name a file under a recipe.
std::string image_key(std::string_view file, std::string_view recipe);

}  // namespace dynamo::media
