#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "actors/encoder/embedding_cache.hpp"
#include "engine/scheduler/urgency.hpp"
#include "engine/vision_executor.hpp"
#include "transport/proto/embeddings.pb.h"
#include "transport/proto/graph.pb.h"

namespace dynamo {

/// A worker, and its number for one of its wants.
using want_id = std::pair<replica_id, std::uint64_t>;

struct encode_news {
  enum class kind : std::uint8_t {
    started,
    ready,    ///< Its embeddings stay in place until the want is dropped.
    refused,  ///< The want is gone. `cause` is as in an `EmbeddingClosed`.
  };

  want_id id;
  kind what = kind::started;
  bool was_cached = false;
  absl::Status cause;
};

/// Decides which images are encoded, and when. An image is encoded once however many want it, by urgency and then by
/// age, and no further when nobody does. Cache salts share nothing, or the time of an answer would tell one tenant what
/// another has sent.
class encode_queue {
public:
  struct file_ask {
    replica_id gateway = 0;
    std::string key;
  };

  /// So many images of one gateway have their files here, or on the way.
  static constexpr int files_ahead = 16;

  static absl::StatusOr<encode_queue> make(const vision_info& device, std::size_t cache_bytes, bool holds_values);

  const embedding_cache& cache() const { return cache_; }
  bool has_work() const { return !jobs_.empty(); }
  std::uint64_t queued_tokens() const;
  void describe(pb::EncoderLoad& load) const;

  /// An id that is in use is ignored.
  void want(replica_id worker, const pb::EmbeddingWant& wanted, time_point now);

  /// At any time; an unknown id is ignored.
  void drop(const want_id& id);

  /// Refuses the wants that still wait and whose gateway has gone.
  void drop_gateways(const std::function<bool(replica_id)>& has_gone);

  /// The files to ask for now.
  std::vector<file_ask> take_asks();

  /// Empty content says that the gateway has no such file.
  void on_file(replica_id gateway, const std::string& key, std::string content);

  /// The tasks of the next launch. None if there is nothing to run or a launch is in flight.
  std::vector<std::shared_ptr<encode_task>> plan_launch(int most_tokens, time_point now);
  void complete_launch(double seconds);

  std::vector<encode_news> take_news() { return std::exchange(news_, {}); }

  /// These three are for a want that is ready.
  bool is_ready(const want_id& id) const;
  const std::vector<extent>& extents_of(const want_id& id) const { return cache_.extents_of(wishes_.at(id).name); }
  std::vector<float> values_of(const want_id& id) const { return cache_.values_of(wishes_.at(id).name); }

private:
  struct wish {
    std::string name;  // Of its job, and then of its entry in the cache.
    replica_id gateway = 0;
    urgency rank;
    time_point since;
    bool suspect = false;
    bool holds = false;
  };

  struct job {
    std::shared_ptr<encode_task> task;
    std::vector<want_id> wanters;
    std::uint64_t serial = 0;
    int left_tokens = 0;    // The task cannot be asked during a launch. At 0 it waits for room in the cache.
    replica_id source = 0;  // The gateway that has been asked for the file.
    bool has_file = false;
    bool started = false;
    bool in_launch = false;
  };

  /// The best of a job's wants.
  struct claim {
    job* work = nullptr;
    urgency rank;
    time_point since;
    bool suspect = false;
  };

  encode_queue(embedding_cache cache, std::size_t row_bytes) : cache_{std::move(cache)}, row_bytes_{row_bytes} {}

  std::vector<claim> in_order();
  void refuse(const want_id& id, const absl::Status& cause);
  bool store(const std::string& name, job& finished);
  void settle();

  embedding_cache cache_;
  std::size_t row_bytes_;
  std::map<want_id, wish> wishes_;
  std::map<std::string, job> jobs_;
  std::vector<encode_news> news_;
  turn_keeper turns_;
  std::uint64_t last_serial_ = 0;
  bool may_ask_ = false;  // Something has changed since the last files were asked for.
  pb::EncoderLoad counts_;
};

}  // namespace dynamo
