#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <random>
#include <utility>
#include <vector>

#include "kernels/cuda/device/launches.hpp"
#include "kernels/cuda/fabric.hpp"
#include "transport/cuda/links.hpp"

namespace dynamo::cuda {
namespace {

constexpr std::size_t stage_bytes = std::size_t{2} << 20U;
constexpr std::size_t piece_bytes = std::size_t{32} << 10U;
constexpr std::size_t stage_pieces = 2048;

/// What a link tells its peers. All run the same protocol version, so it travels as it lies in memory.
struct pool_card {
  enum class sharing : std::uint64_t { none, ipc, fabric };

  std::array<char, 40> boot{};
  std::uint64_t process = 0;
  std::int64_t gpu = 0;
  std::byte* address = nullptr;
  std::uint64_t bytes = 0;
  sharing way = sharing::none;
  cudaIpcMemHandle_t ipc{};
  CUmemFabricHandle fabric{};
};

std::uint64_t own_process() {
  static const std::uint64_t id = std::uint64_t{std::random_device{}()} << 32U | static_cast<std::uint32_t>(::getpid());
  return id;
}

class cuda_link final : public device_link {
public:
  explicit cuda_link(int gpu) : gpu_{gpu} {}

  absl::Status open(std::span<std::byte> pool) {
    DYNAMO_ASSIGN_OR_RETURN(stream_, make_stream(gpu_, /*is_urgent=*/true));
    for (auto& each : stages_) {
      DYNAMO_ASSIGN_OR_RETURN(each.pinned, allocate_pinned(gpu_, stage_bytes + stage_pieces * sizeof(copy_piece)));
      DYNAMO_ASSIGN_OR_RETURN(each.done, make_event(gpu_));
    }
    own_ = {.process = own_process(), .gpu = gpu_, .address = pool.data(), .bytes = pool.size()};
    std::ifstream{"/proc/sys/kernel/random/boot_id"}.read(own_.boot.data(), own_.boot.size());
    if (const auto handle = supports_fabric(gpu_) ? export_to_fabric(pool.data()) : std::nullopt) {
      own_.way = pool_card::sharing::fabric;
      own_.fabric = *handle;
    } else if (check(cudaIpcGetMemHandle(&own_.ipc, pool.data()), "share its memory").ok()) {
      own_.way = pool_card::sharing::ipc;
    }
    described_.assign(reinterpret_cast<const char*>(&own_), sizeof own_);
    return absl::OkStatus();
  }

  absl::Status bind() override { return use_gpu(gpu_); }
  const std::string& describe() const override { return described_; }

  absl::StatusOr<device_mapping> map(const std::string& described) override {
    pool_card theirs;
    if (described.size() != sizeof theirs)
      return invalid("the peer's GPU memory handle is malformed");
    std::memcpy(static_cast<void*>(&theirs), described.data(), sizeof theirs);
    const memory_owner borrowed{memory_owner{}, theirs.address};
    const bool is_here = theirs.process == own_.process;
    if (is_here && theirs.gpu == gpu_)
      return device_mapping{borrowed, "copies within its GPU"};
    if (theirs.way == pool_card::sharing::fabric) {
      DYNAMO_ASSIGN_OR_RETURN(auto memory, import_from_fabric(gpu_, theirs.fabric, theirs.bytes));
      return device_mapping{std::move(memory), "a fabric memory handle"};
    }
    if (is_here) {
      const auto error = cudaDeviceEnablePeerAccess(static_cast<int>(theirs.gpu), 0);
      if (const auto status = check(error, "reach the peer's"); error != cudaErrorPeerAccessAlreadyEnabled)
        DYNAMO_RETURN_IF_ERROR(status);
      return device_mapping{borrowed, "peer copies"};
    }
    if (theirs.boot != own_.boot)
      return absl::FailedPreconditionError("the peer is on another host, and in no NVLink domain");
    if (theirs.way != pool_card::sharing::ipc)
      return absl::FailedPreconditionError("the peer's GPU cannot share its memory");
    void* memory = nullptr;
    DYNAMO_RETURN_IF_ERROR(
        check(cudaIpcOpenMemHandle(&memory, theirs.ipc, cudaIpcMemLazyEnablePeerAccess), "map the peer's memory"));
    return device_mapping{own_on_gpu(gpu_, static_cast<std::byte*>(memory), cudaIpcCloseMemHandle), "CUDA IPC"};
  }

  // While the GPU works on one stage, the host empties and fills the other.
  absl::Status copy(direction way, std::span<const device_copy> copies) override {
    absl::Status status;
    for (auto rest : copies) {
      while (rest.bytes > 0 && status.ok()) {
        if (!add_piece(stages_[turn_], way, rest))
          status = pass_turn();
      }
    }
    for (std::size_t left = stages_.size(); left > 0; --left)
      status.Update(pass_turn());
    return status;
  }

private:
  struct stage {
    memory_owner pinned;  // Bytes on their way, and then the list of pieces.
    event_owner done;
    std::size_t bytes = 0;
    std::size_t count = 0;
    std::vector<device_copy> deliveries;

    copy_piece* pieces() const { return reinterpret_cast<copy_piece*>(pinned.get() + stage_bytes); }
  };

  /// Takes it from the start of `rest`. False if the stage is full.
  static bool add_piece(stage& to, direction way, device_copy& rest) {
    const std::size_t bytes = std::min(rest.bytes, piece_bytes);
    const std::size_t staged_bytes = way == direction::on_devices ? 0 : (bytes + 15) / 16 * 16;
    if (to.count == stage_pieces || to.bytes + staged_bytes > stage_bytes)
      return false;
    std::byte* staged = to.pinned.get() + std::exchange(to.bytes, to.bytes + staged_bytes);
    if (way == direction::to_device)
      std::memcpy(staged, rest.from, bytes);
    if (way == direction::to_host)
      to.deliveries.push_back({staged, rest.to, bytes});
    to.pieces()[to.count++] = {way == direction::to_device ? staged : rest.from,
                               way == direction::to_host ? staged : rest.to, bytes};
    rest = {rest.from + bytes, rest.to + bytes, rest.bytes - bytes};
    return true;
  }

  /// Starts the stage whose turn it is, and waits for the other.
  absl::Status pass_turn() {
    launch_queue queue{stream_.get()};
    copy_pieces(queue, stages_[turn_].pieces(), static_cast<int>(stages_[turn_].count));
    auto status = check(queue.error, "copy");
    status.Update(check(cudaEventRecord(stages_[turn_].done.get(), queue.stream), "copy"));
    turn_ = (turn_ + 1) % stages_.size();
    auto& next = stages_[turn_];
    status.Update(check(cudaEventSynchronize(next.done.get()), "copy"));
    for (const auto& [from, to, bytes] : next.deliveries)
      std::memcpy(to, from, bytes);
    next.deliveries.clear();
    next.bytes = next.count = 0;
    return status;
  }

  int gpu_;
  stream_owner stream_;
  std::array<stage, 2> stages_;
  std::size_t turn_ = 0;
  pool_card own_;
  std::string described_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<device_link>> make_device_link(int gpu, std::span<std::byte> pool) {
  auto link = std::make_unique<cuda_link>(gpu);
  DYNAMO_RETURN_IF_ERROR(link->open(pool));
  return link;
}

}  // namespace dynamo::cuda
