#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "media/image.hpp"

namespace dynamo {

/// Shows that files decode, so that no encoder is sent a broken one. It knows the latest good ones by their digests,
/// since a chat sends all of its images again with each turn. Thread-safe.
class image_prover {
public:
  explicit image_prover(std::size_t max_remembered = 16'384) : max_remembered_{max_remembered} {}

  /// The upright size. Errors are as `media::decode_image`'s.
  absl::StatusOr<media::image_size> prove(std::string_view file, std::uint64_t max_pixels);

  std::uint64_t decoded_files() const;

private:
  struct proof {
    std::string digest;
    media::image_size size;
  };

  const std::size_t max_remembered_;
  mutable std::mutex mutex_;
  std::list<proof> proofs_;  // The latest first.
  std::map<std::string_view, std::list<proof>::iterator> by_digest_;
  std::uint64_t decoded_files_ = 0;
};

}  // namespace dynamo
