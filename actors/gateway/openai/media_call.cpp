#include "actors/gateway/openai/media_call.hpp"

#include <absl/strings/numbers.h>

#include <limits>

#include "actors/diffusion/media_messages.hpp"
#include "actors/gateway/http/form.hpp"
#include "actors/gateway/openai/field_reader.hpp"
#include "base/units.hpp"

namespace dynamo::openai {
namespace {

constexpr std::size_t max_prompt_bytes = std::size_t{32} << 10U;
constexpr std::uint32_t max_side = 8192;

struct media_body {
  json fields = json::object();
  std::optional<std::string> reference;
};

absl::StatusOr<media_body> read_body(const http::request& message, const pb::GatewaySettings& limits) {
  media_body body;
  if (!http::is_form(message)) {
    DYNAMO_ASSIGN_OR_RETURN(const auto document, parse_body(message.body, static_cast<int>(limits.max_json_depth())));
    body.fields = *document;
  } else if (auto parts = http::parse_form(message)) {
    for (auto& [name, content] : *parts) {
      if (name == "input_reference")
        body.reference = std::move(content);
      else if (is_utf8(content))
        body.fields[name.substr(0, name.find('['))] = std::move(content);
      else
        return bad_field(repair_utf8(name), "is not UTF-8");
    }
  } else {
    return invalid("the request body is not a valid multipart form of at most 64 parts");
  }
  // A form has only text, and OpenAI's `seconds` is text in JSON too.
  for (const auto* name : {"n", "seed", "num_inference_steps", "guidance_scale", "seconds", "fps", "num_frames"})
    if (auto number = parse_json(text_or_empty(member_of(body.fields, name))); number.ok() && number->is_number())
      body.fields[name] = *std::move(number);
  return body;
}

std::optional<std::int64_t> read_count(const field_reader& fields, const char* key, std::int64_t least,
                                       std::int64_t most) {
  std::optional<std::int64_t> count;
  fields.read(key, count);
  if (count && (*count < least || *count > most))
    fields.fail(key, fmt::format("must be between {} and {}, but is {}", least, most, *count));
  return count;
}

std::optional<std::string> read_prompt(const field_reader& fields, const char* key) {
  std::optional<std::string> prompt;
  fields.read(key, prompt);
  if (prompt && prompt->size() > max_prompt_bytes)
    fields.fail(key, "is longer than the limit of " + format_bytes(max_prompt_bytes));
  return prompt;
}

void read_size(const field_reader& fields, pb::MediaOrder& order) {
  const auto size = fields.get<std::string>("size", "auto");
  if (size == "auto")
    return;
  const auto cross = std::min(size.find('x'), size.size());
  const auto side = [](const std::string& digits) {
    std::uint32_t pixels = 0;
    return absl::SimpleAtoi(digits, &pixels) && pixels <= max_side ? pixels : 0;
  };
  order.set_width(side(size.substr(0, cross)));
  order.set_height(side(size.substr(std::min(cross + 1, size.size()))));
  if (order.width() == 0 || order.height() == 0)
    fields.fail("size", fmt::format("must be WIDTHxHEIGHT with sides of at most {}, or auto, but is {}", max_side,
                                    excerpt(size)));
}

media_call read_common(const field_reader& fields) {
  media_call call{.model = fields.get<std::string>("model")};
  auto& order = call.order;
  order.set_prompt(read_prompt(fields, "prompt").value_or(""));
  if (order.prompt().empty())
    fields.fail("prompt", "is required");
  if (const auto negative = read_prompt(fields, "negative_prompt"))
    order.set_negative_prompt(*negative);
  read_size(fields, order);
  if (const auto seed = read_count(fields, "seed", 0, std::numeric_limits<std::int64_t>::max()))
    order.set_seed(*seed);
  if (const auto steps = read_count(fields, "num_inference_steps", 1, 1000))
    order.set_steps(*steps);
  if (double guidance = 0; fields.read("guidance_scale", guidance))
    order.set_guidance(guidance);
  if (order.guidance() < 0 || order.guidance() > 100)
    fields.fail("guidance_scale", "must be between 0 and 100");
  fields.refuse_if_used({"stream", "nvext", "width", "height"});
  return call;
}

}  // namespace

absl::StatusOr<media_call> parse_image_call(const http::request& message, const pb::GatewaySettings& limits) {
  DYNAMO_ASSIGN_OR_RETURN(const auto body, read_body(message, limits));
  absl::Status outcome;
  const field_reader fields{&body.fields, "", outcome};
  auto call = read_common(fields);
  call.order.set_images(read_count(fields, "n", 1, 10).value_or(1));
  const auto format = fields.get<std::string>("output_format", "png");
  if (format != "png" && format != "jpeg" && format != "webp")
    fields.fail("output_format", "must be png, jpeg or webp");
  call.order.set_output_format(format);
  const auto form = fields.get<std::string>("response_format", "b64_json");
  call.wants_urls = form == "url";
  if (!call.wants_urls && form != "b64_json")
    fields.fail("response_format", "must be b64_json or url");
  for (const auto* key : {"quality", "background", "moderation"})
    if (const auto wish = fields.get<std::string>(key, "auto");
        wish != "auto" && wish != "standard" && wish != "opaque")
      fields.fail(key, "other than auto is not supported");
  if (fields.get<std::int64_t>("partial_images") != 0)
    fields.fail("partial_images", "is not supported");
  if (body.reference)
    fields.fail("input_reference", "is only for videos");
  fields.refuse_if_used({"style", "output_compression", "input_reference", "seconds", "fps", "num_frames"});
  DYNAMO_RETURN_IF_ERROR(outcome);
  return call;
}

absl::StatusOr<media_call> parse_video_call(const http::request& message, const pb::GatewaySettings& limits) {
  DYNAMO_ASSIGN_OR_RETURN(auto body, read_body(message, limits));
  absl::Status outcome;
  const field_reader fields{&body.fields, "", outcome};
  auto call = read_common(fields);
  auto& order = call.order;
  order.set_is_video(true);
  if (const auto seconds = read_count(fields, "seconds", 1, 600))
    order.set_seconds(*seconds);
  if (const auto fps = read_count(fields, "fps", 1, 240))
    order.set_fps(*fps);
  if (const auto frames = read_count(fields, "num_frames", 1, 10'000))
    order.set_frames(*frames);
  read_count(fields, "n", 1, 1);
  // An engine would take text for a path on its own host, or for a URL to fetch.
  const auto format = format_of_file(body.reference.value_or(""));
  if (fields.in_use("input_reference") || (body.reference && (format.empty() || format == "mp4")))
    fields.fail("input_reference", "must be a PNG, JPEG or WebP file in a multipart form");
  if (body.reference && body.reference->size() > limits.images().max_bytes())
    fields.fail("input_reference", fmt::format("is larger than the limit of {} (the gateway's max_image_bytes)",
                                               format_bytes(limits.images().max_bytes())));
  DYNAMO_RETURN_IF_ERROR(outcome);
  order.set_reference(std::move(body.reference).value_or(""));
  return call;
}

}  // namespace dynamo::openai
