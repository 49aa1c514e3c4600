#include "actors/diffusion/diffusion_server.hpp"

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "actors/diffusion/media_messages.hpp"
#include "text/utf8.hpp"
#include "transport/error.hpp"

namespace dynamo::external {
namespace {

constexpr std::size_t max_images_reply_bytes = std::size_t{512} << 20U;

absl::Status unreadable(std::string_view what, std::string_view body) {
  return make_error(absl::StatusCode::kDataLoss, "sends {} in place of {}", excerpt(body), what);
}

json common_fields(const pb::MediaOrder& order) {
  json fields{{"prompt", order.prompt()}};
  if (order.has_negative_prompt())
    fields["negative_prompt"] = order.negative_prompt();
  if (order.width() > 0)
    fields["size"] = fmt::format("{}x{}", order.width(), order.height());
  if (order.has_seed())
    fields["seed"] = order.seed();
  if (order.has_steps())
    fields["num_inference_steps"] = order.steps();
  if (order.has_guidance())
    fields["guidance_scale"] = order.guidance();
  if (order.has_seconds())
    fields["seconds"] = order.seconds();
  if (order.has_fps())
    fields["fps"] = order.fps();
  if (order.has_frames())
    fields["num_frames"] = order.frames();
  return fields;
}

}  // namespace

std::string diffusion_server::name() const {
  return engine_ == pb::VLLM ? "vllm-omni" : absl::AsciiStrToLower(pb::Engine_Name(engine_));
}

std::vector<web::request> diffusion_server::questions(const expectation& /*wanted*/) const {
  return {{.url = "/v1/models"}, {.url = engine_ == pb::SGLANG ? "/server_info" : "/version"}};
}

/// These engines are young and not all of them tell a version, so none is refused for it.
absl::StatusOr<engine_facts> diffusion_server::identify(std::span<const web::reply> answers,
                                                        const expectation& wanted) const {
  DYNAMO_ASSIGN_OR_RETURN(const auto model, find_model(answers[0], wanted));
  DYNAMO_RETURN_IF_ERROR(answers[1].outcome.ok() ? absl::OkStatus() : failure_of(answers[1]));
  return engine_facts{.version = text_or_empty(member_of(answer_to({}, answers[1]).value_or(json{}), "version")),
                      .model = text_or_empty(member_of(model, "id"))};
}

absl::StatusOr<web::request> diffusion_server::request_for(const pb::MediaOrder& order,
                                                           const engine_facts& facts) const {
  auto fields = common_fields(order);
  if (engine_ == pb::OPENAI)  // The others serve one model.
    fields["model"] = facts.model;
  if (engine_ == pb::FASTVIDEO && !order.has_seed())  // Its own default is always the same.
    fields["seed"] = random_id() % (1U << 31U);
  if (!order.is_video()) {
    if (engine_ == pb::FASTVIDEO && order.images() > 1)
      return bad_field("n", "must be 1 with the fastvideo engine");
    fields.update({{"n", order.images()},
                   {"response_format", "b64_json"},
                   {engine_ == pb::TRTLLM ? "format" : "output_format", order.output_format()}});
    return web::request{.method = "POST",
                        .url = engine_ == pb::FASTVIDEO ? "/v1/images" : "/v1/images/generations",
                        .json_body = dump_json(fields),
                        .max_bytes = max_images_reply_bytes};
  }
  if (engine_ == pb::TRTLLM)  // Without ffmpeg it would make an AVI file.
    fields["format"] = "mp4";
  web::request request{.method = "POST", .url = "/v1/videos"};
  for (const auto& field : fields.items())
    request.form.push_back(
        {field.key(), field.value().is_string() ? field.value().get<std::string>() : field.value().dump()});
  if (const auto format = format_of_file(order.reference()); !format.empty())
    request.form.push_back({"input_reference", order.reference(), "reference." + format, "image/" + format});
  return request;
}

absl::StatusOr<std::vector<std::string>> diffusion_server::read_images(const std::string& body, std::size_t count) {
  const auto reply = parse_json(body).value_or(json{});
  std::vector<std::string> files;
  for (const auto& image : member_of(reply, "data"))
    if (!absl::Base64Unescape(text_or_empty(member_of(image, "b64_json")), &files.emplace_back()) ||
        format_of_file(files.back()).empty())
      return unreadable("images", body);
  if (!member_of(reply, "data").is_array())
    return unreadable("images", body);
  if (files.size() != count)  // It may have filtered some out.
    return make_error(absl::StatusCode::kInternal, "has made {} images instead of {}", files.size(), count);
  return files;
}

absl::StatusOr<remote_video> diffusion_server::read_video(const std::string& body) {
  const auto job = parse_json(body).value_or(json{});
  remote_video video{.id = text_or_empty(member_of(job, "id"))};
  const auto status = text_or_empty(member_of(job, "status"));
  const auto fits_path = [](unsigned char c) { return absl::ascii_isalnum(c) || c == '-' || c == '_'; };
  if (video.id.empty() || !std::ranges::all_of(video.id, fits_path) || status.empty())
    return unreadable("a video job", body);
  if (status == "completed") {
    video.status = pb::Video::COMPLETED;
  } else if (status == "failed" || status == "cancelled" || status == "deleted") {
    video.status = pb::Video::FAILED;
    video.failure = member_of(job, "error").is_null() ? status : complaint_in(job);
  } else if (status != "queued") {  // TensorRT-LLM has stages of its own.
    video.status = pb::Video::IN_PROGRESS;
  }
  if (const auto& progress = member_of(job, "progress"); progress.is_number())
    video.percent = static_cast<std::uint32_t>(std::clamp(progress.get<double>(), 0.0, 99.0));
  return video;
}

}  // namespace dynamo::external
