#pragma once

#include <string>

namespace dynamo {

/// Gateways report a model's requests with images a second time, under this key and with their images for a prompt. So
/// the planner sizes an encode pool as it does a prefill pool.
inline std::string image_traffic_key(const std::string& model) {
  return model + '\0' + "images";
}

}  // namespace dynamo
