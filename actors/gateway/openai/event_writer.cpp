#include "actors/gateway/openai/event_writer.hpp"

namespace dynamo::openai {

void event_writer::write(const text_event& event, time_point now) {
  first_event_ = first_event_.value_or(now);
  last_event_ = now;
  if (event.error.ok())
    take(event);
  else if (stream_open_)
    setting_.client->close_stream(last_frames(setting_.names.respell(event.error)));
  else
    setting_.client->reply(setting_.stamp.apply(error_response(setting_.names.respell(event.error))));
}

void event_writer::send_frames(std::string_view frames, bool is_last) {
  if (!std::exchange(stream_open_, true)) {
    auto head = http::response{.headers = {{"Content-Type", "text/event-stream"}}};
    head.headers.emplace_back("Cache-Control", "no-cache");
    head.headers.emplace_back("X-Accel-Buffering", "no");  // Or nginx would hold the tokens back.
    setting_.client->open_stream(setting_.stamp.apply(std::move(head)));
  }
  if (is_last)
    setting_.client->close_stream(frames);
  else if (!frames.empty())
    setting_.client->write(frames);
}

void event_writer::send_whole(std::string body) const {
  setting_.client->reply(setting_.stamp.apply(json_response(std::move(body))));
}

void event_writer::append_extras(std::string& out, const pb::Prefill& prefill) const {
  append_nvext(out, setting_.options.extras, prefill,
               {.received_ms = setting_.date.time_since_epoch() / std::chrono::milliseconds{1},
                .first_token_ms = to_milliseconds(first_event_.value_or(last_event_) - setting_.instant),
                .total_ms = to_milliseconds(last_event_ - setting_.instant)});
}

}  // namespace dynamo::openai
