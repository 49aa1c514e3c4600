#include "actors/gateway/openai/generate_route.hpp"

#include "actors/gateway/openai/reply_writer.hpp"

namespace dynamo::openai {
namespace {

/// Lets a connection pause its request, and cancel it by going away.
class request_producer final : public http::producer {
public:
  explicit request_producer(request_handle handle) : handle_{std::move(handle)} {}
  void set_paused(bool paused) override { handle_.set_paused(paused); }

private:
  request_handle handle_;
};

}  // namespace

void generate(visit& current, endpoint route) {
  const arrival received{std::chrono::system_clock::now(), std::chrono::steady_clock::now()};
  const auto reply_id = fresh_id(route == endpoint::chat ? "chatcmpl" : "cmpl");
  current.stamp.request_id = request_id_of(current.message).value_or(reply_id);
  request_origin origin{.id = current.stamp.request_id, .route = route, .streams = false, .received = received.instant};
  const auto& frontends = *current.frontends;
  const auto refuse = [&](const frontend* text_side, const absl::Status& why) {
    frontends.count_refusal(text_side, origin, why);
    current.reply(error_response(why));
  };

  auto parsed = parse_call(route, current.message, static_cast<int>(frontends.catalog().settings.max_json_depth()));
  std::string{}.swap(current.message.body);
  if (!parsed.ok()) {
    refuse(nullptr, parsed.status());
    return;
  }
  origin.streams = parsed->reply.stream;
  const auto found = frontends.find(parsed->model);
  if (!found.ok()) {
    refuse(nullptr, found.status());
    return;
  }
  const auto& text_side = **found;
  if (!parsed->complaint.ok()) {
    refuse(&text_side, parsed->complaint);
    return;
  }

  parsed->request.origin = origin;
  reply_writer writer{current.client, current.stamp, parsed->reply, reply_id, text_side.name(), received};
  auto handle =
      text_side.submit(parsed->request, [reply = std::move(writer), names = parsed->names](text_event event) mutable {
        if (!event.error.ok())
          event.error = names.respell(event.error);
        reply.write(event, std::chrono::steady_clock::now());
      });
  if (handle.ok())
    current.client->follow(std::make_unique<request_producer>(*std::move(handle)));
  else
    current.reply(error_response(parsed->names.respell(handle.status())));
}

}  // namespace dynamo::openai
