#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "actors/gateway/http/responder.hpp"
#include "actors/gateway/openai/call.hpp"
#include "actors/gateway/openai/wire.hpp"

namespace dynamo::openai {

/// When a request arrived, by the calendar and by the clock that measures its durations.
struct arrival {
  std::chrono::system_clock::time_point date;
  time_point instant;
};

/// Turns the events of one request into OpenAI's reply or stream. Nothing is sent before the first event, so a request
/// that the graph refuses gets an ordinary HTTP error even if it asked for a stream.
class reply_writer {
public:
  reply_writer(std::shared_ptr<http::responder> client, reply_stamp stamp, const reply_options& options,
               std::string_view id, std::string_view model, const arrival& received);

  void write(const text_event& event, time_point now);

private:
  /// What has not been sent yet of one choice.
  struct choice_state {
    std::string text;
    std::vector<generated_token> tokens;  // Only with logprobs.
    std::optional<finish_cause> finish;
    pb::Prefill prefill;
  };

  void fail(const absl::Status& error);
  void stream(const text_event& event, time_point now);
  void send_whole(const request_usage& usage, time_point now);
  void announce_through(std::string& out, std::uint32_t index);
  void append_frame(std::string& out, std::uint32_t index, time_point now);
  void close_choices(std::string& out) const;
  void append_choice(std::string& out, std::uint32_t index) const;
  pb::Prefill whole_prefill() const;
  void append_extras(std::string& out, const pb::Prefill& prefill, time_point now) const;

  std::shared_ptr<http::responder> client_;
  reply_stamp stamp_;
  reply_options options_;
  std::string opening_;  // Of the reply or of each chunk, up to the first choice.
  arrival received_;
  std::optional<time_point> first_token_;
  bool stream_open_ = false;
  std::uint32_t announced_choices_ = 0;
  std::vector<choice_state> choices_;
};

}  // namespace dynamo::openai
