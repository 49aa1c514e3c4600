#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "actors/encoder/encode_service.hpp"
#include "actors/route_map.hpp"
#include "actors/worker/embedding_reader.hpp"
#include "actors/worker/worker_parts.hpp"
#include "engine/scheduler/prompt_images.hpp"

namespace dynamo {

/// Gets the embeddings that a worker's scheduler needs, from the worker's own tower or from the model's encoders. What
/// has been read from an encoder is trusted only once that confirms that its lease held. If anything goes wrong,
/// another is asked.
class image_supply {
public:
  /// An image fails when so many encoders have died while at work on it, or so many attempts have been lost in any way.
  static constexpr int most_deaths = 3;
  static constexpr int most_losses = 8;

  /// How long an image waits for an encoder that is expected, and as long again for a planner to start one.
  static constexpr std::chrono::seconds patience{60};

  using failure = std::pair<sequence_id, absl::Status>;

  image_supply(worker_parts& parts, const home_thread& home, bulk_transport& transport,
               const pb::WorkerSettings& settings, image_hardware hardware);

  bool busy() const { return !fetches_.empty() || reader_.busy(); }

  /// Null unless this worker encodes.
  encode_service* tower() { return tower_ ? &*tower_ : nullptr; }
  void describe(pb::Load& load) const;

  /// For a job whose account has been opened. It is forgotten when that is closed.
  void open(const pb::Job& job);

  void on_topology();
  void receive(replica_id from, const std::string& bytes);

  /// Renews the leases, and gives up on encoders that are silent.
  void tick();

  /// Brings the wants into line with what the scheduler needs. True if that may have made work for the device.
  bool advance();

  /// The sequences that cannot go on. The caller ends them.
  std::vector<failure> take_failures() { return std::exchange(failures_, {}); }

private:
  struct request {
    pb::EmbeddingWant common;
    std::vector<pb::Image> images;
    std::vector<replica_id> encoders;  // The router's choice.
    time_point since;
  };

  struct attempt {
    std::uint64_t id = 0;  // 0 between attempts.
    replica_id encoder = 0;
    time_point expires;
    bool started = false;
    bool drains = false;
    std::optional<image_embeddings> unconfirmed;
  };

  struct fetch {
    attempt current;
    std::set<replica_id> tried;
    int deaths = 0;
    int losses = 0;
    time_point not_before;
    std::optional<time_point> stranded_since;  // No encoder has taken it since.
    std::string obstacle;
  };

  using fetch_entry = std::pair<const image_need, fetch>;

  fetch_entry* find_attempt(replica_id encoder, std::uint64_t id);
  const pb::Replica* choose(const fetch_entry& entry) const;
  bool start(fetch_entry& entry);
  void wait_for_encoder(fetch_entry& entry);
  void on_offer(fetch_entry& entry, const pb::EmbeddingOffer& offer);
  void on_refusal(fetch_entry& entry, const absl::Status& cause);
  bool take_own_news();
  void end_attempt(fetch& open);
  void lose(fetch_entry& entry, const std::string& cause, bool died = false);
  void finish(fetch_entry& entry, image_embeddings embeddings);
  void fail(const fetch_entry& entry, absl::StatusCode code, const std::string& predicate);

  worker_parts& parts_;
  node_context& context_;
  std::optional<encode_service> tower_;
  embedding_reader reader_;
  std::optional<route_map> routes_;  // Made when an image first has to wait.
  std::map<sequence_id, request> requests_;
  std::map<image_need, fetch> fetches_;
  std::map<std::uint64_t, image_need> by_attempt_;
  std::vector<failure> failures_;
  std::uint64_t last_id_ = 0;
};

}  // namespace dynamo
