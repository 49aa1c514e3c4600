#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "actors/gateway/frontend/image_source.hpp"
#include "media/image.hpp"

namespace dynamo {

namespace pb {
class ImageSettings;
}

/// A file that is known to decode.
struct loaded_image {
  std::shared_ptr<const std::string> file;  ///< Counts toward the loader's limit for as long as it lives.
  media::image_size size;
};

struct loader_limits {
  std::size_t threads = 2;
  std::size_t requests = 1024;
  std::uint64_t bytes = std::uint64_t{1} << 30U;  ///< Of URLs and files. One request of the largest size always fits.
};

/// Fetches and proves the images of requests on threads of its own, which start with the first. Thread-safe.
class image_loader {
public:
  /// Gets an image for each source, on one of the decoding threads, where it may take its time. Or it gets the first
  /// error, on any thread, and then it must not block. It must not own the loader.
  using completion = std::function<void(absl::StatusOr<std::vector<loaded_image>>)>;

  /// Dropping it, which never blocks, abandons the load and its fetches. Its completion may still be under way.
  using ticket = std::shared_ptr<void>;

  explicit image_loader(const loader_limits& limits = {});
  image_loader(const image_loader&) = delete;
  image_loader& operator=(const image_loader&) = delete;
  ~image_loader();

  /// Returns at once. `sources` is not empty. Overload is kResourceExhausted, here or in the completion.
  absl::StatusOr<ticket> load(std::vector<image_source> sources, const pb::ImageSettings& settings, completion done);

  /// Fails the loads that are under way and all later ones with kUnavailable. No completion runs once it has returned.
  void stop();

private:
  class state;
  std::shared_ptr<state> state_;
};

}  // namespace dynamo
