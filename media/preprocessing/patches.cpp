#include <openssl/evp.h>

#include <algorithm>
#include <array>

#include "media/preprocessing/recipe.hpp"
#include "media/processor.hpp"

namespace dynamo::media {
namespace {

class patch_cutter {
public:
  patch_cutter(const image_recipe& recipe, patch_grid grid, int grids) : recipe_{recipe}, grid_{grid} {
    // With the roundings of transformers' Pillow back end.
    for (int channel = 0; channel < 3; ++channel)
      for (int byte = 0; byte < 256; ++byte)
        normalised_[channel][byte] =
            (static_cast<float>(byte * recipe.rescale) - recipe.mean[channel]) / recipe.deviation[channel];
    result_.patch_values = 3 * recipe.frames * recipe.patch * recipe.patch;
    result_.values.reserve(static_cast<std::size_t>(result_.patch_values) * grid.height * grid.width * grids);
  }

  void add_grid(const rgb_image& image, int left, int top) {
    const int merge = recipe_.merge;
    result_.grids.push_back(grid_);
    for (int row = 0; row < grid_.height; row += merge)
      for (int column = 0; column < grid_.width; column += merge)
        for (int i = 0; i < merge * merge; ++i)
          add_patch(image, left + (column + i % merge) * recipe_.patch, top + (row + i / merge) * recipe_.patch);
  }

  image_patches take() { return std::move(result_); }

private:
  void add_patch(const rgb_image& image, std::size_t left, std::size_t top) {
    const std::size_t side = recipe_.patch;
    const std::size_t start = result_.values.size();
    result_.values.resize(start + result_.patch_values);
    float* out = &result_.values[start];
    for (int channel = 0; channel < 3; ++channel) {
      const float* plane = out;
      for (std::size_t y = 0; y < side; ++y) {
        const std::uint8_t* in = &image.pixels[3 * ((top + y) * image.size.width + left) + channel];
        for (std::size_t x = 0; x < side; ++x)
          *out++ = normalised_[channel][in[3 * x]];
      }
      for (int frame = 1; frame < recipe_.frames; ++frame)
        out = std::copy_n(plane, side * side, out);
    }
  }

  const image_recipe& recipe_;
  patch_grid grid_;
  std::array<std::array<float, 256>, 3> normalised_{};
  image_patches result_;
};

}  // namespace

absl::StatusOr<image_patches> make_patches(std::string_view file, std::string_view recipe) {
  DYNAMO_ASSIGN_OR_RETURN(const auto steps, read_recipe(recipe));
  const decode_options options{static_cast<std::uint64_t>(steps.source.width) * steps.source.height, steps.background};
  DYNAMO_ASSIGN_OR_RETURN(auto image, decode_image(file, options));
  if (image.size != steps.source)
    return invalid("has {}x{} pixels, but its recipe is for {}x{}", image.size.width, image.size.height,
                   steps.source.width, steps.source.height);
  const auto filter = static_cast<resample_filter>(steps.filter);
  for (const auto size : {steps.resized, steps.canvas})
    if (image.size != size)
      image = resample(image, size, filter);

  const auto [width, height] = steps.canvas;
  const int tile = steps.tile;
  if (tile == 0) {
    patch_cutter cutter{steps, {height / steps.patch, width / steps.patch}, 1};
    cutter.add_grid(image, 0, 0);
    return cutter.take();
  }
  patch_cutter cutter{steps, {tile / steps.patch, tile / steps.patch}, (height / tile) * (width / tile) + 1};
  for (int top = 0; top < height; top += tile)
    for (int left = 0; left < width; left += tile)
      cutter.add_grid(image, left, top);
  cutter.add_grid(resample(image, {tile, tile}, filter), 0, 0);
  return cutter.take();
}

std::string image_key(std::string_view file, std::string_view recipe) {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context{EVP_MD_CTX_new(), EVP_MD_CTX_free};
  DYNAMO_ASSERT(context != nullptr && EVP_DigestInit(context.get(), EVP_sha256()) == 1);
  const auto length = fmt::format("{}:", recipe.size());
  for (const auto part : {std::string_view{length}, recipe, file})
    EVP_DigestUpdate(context.get(), part.data(), part.size());
  std::string key(32, '\0');
  EVP_DigestFinal(context.get(), reinterpret_cast<unsigned char*>(key.data()), nullptr);
  return key;
}

}  // namespace dynamo::media
