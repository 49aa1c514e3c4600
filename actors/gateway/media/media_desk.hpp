#pragma once

#include "actors/gateway/media/media_queue.hpp"
#include "actors/gateway/media/video_shelf.hpp"

namespace dynamo {

/// The part of a gateway actor that deals with the nodes that take whole jobs.
struct media_desk {
  explicit media_desk(node_context& context) : jobs{context}, videos{context, jobs} {}

  void configure(const pb::GatewaySettings& settings) {
    jobs.configure(settings);
    videos.configure(settings.media());
  }

  void on_topology() {
    jobs.on_topology();
    videos.on_topology();
  }

  void receive(replica_id from, const std::string& bytes) {
    pb::MediaMessage message;
    if (!message.ParseFromString(bytes))
      return;
    if (message.has_query() || message.has_answer())
      videos.receive(from, message);
    else
      jobs.receive(from, message);
  }

  media_queue jobs;
  video_shelf videos;
  absl::Status admission;  ///< Why no job is to be taken on, if none is.
};

}  // namespace dynamo
