#include "actors/worker/image_hardware.hpp"

#include <utility>

#include "actors/encoder/encode_service.hpp"

namespace dynamo {

absl::StatusOr<image_hardware> image_hardware::make(std::unique_ptr<vision_executor> device,
                                                    const pb::WorkerSettings& settings, bool holds_values,
                                                    std::size_t registered_bytes) {
  image_hardware made;
  made.landing.offset = registered_bytes;
  if (device) {
    DYNAMO_ASSIGN_OR_RETURN(made.tower, hosted_tower::make(std::move(device), settings, holds_values));
  } else if (holds_values) {
    DYNAMO_ASSIGN_OR_RETURN(made.landing.memory, map_pages(landing_area::slots * landing_area::slot_bytes));
  }
  return made;
}

image_hardware::image_hardware() = default;
image_hardware::image_hardware(image_hardware&& other) noexcept = default;
image_hardware& image_hardware::operator=(image_hardware&& other) noexcept = default;
image_hardware::~image_hardware() = default;

}  // namespace dynamo
