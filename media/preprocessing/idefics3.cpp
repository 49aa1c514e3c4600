#include <algorithm>

#include "media/preprocessing/families.hpp"

#include "base/index_range.hpp"

namespace dynamo::media {
namespace {

/// The processor's own bound, whatever `longest_edge` says.
constexpr int max_longest_edge = 4096;

int longer_side(image_size size) {
  return std::max(size.width, size.height);
}

/// Scales the longer side to `edge`. The shorter is truncated as in transformers, and then goes through `adjust`.
image_size scale_to_edge(image_size size, int edge, auto adjust) {
  const double aspect = static_cast<double>(size.width) / size.height;
  if (size.width >= size.height)
    return {edge, adjust(static_cast<int>(edge / aspect))};
  return {adjust(static_cast<int>(edge * aspect)), edge};
}

image_size fit_longest_edge(image_size size, int edge) {
  size = scale_to_edge(size, edge, [](int side) { return std::max(side + side % 2, 1); });
  if (longer_side(size) <= max_longest_edge)
    return size;
  return scale_to_edge(size, max_longest_edge, [](int side) { return std::max(side, 1); });
}

image_size fill_whole_tiles(image_size size, int tile) {
  const auto whole_tiles = [&](int side) { return round_up(std::max(side, 1), tile); };
  return scale_to_edge(size, whole_tiles(longer_side(size)), whole_tiles);
}

class idefics3_processor final : public image_processor {
public:
  explicit idefics3_processor(const idefics3_settings& settings) : settings_{settings} {}

  const std::string& marker() const override { return token_; }
  const std::string& token() const override { return token_; }

  absl::StatusOr<image_plan> plan(image_size size, int max_tokens, std::uint32_t background) const override {
    if (size.width < 1 || size.height < 1)
      return invalid("has no pixels");
    const int tile = settings_.tile;
    const image_size one_tile{tile, tile};
    auto recipe = settings_.common;
    recipe.source = size;
    recipe.background = background;
    recipe.resized = settings_.longest_edge == 0 ? size : fit_longest_edge(size, settings_.longest_edge);
    recipe.canvas = settings_.splits ? fill_whole_tiles(recipe.resized, tile) : one_tile;
    for (int edge = longer_side(recipe.canvas) - tile; max_tokens > 0 && edge > 0 && tokens(recipe.canvas) > max_tokens;
         edge -= tile) {
      recipe.resized = fit_longest_edge(size, edge);
      recipe.canvas = edge == tile ? one_tile : fill_whole_tiles(recipe.resized, tile);
    }
    recipe.tile = recipe.canvas == one_tile ? 0 : tile;
    DYNAMO_ASSIGN_OR_RETURN(auto text, write_recipe(recipe));
    return image_plan{.tokens = static_cast<int>(tokens(recipe.canvas)),
                      .placeholder = placeholder(recipe),
                      .recipe = std::move(text)};
  }

private:
  std::int64_t tokens(image_size canvas) const {
    const auto tiles = std::int64_t{canvas.width / settings_.tile} * (canvas.height / settings_.tile);
    return (tiles == 1 ? 1 : tiles + 1) * settings_.tile_tokens;
  }

  std::string placeholder(const image_recipe& recipe) const {
    constexpr std::string_view fence = "<fake_token_around_image>";
    std::string tile;
    for (int i = 0; i < settings_.tile_tokens; ++i)
      tile += token_;
    std::string text;
    if (recipe.tile != 0) {
      for (int row = 1; row <= recipe.canvas.height / recipe.tile; ++row) {
        for (int column = 1; column <= recipe.canvas.width / recipe.tile; ++column)
          text += fmt::format("{}<row_{}_col_{}>{}", fence, row, column, tile);
        text += '\n';
      }
      text += '\n';
    }
    return text + fmt::format("{0}<global-img>{1}{0}", fence, tile);
  }

  idefics3_settings settings_;
  std::string token_ = "<image>";
};

}  // namespace

std::shared_ptr<const image_processor> make_processor(const idefics3_settings& settings) {
  return std::make_shared<idefics3_processor>(settings);
}

}  // namespace dynamo::media
