#pragma once

#include "actors/node.hpp"
#include "transport/proto/diffusion.pb.h"

namespace dynamo {

/// Sends one case of a `MediaMessage` in an `Envelope`.
template <class Envelope, class Fill>
void tell_media(node_context& context, replica_id to, Fill fill) {
  pb::MediaMessage message;
  fill(message);
  tell<Envelope>(context, to, [&](auto& envelope) { message.SerializeToString(envelope.mutable_media()); });
}

/// Pixels times steps, with the usual figures for what the order leaves to the engine. For texts, their bytes.
inline double work_of(const pb::MediaOrder& order) {
  if (order.has_embedding())
    return static_cast<double>(order.embedding().ByteSizeLong());
  const double pixels = order.width() > 0 ? 1.0 * order.width() * order.height() : 1024 * 1024;
  const double usual_frames = 1.0 * (order.has_seconds() ? order.seconds() : 4) * (order.has_fps() ? order.fps() : 24);
  const double frames = !order.is_video() ? order.images() : order.has_frames() ? order.frames() : usual_frames;
  return pixels * frames * (order.has_steps() ? order.steps() : 30);
}

/// "png", "jpeg", "webp" or "mp4", by a file's first bytes. Empty for any other.
inline std::string format_of_file(std::string_view file) {
  const auto has = [file](std::size_t at, std::string_view mark) {
    return file.size() > at && file.substr(at).starts_with(mark);
  };
  if (has(0, "\x89PNG"))
    return "png";
  if (has(0, "\xff\xd8\xff"))
    return "jpeg";
  if (has(0, "RIFF") && has(8, "WEBP"))
    return "webp";
  return has(4, "ftyp") ? "mp4" : "";
}

}  // namespace dynamo
