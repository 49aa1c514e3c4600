#include "actors/gateway/media/video_shelf.hpp"

#include <utility>

#include "actors/diffusion/media_messages.hpp"
#include "base/units.hpp"
#include "transport/error.hpp"

namespace dynamo {
namespace {

/// What a video counts for beyond its files and prompts, so that failed ones cannot pile up without bound.
constexpr std::size_t record_bytes = 512;
constexpr std::chrono::seconds inquiry_patience{30};

std::int64_t epoch_us() {
  return std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds{1};
}

pb::Error no_such_video() {
  return to_proto(absl::NotFoundError("there is no such video; it may have expired, or its gateway may have stopped"));
}

}  // namespace

absl::StatusOr<pb::Video> video_shelf::create(media_model model, pb::MediaOrder order,
                                              const std::shared_ptr<const void>& seat) {
  if (bytes_ >= settings_.result_bytes())
    return make_error(
        absl::StatusCode::kResourceExhausted,
        "the videos that are kept have reached {} (the gateway's result_cache); delete some, or wait until they expire",
        format_bytes(settings_.result_bytes()));
  const auto serial = context_.fresh_id();
  auto& held = videos_[serial];
  auto& video = held.video;
  video.set_owner(context_.id());
  video.set_serial(serial);
  video.set_model(model.name);
  (*video.mutable_order() = order).set_allocated_reference(nullptr);
  video.set_created_us(epoch_us());
  weigh(held, order.reference().size());
  auto fresh = video;
  const auto on_progress = [this, serial, seat](std::optional<std::uint32_t> percent) {
    auto& same = videos_.at(serial).video;
    same.set_status(percent ? pb::Video::IN_PROGRESS : pb::Video::QUEUED);
    same.set_percent(percent.value_or(0));
  };
  auto status = queue_.submit(serial, std::move(model), std::move(order),
                              {on_progress, std::bind_front(&video_shelf::on_end, this, serial)});
  if (status.ok())
    return fresh;
  forget(serial);
  return status;
}

void video_shelf::on_end(std::uint64_t serial, absl::StatusOr<pb::MediaOutcome> outcome) {
  const std::chrono::milliseconds life{settings_.result_ttl_ms()};
  auto& held = videos_.at(serial);
  auto& video = held.video;
  video.set_status(outcome.ok() ? pb::Video::COMPLETED : pb::Video::FAILED);
  video.set_completed_us(epoch_us());
  video.set_expires_us(video.completed_us() + life / std::chrono::microseconds{1});
  if (outcome.ok()) {
    video.set_percent(100);
    held.content = std::move(*outcome->mutable_files(0));
  } else {
    *video.mutable_error() = to_proto(outcome.status());
  }
  weigh(held, held.content.size());
  context_.post_after(life, [this, serial] { forget(serial); });
}

void video_shelf::weigh(entry& held, std::size_t extra_bytes) {
  bytes_ -= held.bytes;
  bytes_ += held.bytes = record_bytes + held.video.ByteSizeLong() + extra_bytes;
}

void video_shelf::forget(std::uint64_t serial) {
  queue_.cancel(serial);
  if (const auto gone = videos_.extract(serial))
    bytes_ -= gone.mapped().bytes;
}

pb::VideoAnswer video_shelf::answer(const pb::VideoQuery& query) {
  pb::VideoAnswer result;
  result.set_call(query.call());
  const auto found = videos_.find(query.serial());
  if (query.kind() == pb::VideoQuery::LIST) {
    for (const auto& [serial, held] : videos_)
      if (held.video.order().tenant() == query.tenant())
        *result.add_videos() = held.video;
  } else if (found == videos_.end() || found->second.video.order().tenant() != query.tenant()) {
    *result.mutable_error() = no_such_video();
  } else {
    *result.add_videos() = found->second.video;
    if (query.kind() == pb::VideoQuery::CONTENT)
      result.set_content(found->second.content);
    if (query.kind() == pb::VideoQuery::REMOVE)
      forget(query.serial());
  }
  return result;
}

void video_shelf::ask(replica_id owner, pb::VideoQuery query, answer_sink sink) {
  const auto call = context_.fresh_id();
  query.set_call(call);
  const bool lists = query.kind() == pb::VideoQuery::LIST;
  auto& open = inquiries_[call] = {.sink = std::move(sink)};
  if (lists || owner == context_.id())
    open.gathered = answer(query);
  else
    *open.gathered.mutable_error() = no_such_video();
  for (const auto* gateway : context_.members().with_role(pb::GATEWAY)) {
    if (gateway->id() == context_.id() || (!lists && gateway->id() != owner))
      continue;
    open.awaited.insert(gateway->id());
    tell_media<pb::ToGateway>(context_, gateway->id(), [&](auto& message) { *message.mutable_query() = query; });
  }
  if (!open.awaited.empty())
    context_.post_after(inquiry_patience, [this, call] { settle(call, /*is_overdue=*/true); });
  settle(call, /*is_overdue=*/false);
}

void video_shelf::on_topology() {
  for (auto next = inquiries_.begin(); next != inquiries_.end();) {
    auto& [call, open] = *next++;
    std::erase_if(open.awaited, [this](replica_id gateway) { return !context_.members().has(gateway); });
    settle(call, /*is_overdue=*/false);
  }
}

void video_shelf::receive(replica_id from, pb::MediaMessage& message) {
  if (message.has_query())
    return tell_media<pb::ToGateway>(context_, from,
                                     [&](auto& reply) { *reply.mutable_answer() = answer(message.query()); });
  const auto found = inquiries_.find(message.answer().call());
  if (found == inquiries_.end())
    return;
  auto& gathered = found->second.gathered;
  message.mutable_answer()->mutable_videos()->MergeFrom(gathered.videos());
  gathered = std::move(*message.mutable_answer());
  found->second.awaited.erase(from);
  settle(found->first, /*is_overdue=*/false);
}

void video_shelf::settle(std::uint64_t call, bool is_overdue) {
  const auto found = inquiries_.find(call);
  if (found == inquiries_.end() || (!found->second.awaited.empty() && !is_overdue))
    return;
  auto open = std::move(inquiries_.extract(found).mapped());
  if (is_overdue)
    *open.gathered.mutable_error() =
        to_proto(absl::UnavailableError("another gateway, which keeps videos, does not answer"));
  open.sink(std::move(open.gathered));
}

}  // namespace dynamo
