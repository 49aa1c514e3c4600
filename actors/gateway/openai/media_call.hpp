#pragma once

#include <string>

#include "actors/gateway/http/message.hpp"
#include "base/status.hpp"
#include "transport/proto/diffusion.pb.h"
#include "transport/proto/graph.pb.h"

namespace dynamo::openai {

struct media_call {
  std::string model;
  pb::MediaOrder order;
  bool wants_urls = false;
};

/// Each takes JSON or a multipart form.
absl::StatusOr<media_call> parse_image_call(const http::request& message, const pb::GatewaySettings& limits);
absl::StatusOr<media_call> parse_video_call(const http::request& message, const pb::GatewaySettings& limits);

}  // namespace dynamo::openai
