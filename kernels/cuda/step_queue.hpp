#pragma once

#include <absl/functional/function_ref.h>

#include <map>
#include <span>

#include "kernels/cuda/buffers.hpp"
#include "kernels/cuda/fences.hpp"
#include "kernels/cuda/step_image.hpp"

namespace dynamo::cuda {

/// A back end's stream: it brings each step's inputs to the device and its results back, keeps the first error, and
/// records steps as CUDA graphs. Copies stay outside a graph, so the graph names no host memory.
class step_queue : public launch_queue {
public:
  step_queue(int gpu, cudaStream_t own) : launch_queue{own}, gpu_{gpu}, fences_{gpu, own} {}

  absl::Status reserve(buffer_maker& maker, const step_limits& limits, const tile_sizes& tiling);
  void set_block_size(int block_size);

  /// After an error the view may be stale, so no more kernels are launched.
  void note(const absl::Status& status) {
    if (status.ok() || !is_sound())
      return;
    status_ = status;
    error = cudaErrorUnknown;
  }

  bool is_sound() const { return error == cudaSuccess; }

  void begin(const step_inputs& step);
  void begin(const patch_inputs& step);
  const step_view& view() const { return view_; }
  bool is_recording() const { return is_recording_; }

  /// Where the sampler leaves them.
  sample_result* results() const { return results_; }
  void fetch_results(std::span<sample_result> to);

  /// Pinned memory for a kernel: a copy of `from`, or what is to become `to`. Null after an error.
  std::byte* stage_from(std::span<const std::byte> from);
  std::byte* stage_for(std::span<std::byte> to);

  /// As those of `gpu_backend`.
  absl::Status record(int rows, absl::FunctionRef<void()> queue);
  bool replay(const step_inputs& step, std::span<sample_result> results);
  void drop_recordings() { recordings_.clear(); }
  void fence(backend::fence_callback passed);
  void synchronize() { fences_.synchronize(); }

private:
  std::byte* or_null(const absl::StatusOr<std::byte*>& staged);
  absl::Status status() const;
  absl::Status upload();

  int gpu_;
  absl::Status status_;
  int block_shift_ = 0;
  step_image image_;
  step_view view_;
  std::span<std::byte> usual_;  // Where an image goes if it fits. Recordings read this.
  memory_owner large_;
  std::size_t large_bytes_ = 0;
  sample_result* results_ = nullptr;
  bool is_recording_ = false;
  std::map<int, std::shared_ptr<std::remove_pointer_t<cudaGraphExec_t>>> recordings_;
  fence_line fences_;
};

}  // namespace dynamo::cuda
