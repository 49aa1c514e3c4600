#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <string>

#include "engine/kv/stores/bucket_url.hpp"
#include "engine/kv/stores/s3_client.hpp"

namespace dynamo {

/// Keeps the blocks under a bucket's prefix within a cap, whoever wrote them. A sweep lists them and deletes the oldest
/// until an eighth of the cap is free, and this worker writes no more than that before the next sweep has counted it.
/// All calls are made on the client's thread.
class bucket_janitor {
public:
  using grant = std::function<void(absl::StatusOr<int> blocks)>;

  /// The cap holds at least one block.
  bucket_janitor(s3_client& client, bucket_url url, std::uint64_t cap_bytes, std::uint64_t block_bytes);

  /// Unless one is under way.
  void sweep();

  /// Allows from 1 to `blocks` writes, after a sweep if need be. Fails if that does.
  void reserve(int blocks, grant granted);

  /// For writes that were allowed and have ended. One that failed may have been stored all the same.
  void settle(int blocks);

private:
  struct census;

  void list(const std::shared_ptr<census>& count);
  void end_page(const absl::Status& status, const std::shared_ptr<census>& count);
  void delete_excess(const std::shared_ptr<census>& count);
  void end_sweep(const absl::Status& status, const census& count);
  void serve_waiting();

  s3_client& client_;
  bucket_url url_;
  std::uint64_t allowance_;  // In blocks, as are the next two.
  std::uint64_t uncounted_ = 0;
  std::uint64_t settled_ = 0;  // Of the uncounted.
  std::uint64_t target_bytes_;
  bool is_listable_ = false;  // Writes wait for this, since some servers create a missing bucket on a write.
  bool is_sweeping_ = false;
  bool is_overdue_ = false;
  std::deque<std::pair<int, grant>> waiting_;
};

}  // namespace dynamo
