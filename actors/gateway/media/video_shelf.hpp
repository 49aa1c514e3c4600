#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>

#include "actors/gateway/media/media_queue.hpp"

namespace dynamo {

/// Keeps a gateway's videos until they expire, and finds those of other gateways by asking them.
class video_shelf {
public:
  using answer_sink = std::function<void(pb::VideoAnswer)>;

  video_shelf(node_context& context, media_queue& queue) : context_{context}, queue_{queue} {}

  void configure(const pb::MediaSettings& settings) { settings_ = settings; }

  /// `seat` is kept until the job ends.
  absl::StatusOr<pb::Video> create(media_model model, pb::MediaOrder order, const std::shared_ptr<const void>& seat);

  /// A list goes to every gateway, whatever `owner` is. A video that is unknown, or whose gateway is, is kNotFound.
  void ask(replica_id owner, pb::VideoQuery query, answer_sink sink);

  void on_topology();
  void receive(replica_id from, pb::MediaMessage& message);

  std::uint64_t bytes() const { return bytes_; }

private:
  struct entry {
    pb::Video video;
    std::string content;
    std::uint64_t bytes = 0;
  };

  struct inquiry {
    std::set<replica_id> awaited;
    pb::VideoAnswer gathered;
    answer_sink sink;
  };

  void on_end(std::uint64_t serial, absl::StatusOr<pb::MediaOutcome> outcome);
  void weigh(entry& held, std::size_t extra_bytes);
  void forget(std::uint64_t serial);
  pb::VideoAnswer answer(const pb::VideoQuery& query);
  void settle(std::uint64_t call, bool is_overdue);

  node_context& context_;
  media_queue& queue_;
  pb::MediaSettings settings_;
  std::map<std::uint64_t, entry> videos_;
  std::uint64_t bytes_ = 0;
  std::map<std::uint64_t, inquiry> inquiries_;
};

}  // namespace dynamo
