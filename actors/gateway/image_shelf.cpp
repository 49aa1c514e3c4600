#include "actors/gateway/image_shelf.hpp"

namespace dynamo {

void image_shelf::add(const pb::Sequence& sequence, std::span<const std::shared_ptr<const std::string>> files) {
  for (std::size_t i = 0; const auto& image : sequence.images()) {
    auto& entry = by_key_[image.key()];
    ++entry.uses;
    if (!entry.file && i < files.size())
      entry.file = files[i];
    ++i;
  }
}

void image_shelf::remove(const pb::Sequence& sequence) {
  for (const auto& image : sequence.images())
    if (--by_key_.at(image.key()).uses == 0)
      by_key_.erase(image.key());
}

const std::string* image_shelf::find(const std::string& key) const {
  const auto found = by_key_.find(key);
  return found == by_key_.end() ? nullptr : found->second.file.get();
}

}  // namespace dynamo
