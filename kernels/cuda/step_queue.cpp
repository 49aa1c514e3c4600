#include "kernels/cuda/step_queue.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace dynamo::cuda {
namespace {

bool is_all_streams(const step_inputs& step) {
  for (std::size_t index = 0; index < step.samples.size(); ++index)
    if (std::cmp_not_equal(step.samples[index].row, index))
      return false;
  return !step.runs.empty() && step.runs.size() == step.tokens.size() && step.samples.size() == step.tokens.size() &&
         step.image_rows.empty() && step.group_rows.empty();
}

}  // namespace

absl::Status step_queue::reserve(buffer_maker& maker, const step_limits& limits, const tile_sizes& tiling) {
  image_.prepare(tiling);
  // Room for block tables as long as the context, at the smallest block size, and for some thousands of edits.
  const std::size_t bytes =
      (std::size_t{1} << 20U) + std::size_t(limits.sequences) * (limits.context_length + (32 << 10));
  DYNAMO_ASSIGN_OR_RETURN(std::byte * memory, maker.scratch<std::byte>(bytes));
  usual_ = {memory, bytes};
  DYNAMO_ASSIGN_OR_RETURN(results_, maker.scratch<sample_result>(limits.samples));
  return absl::OkStatus();
}

void step_queue::set_block_size(int block_size) {
  block_shift_ = std::countr_zero(static_cast<unsigned>(block_size));
}

void step_queue::begin(const step_inputs& step) {
  image_.plan(step, block_shift_, is_recording_ ? static_cast<int>(step.runs.size()) : 0);
  if (!is_recording_)
    return note(upload());
  view_ = image_.view(usual_.data());
}

void step_queue::begin(const patch_inputs& step) {
  image_.plan(step);
  note(upload());
}

absl::Status step_queue::upload() {
  DYNAMO_RETURN_IF_ERROR(use_gpu(gpu_));
  const std::size_t bytes = image_.bytes();
  if (bytes > std::max(usual_.size(), large_bytes_)) {
    DYNAMO_RETURN_IF_ERROR(check(cudaStreamSynchronize(stream), "run a step"));
    large_.reset();
    large_bytes_ = 0;
    DYNAMO_ASSIGN_OR_RETURN(large_, allocate_on_gpu(gpu_, std::bit_ceil(bytes)));
    large_bytes_ = std::bit_ceil(bytes);
  }
  std::byte* target = bytes > usual_.size() ? large_.get() : usual_.data();
  view_ = image_.view(target);
  if (bytes == 0)
    return absl::OkStatus();
  DYNAMO_ASSIGN_OR_RETURN(std::byte * staged, fences_.stage(bytes));
  image_.write(staged);
  return check(cudaMemcpyAsync(target, staged, bytes, cudaMemcpyHostToDevice, stream), "take a step's inputs");
}

std::byte* step_queue::or_null(const absl::StatusOr<std::byte*>& staged) {
  note(staged.status());
  return is_sound() ? *staged : nullptr;
}

std::byte* step_queue::stage_from(std::span<const std::byte> from) {
  std::byte* staged = or_null(fences_.stage(from.size()));
  if (staged != nullptr)
    std::ranges::copy(from, staged);
  return staged;
}

std::byte* step_queue::stage_for(std::span<std::byte> to) {
  return or_null(fences_.stage_for(to));
}

void step_queue::fetch_results(std::span<sample_result> to) {
  if (is_recording_ || to.empty())
    return;
  if (std::byte* staged = stage_for(std::as_writable_bytes(to)))
    note(check(cudaMemcpyAsync(staged, results_, to.size_bytes(), cudaMemcpyDeviceToHost, stream), "give its results"));
}

absl::Status step_queue::status() const {
  return status_.ok() ? check(error, "launch a kernel") : status_;
}

absl::Status step_queue::record(int rows, absl::FunctionRef<void()> queue) {
  DYNAMO_RETURN_IF_ERROR(status());
  DYNAMO_RETURN_IF_ERROR(use_gpu(gpu_));
  // Other threads of the process go on calling CUDA meanwhile.
  DYNAMO_RETURN_IF_ERROR(check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "record a step"));
  is_recording_ = true;
  queue();
  is_recording_ = false;
  // Nothing has run, so a failure leaves the device as it was.
  auto outcome = status();
  status_ = absl::OkStatus();
  error = cudaSuccess;
  cudaGraph_t graph = nullptr;
  outcome.Update(check(cudaStreamEndCapture(stream, &graph), "record a step"));
  cudaGraphExec_t runnable = nullptr;
  if (outcome.ok())
    outcome = check(cudaGraphInstantiate(&runnable, graph, 0), "prepare a recorded step");
  if (graph != nullptr)
    cudaGraphDestroy(graph);
  if (outcome.ok())
    recordings_[rows] = own_on_gpu(gpu_, runnable, cudaGraphExecDestroy);
  return outcome;
}

bool step_queue::replay(const step_inputs& step, std::span<sample_result> results) {
  const auto found = recordings_.lower_bound(static_cast<int>(step.runs.size()));
  if (found == recordings_.end() || !is_all_streams(step))
    return false;
  image_.plan(step, block_shift_, found->first);
  if (image_.bytes() > usual_.size())
    return false;
  note(upload());
  if (is_sound())
    note(check(cudaGraphLaunch(found->second.get(), stream), "run a recorded step"));
  fetch_results(results);
  return true;
}

void step_queue::fence(backend::fence_callback passed) {
  fences_.fence(status(), std::move(passed));
}

}  // namespace dynamo::cuda
