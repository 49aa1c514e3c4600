#include <algorithm>
#include <cmath>

#include "media/preprocessing/families.hpp"

namespace dynamo::media {
namespace {

/// The processor's own bound.
constexpr int max_aspect_ratio = 200;

double area_of(image_size size) {
  return static_cast<double>(size.width) * size.height;
}

/// Sizes are worked out in tokens, each of which covers a square of `token_side_` pixels.
class qwen3_vl_processor final : public image_processor {
public:
  explicit qwen3_vl_processor(const qwen3_vl_settings& settings)
      : settings_{settings}, token_side_{settings.common.patch * settings.common.merge} {}

  const std::string& marker() const override { return token_; }
  const std::string& token() const override { return token_; }

  absl::StatusOr<image_plan> plan(image_size size, int max_tokens, std::uint32_t background) const override {
    const auto [shorter, longer] = std::minmax(size.width, size.height);
    if (shorter < 1)
      return invalid("has no pixels");
    if (longer > std::int64_t{shorter} * max_aspect_ratio)
      return invalid("has {}x{} pixels, but this model takes an aspect ratio of at most {}", size.width, size.height,
                     max_aspect_ratio);
    auto grid = natural_grid(size);
    if (max_tokens > 0 && area_of(grid) > max_tokens) {
      grid = grid_within(size, static_cast<double>(max_tokens) * token_side_ * token_side_);
      // A side of less than one token was rounded up, which the other has to make up for.
      grid = {std::min(grid.width, max_tokens), std::min(grid.height, max_tokens)};
    }
    auto recipe = settings_.common;
    recipe.source = size;
    recipe.background = background;
    recipe.resized = recipe.canvas = {grid.width * token_side_, grid.height * token_side_};
    DYNAMO_ASSIGN_OR_RETURN(auto text, write_recipe(recipe));
    image_plan result{.tokens = grid.width * grid.height,
                      .grid_height = grid.height,
                      .grid_width = grid.width,
                      .recipe = std::move(text)};
    for (int i = 0; i < result.tokens; ++i)
      result.placeholder += token_;
    return result;
  }

private:
  static image_size map_sides(image_size size, auto change) {
    return {static_cast<int>(change(size.width)), static_cast<int>(change(size.height))};
  }

  image_size natural_grid(image_size size) const {
    // Halves go to the even neighbour, as in Python.
    const auto nearest = map_sides(size, [&](double side) { return std::nearbyint(side / token_side_); });
    const double pixels = area_of(nearest) * token_side_ * token_side_;
    if (pixels > settings_.max_pixels)
      return grid_within(size, settings_.max_pixels);
    if (pixels >= settings_.min_pixels)
      return nearest;
    const double growth = std::sqrt(settings_.min_pixels / area_of(size));
    return map_sides(size, [&](double side) { return std::ceil(side * growth / token_side_); });
  }

  image_size grid_within(image_size size, double pixels) const {
    const double excess = std::sqrt(area_of(size) / pixels);
    return map_sides(size, [&](double side) { return std::max(std::floor(side / excess / token_side_), 1.0); });
  }

  qwen3_vl_settings settings_;
  int token_side_;
  std::string token_ = "<|image_pad|>";
};

}  // namespace

std::shared_ptr<const image_processor> make_processor(const qwen3_vl_settings& settings) {
  return std::make_shared<qwen3_vl_processor>(settings);
}

}  // namespace dynamo::media
