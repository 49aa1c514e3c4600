/// Speculative prefill: computes the start of a chat's next turn while its client is busy with the reply.
#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "actors/gateway/dispatcher.hpp"
#include "actors/gateway/frontend/request_account.hpp"
#include "actors/gateway/frontend/text_request.hpp"

namespace dynamo {

struct text_model;

/// Follows the first choice of a chat, and then says how the next turn will begin.
class next_turn {
public:
  /// `asked` is that choice's sequence.
  next_turn(std::shared_ptr<const text_model> model, const chat_prompt& chat, pb::Sequence asked,
            std::uint32_t block_size);

  void add(const text_event& event);
  pb::Hints& hints() { return *asked_.mutable_hints(); }

  /// An idle sequence for the tokens that every next message of the user's would follow. kAlreadyExists if they hold no
  /// new block, kOutOfRange if no turn would fit, kInvalidArgument if the template refuses. Slow.
  absl::StatusOr<pb::Sequence> to_sequence() const;

private:
  std::size_t settled_tokens(const std::vector<token_id>& prefix) const;

  std::shared_ptr<const text_model> model_;
  std::string conversation_;  // As text, which takes a fraction of the document's memory. Empty if it is too long.
  pb::Sequence asked_;
  std::uint32_t block_size_;
  std::vector<reply_piece> reply_;
  std::vector<token_id> output_;
  bool has_one_worker_ = false;
};

/// Renders and submits next turns on a thread of its own, so that no reply waits for that. Thread-safe.
class speculator {
public:
  static constexpr std::size_t max_waiting = 64;

  /// `graph` must outlive it.
  explicit speculator(dispatcher& graph) : graph_{graph} {}

  /// Returns at once. The outcome is counted in `meters`.
  void offer(next_turn turn, std::shared_ptr<metrics::model_meters> meters);

private:
  struct offered {
    next_turn turn;
    std::shared_ptr<metrics::model_meters> meters;
  };

  void run(const std::stop_token& stop);
  absl::Status submit(const offered& work);

  dispatcher& graph_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<offered> waiting_;
  std::jthread thread_;  // Starts with the first offer. Last, so that it ends first.
};

}  // namespace dynamo
