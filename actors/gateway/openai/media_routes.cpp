#include "actors/gateway/openai/media_routes.hpp"

#include <absl/strings/escaping.h>
#include <absl/strings/numbers.h>

#include <algorithm>
#include <charconv>
#include <ctime>
#include <nlohmann/json.hpp>
#include <utility>

#include "actors/diffusion/media_messages.hpp"
#include "actors/gateway/media/media_desk.hpp"
#include "actors/gateway/openai/jobs.hpp"
#include "actors/gateway/openai/media_call.hpp"
#include "base/log.hpp"

namespace dynamo::openai {
namespace {

constexpr std::string_view video_prefix = "video_";
constexpr std::size_t id_digits = 14;  // For each of its three numbers.

/// It names the gateway that owns the video. Its time lets a list go on after one that has been deleted.
struct video_id {
  std::uint64_t created_us = 0;
  std::uint64_t owner = 0;
  std::uint64_t serial = 0;

  static video_id of(const pb::Video& video) {
    return {static_cast<std::uint64_t>(video.created_us()), video.owner(), video.serial()};
  }

  /// All zeros, which no video has, for any other text.
  static video_id parse(std::string_view text) {
    video_id id;
    if (!text.starts_with(video_prefix) || text.size() != video_prefix.size() + 3 * id_digits)
      return {};
    for (const auto* next = &text[video_prefix.size()]; auto* number : {&id.created_us, &id.owner, &id.serial}) {
      if (std::from_chars(next, next + id_digits, *number, 16).ptr != next + id_digits)
        return {};
      next += id_digits;
    }
    return id;
  }

  std::string text() const { return fmt::format("{}{:014x}{:014x}{:014x}", video_prefix, created_us, owner, serial); }
  auto operator<=>(const video_id&) const = default;
};

json or_null(bool is_known, json value) {
  return is_known ? std::move(value) : json{};
}

json describe_video(const pb::Video& video) {
  constexpr std::array statuses{"queued", "in_progress", "completed", "failed"};
  const auto& order = video.order();
  const bool is_refusal = absl::IsInvalidArgument(from_proto(video.error()));
  return {{"id", video_id::of(video).text()},
          {"object", "video"},
          {"model", video.model()},
          {"status", statuses.at(video.status())},
          {"progress", video.percent()},
          {"prompt", order.prompt()},
          {"size", order.width() > 0 ? fmt::format("{}x{}", order.width(), order.height()) : "auto"},
          {"seconds", order.has_seconds() ? std::to_string(order.seconds()) : "auto"},
          {"created_at", video.created_us() / 1'000'000},
          {"completed_at", or_null(video.completed_us() > 0, video.completed_us() / 1'000'000)},
          {"expires_at", or_null(video.expires_us() > 0, video.expires_us() / 1'000'000)},
          {"error", or_null(video.has_error(), {{"code", is_refusal ? "invalid_request" : "generation_failed"},
                                                {"message", video.error().message()}})}};
}

http::response image_reply(const pb::MediaOutcome& outcome, bool as_urls) {
  const auto& files = outcome.files();
  auto body =
      fmt::format(R"({{"created":{},"output_format":"{}","data":[)", std::time(nullptr), format_of_file(files.at(0)));
  for (const auto& file : files) {
    body += as_urls ? fmt::format(R"({{"url":"data:image/{};base64,)", format_of_file(file)) : R"({"b64_json":")";
    (body += absl::Base64Escape(file)) += &file == &*files.rbegin() ? R"("}]})" : R"("},)";
  }
  return json_response(std::move(body));
}

struct accepted_call {
  media_call call;
  media_model model;
  std::shared_ptr<const tenant_seat> seat;
};

absl::StatusOr<accepted_call> accept_call(const visit& current, decltype(parse_image_call)* parse) {
  accepted_call job;
  DYNAMO_RETURN_IF_ERROR(current.admit());
  DYNAMO_ASSIGN_OR_RETURN(job.call, parse(current.message, current.frontends->catalog().settings));
  DYNAMO_ASSIGN_OR_RETURN(job.model, current.frontends->find_media(job.call.model, pb::DIFFUSION));
  DYNAMO_ASSIGN_OR_RETURN(job.seat, seat_for_job(current));
  if (current.payer)
    job.call.order.set_tenant(current.payer->name());
  return job;
}

void ask_about(const visit& current, pb::VideoQuery::Kind kind, const video_id& id,
               std::function<http::response(pb::VideoAnswer&)> describe) {
  pb::VideoQuery query;
  query.set_kind(kind);
  query.set_serial(id.serial);
  if (current.payer)
    query.set_tenant(current.payer->name());
  const auto on_answer = [reply = later{current}, describe = std::move(describe)](pb::VideoAnswer answer) {
    const auto status = from_proto(answer.error());
    reply(status.ok()                ? describe(answer)
          : absl::IsNotFound(status) ? error_response(404, message_of(status), {}, "video_not_found")
                                     : error_response(status));
  };
  current.frontends->at_media_desk([=](media_desk& desk) { desk.videos.ask(id.owner, query, on_answer); });
}

http::response video_page(pb::VideoAnswer& all, const video_id& after, bool ascends, std::size_t limit) {
  const auto precedes = [ascends](const video_id& a, const video_id& b) { return ascends ? a < b : b < a; };
  std::vector<const pb::Video*> rest;
  for (const auto& video : all.videos())
    if (after == video_id{} || precedes(after, video_id::of(video)))
      rest.push_back(&video);
  std::ranges::sort(rest, precedes, [](const pb::Video* video) { return video_id::of(*video); });
  auto data = json::array();
  for (const auto* video : std::span{rest}.first(std::min(limit, rest.size())))
    data.push_back(describe_video(*video));
  return json_response(dump_json({{"object", "list"},
                                  {"first_id", member_of(element_of(data, 0), "id")},
                                  {"last_id", member_of(element_of(data, data.size() - 1), "id")},
                                  {"has_more", rest.size() > limit},
                                  {"data", data}}));
}

}  // namespace

