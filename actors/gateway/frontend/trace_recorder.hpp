#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/status.hpp"
#include "base/task_thread.hpp"
#include "base/types.hpp"

namespace dynamo {

struct recorded_image {
  std::string key;
  std::uint32_t tokens = 0;
};

struct recorded_request {
  std::chrono::system_clock::time_point arrival;
  std::string model;  ///< As the API names it.
  std::string cache_salt;
  std::vector<token_id> prompt;
  std::uint64_t output_tokens = 0;
  std::uint32_t strict_priority = 0;
  double priority = 0;
  token_id image_token = 0;  ///< These two are as in a `pb::Sequence`.
  std::vector<recorded_image> images;
};

/// Adds the lengths and keyed hashes of requests to a file, on a thread of its own. Several may share one file.
class trace_recorder {
public:
  /// Fails for a file that cannot be written or holds something else, but not for a full disk.
  static absl::StatusOr<std::shared_ptr<trace_recorder>> open(const std::filesystem::path& file,
                                                              std::size_t max_queued_bytes = std::size_t{64} << 20);

  trace_recorder(const trace_recorder&) = delete;
  trace_recorder& operator=(const trace_recorder&) = delete;
  /// Writes what is still queued.
  ~trace_recorder();

  /// Thread-safe, and never waits for the disk. What finds the queue full or cannot be written is counted in the log.
  void add(recorded_request request);

private:
  trace_recorder(std::filesystem::path file, std::string secret, std::size_t max_queued_bytes);

  void write_queued();

  const std::filesystem::path file_;
  const std::string secret_;
  const std::size_t max_queued_bytes_;

  std::mutex mutex_;
  std::vector<recorded_request> queue_;
  std::size_t queued_bytes_ = 0;  // With those that are being written.
  std::size_t turned_away_ = 0;

  std::size_t lost_ = 0;  // The writer's, since it last lost none.
  std::optional<task_thread> writer_{std::in_place};
};

}  // namespace dynamo
