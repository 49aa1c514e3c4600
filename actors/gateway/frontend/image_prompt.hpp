#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "actors/gateway/frontend/image_loader.hpp"
#include "media/processor.hpp"
#include "transport/proto/graph.pb.h"

namespace dynamo {

/// With a graph file's defaults for what a program that builds its own spec has left unset.
pb::ImageSettings image_settings_of(const pb::GatewaySettings& gateway);

pb::Image describe_image(std::string_view file, const media::image_plan& plan);

/// A rendered chat in which each image's placeholder has taken the place of its marker.
struct image_prompt {
  /// `marked` has one marker for each of `sources`, and `loaded` one image.
  static absl::StatusOr<image_prompt> expand(const media::image_processor& processor, const pb::ImageSettings& settings,
                                             std::string_view marked, std::span<const image_source> sources,
                                             std::span<const loaded_image> loaded);

  /// For an external engine: the images go beside the text, and have no tokens in it.
  static absl::StatusOr<image_prompt> attach(std::string_view text, std::span<const loaded_image> loaded);

  std::string text;
  std::vector<pb::Image> images;
  std::vector<std::shared_ptr<const std::string>> files;
  std::uint64_t image_tokens = 0;
};

}  // namespace dynamo
