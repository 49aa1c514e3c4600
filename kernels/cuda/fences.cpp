#include "kernels/cuda/fences.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace dynamo::cuda {
namespace {

constexpr std::size_t least_chunk_bytes = std::size_t{1} << 20U;
constexpr std::size_t most_outstanding = 2;

}  // namespace

absl::StatusOr<std::byte*> fence_line::stage(std::size_t bytes) {
  bytes = (bytes + 15) / 16 * 16;
  auto found = std::ranges::find_if(open_.chunks, [&](const chunk& each) { return each.bytes - each.used >= bytes; });
  if (found == open_.chunks.end()) {
    const auto size = std::bit_ceil(std::max(bytes, least_chunk_bytes));
    DYNAMO_ASSIGN_OR_RETURN(auto pinned, allocate_pinned(gpu_, size));
    found = open_.chunks.insert(found, {std::move(pinned), size});
  }
  return found->pinned.get() + std::exchange(found->used, found->used + bytes);
}

absl::StatusOr<std::byte*> fence_line::stage_for(std::span<std::byte> target) {
  DYNAMO_ASSIGN_OR_RETURN(std::byte * staged, stage(target.size()));
  open_.deliveries.emplace_back(staged, target);
  return staged;
}

absl::Status fence_line::record_event() {
  DYNAMO_RETURN_IF_ERROR(use_gpu(gpu_));
  if (!open_.event) {
    DYNAMO_ASSIGN_OR_RETURN(open_.event, make_event(gpu_));
  }
  return check(cudaEventRecord(open_.event.get(), stream_), "run a step");
}

void fence_line::fence(absl::Status so_far, backend::fence_callback passed) {
  so_far.Update(record_event());
  open_.status = std::move(so_far);
  open_.passed = std::move(passed);
  std::unique_lock lock{mutex_};
  changed_.wait(lock, [this] { return outstanding_.size() < most_outstanding; });
  outstanding_.push_back(std::exchange(open_, {}));
  if (!spare_.empty()) {
    open_ = std::move(spare_.back());
    spare_.pop_back();
  }
  changed_.notify_all();
}

void fence_line::synchronize() {
  std::unique_lock lock{mutex_};
  changed_.wait(lock, [this] { return outstanding_.empty() && !is_calling_; });
}

void fence_line::serve(const std::stop_token& stop) {
  auto lost = use_gpu(gpu_);
  std::unique_lock lock{mutex_};
  while (changed_.wait(lock, stop, [this] { return !outstanding_.empty(); })) {
    auto& next = outstanding_.front();
    lock.unlock();
    lost.Update(next.status);
    if (next.event)
      lost.Update(check(cudaEventSynchronize(next.event.get()), "run a step"));
    for (const auto& [staged, target] : next.deliveries)
      std::copy_n(staged, target.size(), target.begin());
    next.deliveries.clear();
    for (auto& each : next.chunks)
      each.used = 0;
    auto passed = std::exchange(next.passed, nullptr);
    lock.lock();
    spare_.push_back(std::move(next));
    outstanding_.pop_front();
    is_calling_ = true;
    changed_.notify_all();
    lock.unlock();
    std::exchange(passed, nullptr)(lost);
    lock.lock();
    is_calling_ = false;
    changed_.notify_all();
  }
}

}  // namespace dynamo::cuda
