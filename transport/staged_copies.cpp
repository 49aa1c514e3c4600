#include "transport/staged_copies.hpp"

namespace dynamo {

std::byte* staged_copies::add_upload(std::byte* target, std::size_t bytes) {
  buffer_.reserve(2 * usual_bytes);
  DYNAMO_ASSERT(buffer_.size() + bytes <= buffer_.capacity());
  std::byte* place = buffer_.data() + buffer_.size();
  buffer_.resize(buffer_.size() + bytes);
  copies_.push_back({place, target, bytes});
  return place;
}

absl::Status staged_copies::upload(device_link* device) {
  auto status = copies_.empty() ? absl::OkStatus() : device->copy(device_link::direction::to_device, copies_);
  copies_.clear();
  buffer_.clear();
  return status;
}

absl::Status staged_copies::download(device_link* device, std::span<std::span<const std::byte>> pieces) {
  std::size_t bytes = 0;
  for (const auto piece : pieces)
    bytes += piece.size();
  buffer_.resize(bytes);
  copies_.clear();
  for (std::byte* place = buffer_.data(); auto& piece : pieces) {
    copies_.push_back({piece.data(), place, piece.size()});
    piece = {place, piece.size()};
    place += piece.size();
  }
  return device->copy(device_link::direction::to_host, copies_);
}

}  // namespace dynamo
