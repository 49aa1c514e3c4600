#include "transport/bulk.hpp"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <shared_mutex>
#include <thread>
#include <utility>

#include "transport/ucx.hpp"

namespace dynamo {
namespace {

/// The ranges registered in this process. A reader's shared lock keeps a range alive while it copies.
class local_regions {
public:
  static local_regions& instance() {
    static auto* regions = new local_regions;  // Never destroyed: a static server may outlive it.
    return *regions;
  }

  void add(std::uint64_t region, const std::byte* start) {
    const std::unique_lock lock{mutex_};
    starts_[region] = start;
  }

  void remove(std::uint64_t region) {
    const std::unique_lock lock{mutex_};
    starts_.erase(region);
  }

  /// False if the region is not in this process.
  bool read(std::uint64_t region, std::span<const bulk_copy> copies, std::byte* target) {
    const std::shared_lock lock{mutex_};
    const auto found = starts_.find(region);
    if (found == starts_.end())
      return false;
    for (const auto& copy : copies)
      std::memcpy(target + copy.to, found->second + copy.from, copy.bytes);
    return true;
  }

private:
  std::shared_mutex mutex_;
  absl::flat_hash_map<std::uint64_t, const std::byte*> starts_;
};

bool within(std::size_t offset, std::size_t bytes, std::size_t size) {
  return offset <= size && bytes <= size - offset;
}

class threaded_transport final : public bulk_transport {
public:
  threaded_transport(std::span<std::byte> memory, std::unique_ptr<ucx_worker> ucx, pb::MemoryHandle handle)
      : memory_{memory}, handle_{std::move(handle)}, ucx_{std::move(ucx)}, thread_{[this] { run(); }} {
    local_regions::instance().add(handle_.region(), memory.data());
  }

  ~threaded_transport() override {
    local_regions::instance().remove(handle_.region());
    enqueue([this] { running_ = false; });
    thread_.join();
  }

  const pb::MemoryHandle& handle() const override { return handle_; }

  void add_peer(replica_id peer, const pb::MemoryHandle& memory) override {
    enqueue([this, peer, memory] { peers_[peer] = {.memory = memory}; });
  }

  void remove_peer(replica_id peer) override {
    enqueue([this, peer] { peers_.erase(peer); });
  }

  void read(replica_id peer, std::vector<bulk_copy> copies, completion done) override {
    enqueue([this, peer, copies = std::move(copies), done = std::move(done)] {
      if (auto status = start_read(peer, copies, done); !status.ok())
        done(std::move(status));
    });
  }

  void abort_reads(replica_id peer) override {
    enqueue([this, peer] {
      if (const auto found = peers_.find(peer); found != peers_.end())
        found->second.link.reset();
    });
  }

private:
  struct known_peer {
    pb::MemoryHandle memory;
    std::unique_ptr<ucx_worker::link> link;  // Made by the first read.
  };

  void enqueue(std::function<void()> task) {
    const std::lock_guard lock{mutex_};
    tasks_.push_back(std::move(task));
    ucx_->wake();
  }

  std::vector<std::function<void()>> take_tasks() {
    const std::lock_guard lock{mutex_};
    return std::exchange(tasks_, {});
  }

  void run() {
    while (running_) {
      ucx_->progress_and_wait();
      for (const auto& task : take_tasks())
        task();
    }
    peers_.clear();
  }

  /// Calls `done`, now or later, unless it returns an error.
  absl::Status start_read(replica_id id, std::span<const bulk_copy> copies, const completion& done) {
    const auto found = peers_.find(id);
    if (found == peers_.end())
      return absl::UnavailableError("the peer has left");
    auto& peer = found->second;
    const auto fits = [&](const bulk_copy& copy) {
      return within(copy.from, copy.bytes, peer.memory.bytes()) && within(copy.to, copy.bytes, memory_.size());
    };
    if (!std::ranges::all_of(copies, fits))
      return absl::OutOfRangeError("a copy lies outside the registered memory");
    if (local_regions::instance().read(peer.memory.region(), copies, memory_.data())) {
      done(absl::OkStatus());
      return absl::OkStatus();
    }
    if (!peer.link || peer.link->broken()) {
      peer.link.reset();
      DYNAMO_ASSIGN_OR_RETURN(peer.link, ucx_->connect(peer.memory));
    }
    peer.link->read(copies, done);
    return absl::OkStatus();
  }

  std::span<std::byte> memory_;
  pb::MemoryHandle handle_;
  std::unique_ptr<ucx_worker> ucx_;
  std::mutex mutex_;
  std::vector<std::function<void()>> tasks_;
  // These two belong to the thread.
  absl::flat_hash_map<replica_id, known_peer> peers_;
  bool running_ = true;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<bulk_transport>> make_bulk_transport(std::span<std::byte> memory,
                                                                    const std::string& host) {
  DYNAMO_ASSIGN_OR_RETURN(auto ucx, ucx_worker::create(memory, host));
  pb::MemoryHandle handle;
  handle.set_region(random_id());
  handle.set_address(reinterpret_cast<std::uintptr_t>(memory.data()));
  handle.set_bytes(memory.size());
  DYNAMO_RETURN_IF_ERROR(ucx->describe(handle));
  return std::make_unique<threaded_transport>(memory, std::move(ucx), std::move(handle));
}

}  // namespace dynamo
