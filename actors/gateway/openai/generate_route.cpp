#include "actors/gateway/openai/generate_route.hpp"

#include "actors/gateway/anthropic/messages.hpp"
#include "actors/gateway/openai/reply_writer.hpp"
#include "actors/gateway/openai/responses.hpp"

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

struct text_dialect {
  endpoint route;
  std::string reply_id;
  call_reader read;
  std::shared_ptr<event_writer> (*make_writer)(reply_setting);
};

void generate(visit& current, text_dialect dialect) {
  const auto date = std::chrono::system_clock::now();
  const auto instant = std::chrono::steady_clock::now();
  current.stamp.request_id = request_id_of(current.message).value_or(dialect.reply_id);
  auto origin = current.origin(dialect.route);
  const auto& frontends = *current.frontends;
  const auto refuse = [&](const std::string& model, const absl::Status& why) {
    frontends.count_refusal(model, origin, why);
    current.reply(error_response(why));
  };

  if (const auto status = current.admit(); !status.ok())
    return refuse("", status);
  auto parsed = parse_call(dialect.route, dialect.read, current.message, current.max_json_depth());
  std::string{}.swap(current.message.body);
  if (!parsed.ok())
    return refuse("", parsed.status());
  origin.streams = parsed->reply.stream;
  const auto found = frontends.find(parsed->model);
  if (!found.ok())
    return refuse("", found.status());
  const auto& text_side = **found;
  if (!parsed->complaint.ok())
    return refuse(text_side.name(), parsed->complaint);

  parsed->request.origin = std::move(origin);
  auto writer = dialect.make_writer({current.client, current.stamp, std::move(parsed->reply), parsed->names,
                                     std::move(dialect.reply_id), text_side.name(), date, instant});
  auto handle = text_side.submit(parsed->request, [reply = std::move(writer)](const text_event& event) {
    reply->write(event, std::chrono::steady_clock::now());
  });
  if (handle.ok())
    current.client->follow(std::make_unique<request_producer>(*std::move(handle)));
  else
    current.reply(error_response(parsed->names.respell(handle.status())));
}

}  // namespace

void create_chat(visit& current) {
  generate(current, {endpoint::chat, fresh_id("chatcmpl"), &read_chat, &make_choice_writer});
}

void create_completion(visit& current) {
  generate(current, {endpoint::completions, fresh_id("cmpl"), &read_completion, &make_choice_writer});
}

void create_response(visit& current) {
  generate(current, {endpoint::responses, fresh_id("resp", '_'), &read_response_request, &make_response_writer});
}

void create_message(visit& current) {
  generate(current, {endpoint::messages, fresh_id("msg", '_'), &anthropic::read_request, &anthropic::make_writer});
}

}  // namespace dynamo::openai
