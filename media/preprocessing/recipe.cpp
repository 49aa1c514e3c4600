#include "media/preprocessing/recipe.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <tuple>

#include "media/decoding/codecs.hpp"

namespace dynamo::media {
namespace {

/// Recipes are part of the keys of cached embeddings and KV, so this changes whenever one would give other values.
constexpr std::string_view recipe_version = "v1";

/// Of the patches of one image: 1 GiB.
constexpr std::int64_t max_values = std::int64_t{1} << 28;

/// In the order of the text.
auto fields_of(auto& r) {
  return std::tie(r.source.width, r.source.height, r.background, r.resized.width, r.resized.height, r.canvas.width,
                  r.canvas.height, r.filter, r.tile, r.patch, r.merge, r.frames, r.rescale, r.mean[0], r.mean[1],
                  r.mean[2], r.deviation[0], r.deviation[1], r.deviation[2]);
}

bool within(int value, int most) {
  return value >= 1 && value <= most;
}

bool is_coherent(const image_recipe& r) {
  for (const auto size : {r.source, r.resized, r.canvas})
    if (!within(size.width, max_image_side) || !within(size.height, max_image_side))
      return false;
  if (r.background > 0xFFFFFF || !within(r.filter, 3) || !within(r.patch, 1024) || !within(r.merge, 16) ||
      !within(r.frames, 16))
    return false;
  if (r.tile != 0 && (r.tile < 0 || r.canvas.width % r.tile != 0 || r.canvas.height % r.tile != 0))
    return false;
  const auto grid = r.tile == 0 ? r.canvas : image_size{r.tile, r.tile};
  for (const int side : {grid.width, grid.height})
    if (side < r.patch || side / r.patch % r.merge != 0)
      return false;
  for (int channel = 0; channel < 3; ++channel)
    if (!std::isfinite(r.mean[channel]) || !std::isnormal(r.deviation[channel]))
      return false;
  return r.rescale > 0 && r.rescale <= 255;
}

}  // namespace

absl::StatusOr<std::string> write_recipe(const image_recipe& recipe) {
  for (const auto [width, height] : {recipe.resized, recipe.canvas})
    if (std::max(width, height) > max_image_side || 3.0 * width * height * recipe.frames > max_values)
      return invalid("would have {}x{} pixels once resized, which is too many to encode", width, height);
  if (!is_coherent(recipe))
    return invalid("has a recipe that cannot be followed");
  std::string text{recipe_version};
  std::apply([&](auto... field) { ((text += fmt::format(" {}", field)), ...); }, fields_of(recipe));
  return text;
}

absl::StatusOr<image_recipe> read_recipe(std::string_view text) {
  image_recipe recipe;
  auto rest = text.substr(std::min(text.size(), recipe_version.size()));
  const auto read = [&](auto& field) {
    if (!rest.starts_with(' '))
      return false;
    const auto [end, error] = std::from_chars(rest.data() + 1, rest.data() + rest.size(), field);
    rest.remove_prefix(end - rest.data());
    return error == std::errc{};
  };
  if (text.starts_with(recipe_version) &&
      std::apply([&](auto&... field) { return (read(field) && ...); }, fields_of(recipe))) {
    DYNAMO_ASSIGN_OR_RETURN(const auto written, write_recipe(recipe));
    if (written == text)
      return recipe;
  }
  return invalid("has a recipe that this version cannot read");
}

}  // namespace dynamo::media
