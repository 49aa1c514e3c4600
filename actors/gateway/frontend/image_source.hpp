#pragma once

#include <string>
#include <string_view>

#include "actors/gateway/frontend/text_request.hpp"

namespace dynamo {

/// An `image_url` part of a chat.
struct image_source {
  std::string field;  ///< "messages[0].content[1]".
  std::string url;
  bool low_detail = false;
};

/// Names the image in an error that reads on from "the image".
inline absl::Status blame_image(std::string_view field, const absl::Status& cause) {
  return blame(field, make_error(cause.code(), "the image `{}` {}", field, message_of(cause)));
}

}  // namespace dynamo
