#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "actors/gateway/frontend/choice_decoder.hpp"
#include "actors/gateway/frontend/frontend.hpp"
#include "actors/gateway/frontend/speculator.hpp"
#include "actors/gateway/frontend/trace_recorder.hpp"

namespace dynamo {

/// A request's sequences from their submission to its last event.
class running_request : public std::enable_shared_from_this<running_request> {
public:
  running_request(dispatcher& graph, event_sink sink, request_meters meters, request_origin origin);
  running_request(const running_request&) = delete;
  running_request& operator=(const running_request&) = delete;
  ~running_request();

  const std::string& id() const { return account_.id(); }

  /// Before `start`. `counts_prompt` is true for one choice of each prompt.
  void add_choice(pb::Sequence sequence, choice_decoder decoder, bool counts_prompt);

  /// Before `start`. If the request ends well, `turn` goes to `taker` after the last event.
  void speculate(next_turn turn, std::weak_ptr<speculator> taker);

  /// After the last `add_choice` and before `start`. Each choice that gets a token is recorded when the request ends.
  void record(std::shared_ptr<trace_recorder> recorder, const std::string& model);

  /// The request is to start later, when `loading` is done. A cancellation drops that.
  void await(std::shared_ptr<void> loading);

  /// Each choice has the same images.
  absl::Status start(const std::vector<std::shared_ptr<const std::string>>& image_files);
  /// Ends a request that has not started, with no event.
  void refuse(const absl::Status& why);
  /// Ends the request with an error as its last event, unless it has been cancelled.
  void fail(const absl::Status& why);
  void cancel();
  void set_paused(bool paused);

private:
  struct choice {
    choice(pb::Sequence unsent, choice_decoder text, bool first_of_prompt);

    sequence_id id;
    std::uint32_t prompt_tokens;
    bool counts_prompt;     // Until it has been counted.
    pb::Sequence sequence;  // Until it is sent.
    choice_decoder decoder;
    std::optional<pb::Prefill> prefill;
    recorded_request record;
    std::atomic<bool> running = true;
  };

  absl::Status take_seat();
  void steer_choices();
  void on_update(std::uint32_t index, const pb::SequenceUpdate& update);
  void count_prompt(choice& first);
  void finish(choice& ended, text_event& event);

  dispatcher& graph_;
  event_sink sink_;
  request_account account_;
  std::deque<choice> choices_;
  std::shared_ptr<trace_recorder> recorder_;
  std::atomic<bool> cancelled_ = false;

  /// Until the request has started, `choices_` belongs to the thread that prepares it.
  std::mutex control_mutex_;
  bool started_ = false;
  bool paused_ = false;
  std::shared_ptr<void> loading_;

  /// Keeps events in order. `cancel` and `set_paused` do without it, because the sink may call them.
  std::mutex events_mutex_;
  request_usage usage_;
  std::size_t finished_choices_ = 0;
  std::optional<next_turn> next_turn_;
  std::weak_ptr<speculator> speculator_;  // The dispatcher owns this request, and must outlive the speculator.
};

}  // namespace dynamo
