#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "actors/gateway/http/responder.hpp"
#include "actors/gateway/openai/call.hpp"
#include "actors/gateway/openai/wire.hpp"

namespace dynamo::openai {

/// What is known of a reply before its first event.
struct reply_setting {
  std::shared_ptr<http::responder> client;
  reply_stamp stamp;
  reply_options options;
  field_names names;
  std::string id;
  std::string model;
  std::chrono::system_clock::time_point date;  ///< These two are when the request arrived.
  time_point instant;
};

/// Turns the events of one request into a dialect's reply or stream. Nothing is sent before the first event, so a
/// request that the graph refuses gets an ordinary HTTP error even if it asked for a stream.
class event_writer {
public:
  explicit event_writer(reply_setting setting) : setting_{std::move(setting)} {}
  virtual ~event_writer() = default;

  void write(const text_event& event, time_point now);

protected:
  /// Of an event that is no error.
  virtual void take(const text_event& event) = 0;

  /// What ends a stream that has failed.
  virtual std::string last_frames(const absl::Status& error) = 0;

  /// Opens the stream if need be.
  void send_frames(std::string_view frames, bool is_last);
  void send_whole(std::string body) const;

  /// Appends the `nvext` member that the client has asked for.
  void append_extras(std::string& out, const pb::Prefill& prefill) const;

  const reply_setting& setting() const { return setting_; }
  std::int64_t created_seconds() const { return setting_.date.time_since_epoch() / std::chrono::seconds{1}; }

private:
  reply_setting setting_;
  std::optional<time_point> first_event_;
  time_point last_event_;
  bool stream_open_ = false;
};

}  // namespace dynamo::openai