void generate_images(visit& current) {
  auto job = accept_call(current, &parse_image_call);
  if (!job.ok())
    return current.reply(error_response(job.status()));
  const auto on_end = [reply = later{current}, as_urls = job->call.wants_urls, model = job->model.name,
                       seat = job->seat,
                       began = std::chrono::steady_clock::now()](const absl::StatusOr<pb::MediaOutcome>& outcome) {
    log_event(spdlog::level::info, outcome.ok() ? "images are done" : "images have failed",
              {{"request_id", reply.stamp.request_id},
               {"model", model},
               {"duration_ms", to_milliseconds(std::chrono::steady_clock::now() - began)},
               {"outcome", absl::StatusCodeToString(outcome.status().code())}});
    reply(outcome.ok() ? image_reply(*outcome, as_urls) : error_response(outcome.status()));
  };
  run_job(current, std::move(job->model), std::move(job->call.order), on_end);
}

void create_video(visit& current) {
  auto accepted = accept_call(current, &parse_video_call);
  if (!accepted.ok())
    return current.reply(error_response(accepted.status()));
  current.frontends->at_media_desk([reply = later{current}, job = *std::move(accepted)](media_desk& desk) mutable {
    const auto video = desk.admission.ok()
                           ? desk.videos.create(std::move(job.model), std::move(job.call.order), job.seat)
                           : desk.admission;
    reply(video.ok() ? json_response(dump_json(describe_video(*video))) : error_response(video.status()));
  });
}

void list_videos(visit& current) {
  const auto& message = current.message;
  const auto order = message.parameter("order", "desc");
  const auto after = video_id::parse(message.parameter("after", ""));
  std::size_t limit = 0;
  if (!absl::SimpleAtoi(std::string{message.parameter("limit", "20")}, &limit) || limit > 100)
    return current.reply(error_response(bad_field("limit", "must be between 0 and 100")));
  if (order != "asc" && order != "desc")
    return current.reply(error_response(bad_field("order", "must be asc or desc")));
  if (after == video_id{} && !message.parameter("after", "").empty())
    return current.reply(error_response(bad_field("after", "must be the id of a video")));
  ask_about(current, pb::VideoQuery::LIST, {},
            [=, ascends = order == "asc"](auto& all) { return video_page(all, after, ascends, limit); });
}

void show_video(visit& current) {
  constexpr std::string_view suffix = "/content";
  if (!current.argument.ends_with(suffix))
    return ask_about(current, pb::VideoQuery::SHOW, video_id::parse(current.argument), [](auto& answer) {
      auto reply = json_response(dump_json(describe_video(answer.videos(0))));
      reply.headers.emplace_back("OpenAI-Poll-After-Ms", "500");
      return reply;
    });
  if (current.message.parameter("variant", "video") != "video")
    return current.reply(error_response(bad_field("variant", "other than video is not supported")));
  const auto id = video_id::parse(current.argument.substr(0, current.argument.size() - suffix.size()));
  ask_about(current, pb::VideoQuery::CONTENT, id, [](auto& answer) -> http::response {
    if (const auto status = answer.videos(0).status(); status != pb::Video::COMPLETED)
      return error_response(404, status == pb::Video::FAILED ? "the video has failed" : "the video is not finished yet",
                            {}, "video_not_ready");
    return {.headers = {{"Content-Type", "video/mp4"}}, .body = std::move(*answer.mutable_content())};
  });
}

void delete_video(visit& current) {
  ask_about(current, pb::VideoQuery::REMOVE, video_id::parse(current.argument), [](auto& answer) {
    return json_response(
        dump_json({{"id", video_id::of(answer.videos(0)).text()}, {"object", "video.deleted"}, {"deleted", true}}));
  });
}

}  // namespace dynamo::openai
