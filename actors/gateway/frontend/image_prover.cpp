#include "actors/gateway/frontend/image_prover.hpp"

#include <utility>

#include "media/processor.hpp"

namespace dynamo {

absl::StatusOr<media::image_size> image_prover::prove(std::string_view file, std::uint64_t max_pixels) {
  auto digest = media::image_key(file, "");
  std::unique_lock lock{mutex_};
  if (const auto known = by_digest_.find(digest); known != by_digest_.end()) {
    proofs_.splice(proofs_.begin(), proofs_, known->second);
    // A reload may have lowered the limit, and then the decoder words the refusal.
    if (const auto size = proofs_.front().size; std::cmp_less_equal(std::int64_t{size.width} * size.height, max_pixels))
      return size;
  }
  ++decoded_files_;
  lock.unlock();
  DYNAMO_ASSIGN_OR_RETURN(const auto image, media::decode_image(file, {.max_pixels = max_pixels}));

  lock.lock();
  if (!by_digest_.contains(digest)) {
    proofs_.push_front({std::move(digest), image.size});
    by_digest_.emplace(proofs_.front().digest, proofs_.begin());
  }
  if (proofs_.size() > max_remembered_) {
    by_digest_.erase(proofs_.back().digest);
    proofs_.pop_back();
  }
  return image.size;
}

std::uint64_t image_prover::decoded_files() const {
  const std::scoped_lock lock{mutex_};
  return decoded_files_;
}

}  // namespace dynamo
