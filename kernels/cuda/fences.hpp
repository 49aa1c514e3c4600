#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "kernels/backend.hpp"
#include "kernels/cuda/runtime.hpp"

namespace dynamo::cuda {

/// The fences of a stream, and the pinned memory through which the operations before each one talk to the host.
class fence_line {
public:
  fence_line(int gpu, cudaStream_t stream)
      : gpu_{gpu}, stream_{stream}, thread_{[this](const std::stop_token& stop) { serve(stop); }} {}

  /// Aligned to 16 bytes, and good until the next fence has passed. It is kept for later fences, so only a step that is
  /// larger than any before allocates.
  absl::StatusOr<std::byte*> stage(std::size_t bytes);

  /// The same. What it holds when that fence passes is copied to `target`.
  absl::StatusOr<std::byte*> stage_for(std::span<std::byte> target);

  /// As the back end's. `passed` gets `so_far` if that is an error.
  void fence(absl::Status so_far, backend::fence_callback passed);
  void synchronize();

private:
  struct chunk {
    memory_owner pinned;
    std::size_t bytes = 0;
    std::size_t used = 0;
  };

  struct batch {
    std::vector<chunk> chunks;
    std::vector<std::pair<const std::byte*, std::span<std::byte>>> deliveries;
    event_owner event;
    absl::Status status;
    backend::fence_callback passed;
  };

  absl::Status record_event();
  void serve(const std::stop_token& stop);

  int gpu_;
  cudaStream_t stream_;
  batch open_;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<batch> outstanding_;
  std::vector<batch> spare_;
  bool is_calling_ = false;
  std::jthread thread_;
};

}  // namespace dynamo::cuda
