#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "actors/gateway/frontend/text_request.hpp"

namespace dynamo {

class span_exporter;
class tenant_seat;
struct request_record;

namespace metrics {
class gateway_meters;
class model_meters;
struct worker_meters;
}  // namespace metrics

/// Where the requests for one model are counted.
struct request_meters {
  std::shared_ptr<metrics::model_meters> model;
  std::shared_ptr<metrics::gateway_meters> gateway;
  std::shared_ptr<span_exporter> spans;  ///< Null unless traces are sent.
};

/// Follows one request for the metrics, its tenant and its trace, and writes its line of the log. Thread-safe.
class request_account {
public:
  /// Fills in what `origin` leaves open.
  request_account(request_meters meters, request_origin origin, time_point now);
  request_account(const request_account&) = delete;
  request_account& operator=(const request_account&) = delete;
  ~request_account();

  const std::string& id() const { return origin_.id; }
  const request_meters& meters() const { return meters_; }
  const std::shared_ptr<tenant>& payer() const { return origin_.payer; }

  /// Until the request ends.
  void keep(std::unique_ptr<tenant_seat> seat);

  /// `tokens` of the update's reach the client; a stop string may cut off the rest.
  void on_update(std::uint32_t choice, const pb::SequenceUpdate& update, std::size_t tokens, time_point now);

  /// Once for each prompt that has been computed.
  void on_prompt(std::uint64_t tokens, const pb::Prefill& served);

  /// Only the first call counts. kCancelled means that the client gave up.
  void finish(const absl::Status& outcome, time_point now);

private:
  struct choice_pace {
    std::optional<time_point> last_token;
    std::shared_ptr<metrics::worker_meters> worker;
  };

  void on_placed(choice_pace& choice, const pb::Prefill& prefill, time_point now);
  void on_tokens(choice_pace& choice, std::size_t tokens, time_point now);
  void write_log(const absl::Status& outcome, time_point now) const;
  void publish(const absl::Status& outcome, time_point now);

  const request_meters meters_;
  request_origin origin_;

  std::mutex mutex_;
  bool finished_ = false;
  std::vector<choice_pace> choices_;
  std::optional<time_point> first_token_;
  request_usage usage_;
  pb::Restored restored_;
  std::optional<std::uint64_t> pinned_tokens_;
  pb::Prefill prefill_;  // The first that came, with the last workers.
  std::unique_ptr<tenant_seat> seat_;
  std::uint32_t failovers_ = 0;
  std::uint32_t moves_ = 0;
};

}  // namespace dynamo
