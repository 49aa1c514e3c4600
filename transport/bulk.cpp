#include "transport/bulk.hpp"

#include <absl/container/flat_hash_map.h>
#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <mutex>
#include <shared_mutex>
#include <thread>
#include <utility>

#include "base/unique_fd.hpp"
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

  void add(std::uint64_t region, const memory_ranges* start) {
    const std::unique_lock lock{mutex_};
    starts_[region] = start;
  }

  void remove(std::uint64_t region) {
    const std::unique_lock lock{mutex_};
    starts_.erase(region);
  }

  /// False if the region is not in this process.
  bool read(std::uint64_t region, std::span<const bulk_copy> copies, const memory_ranges& target) {
    const std::shared_lock lock{mutex_};
    const auto found = starts_.find(region);
    if (found == starts_.end())
      return false;
    for (const auto& copy : copies)
      std::memcpy(target.at(copy.to, copy.bytes).data(), found->second->at(copy.from, copy.bytes).data(), copy.bytes);
    return true;
  }

private:
  std::shared_mutex mutex_;
  absl::flat_hash_map<std::uint64_t, const memory_ranges*> starts_;
};

class threaded_transport final : public bulk_transport {
public:
  threaded_transport(memory_ranges memory, std::unique_ptr<ucx_context> ucx, unique_fd bell)
      : memory_{std::move(memory)}, ucx_{std::move(ucx)}, bell_{std::move(bell)}, thread_{[this] { run(); }} {
    local_regions::instance().add(region_, &memory_);
  }

  ~threaded_transport() override {
    local_regions::instance().remove(region_);
    enqueue([this] { running_ = false; });
    thread_.join();
  }

  absl::StatusOr<pb::MemoryHandle> add_reader(replica_id reader) override {
    pb::MemoryHandle handle;
    handle.set_region(region_);
    pb::SourceAddress ways;
    for (const auto range : memory_.list()) {
      auto& entry = *ways.add_ranges();
      entry.set_address(reinterpret_cast<std::uintptr_t>(range.data()));
      entry.set_bytes(range.size());
    }
    DYNAMO_ASSIGN_OR_RETURN(std::shared_ptr<ucx_channel> channel, ucx_->open_channel());
    DYNAMO_RETURN_IF_ERROR(channel->describe(handle, ways));
    handle.set_ucx_worker(ways.SerializeAsString());
    enqueue([this, reader, channel = std::move(channel)] { readers_[reader] = {.ucx = channel}; });
    return handle;
  }

  void remove_reader(replica_id reader) override {
    enqueue([this, reader] { readers_.erase(reader); });
  }

  void add_peer(replica_id peer, const pb::MemoryHandle& memory) override {
    enqueue([this, peer, memory] {
      auto& known = peers_[peer] = {.memory = memory};
      if (!known.ways.ParseFromString(memory.ucx_worker()))
        known.ways.Clear();
      std::vector<std::span<std::byte>> ranges;
      for (const auto& range : known.ways.ranges())
        ranges.emplace_back(reinterpret_cast<std::byte*>(range.address()), range.bytes());
      known.ranges = memory_ranges{std::move(ranges)};
    });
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
      if (const auto found = peers_.find(peer); found != peers_.end() && found->second.channel.ucx)
        found->second.channel.use().disconnect();  // The channel stays, to take the answers that the peer has queued.
    });
  }

private:
  struct watched_channel {
    std::shared_ptr<ucx_channel> ucx;
    bool asleep = false;

    ucx_channel& use() {
      asleep = false;
      return *ucx;
    }
  };

  struct known_peer {
    pb::MemoryHandle memory;
    pb::SourceAddress ways;
    memory_ranges ranges;
    watched_channel channel;  // Opened by the first read.
  };

  void enqueue(std::function<void()> task) {
    const std::lock_guard lock{mutex_};
    tasks_.push_back(std::move(task));
    ::eventfd_write(bell_.get(), 1);
  }

  std::vector<std::function<void()>> take_tasks() {
    const std::lock_guard lock{mutex_};
    return std::exchange(tasks_, {});
  }

  void run() {
    while (running_) {
      if (!advance_channels())
        continue;
      eventfd_t rings = 0;
      ::eventfd_read(bell_.get(), &rings);
      for (const auto& task : take_tasks())
        task();
    }
    peers_.clear();
    readers_.clear();
  }

  /// Gives a turn to each channel that has work, and sleeps if none has more. True if tasks are waiting.
  bool advance_channels() {
    std::vector<watched_channel*> channels;
    for (auto& [id, channel] : readers_)
      channels.push_back(&channel);
    for (auto& [id, peer] : peers_)
      if (peer.channel.ucx)
        channels.push_back(&peer.channel);

    std::vector<pollfd> events;
    bool busy = false;
    for (auto* channel : channels) {
      channel->asleep = channel->asleep || channel->ucx->advance();
      busy = busy || !channel->asleep;
      events.push_back({.fd = channel->asleep ? channel->ucx->events() : -1, .events = POLLIN});
    }
    events.push_back({.fd = bell_.get(), .events = POLLIN});
    if (busy)
      std::this_thread::yield();  // The peer that we wait for may need this core.
    ::poll(events.data(), events.size(), busy ? 0 : -1);
    for (std::size_t i = 0; i < channels.size(); ++i)
      if (events[i].revents != 0)
        channels[i]->asleep = false;
    return events.back().revents != 0;
  }

  /// Calls `done`, now or later, unless it returns an error.
  absl::Status start_read(replica_id id, std::span<const bulk_copy> copies, const completion& done) {
    const auto found = peers_.find(id);
    if (found == peers_.end())
      return absl::UnavailableError("the peer has left");
    auto& peer = found->second;
    const auto fits = [&](const bulk_copy& copy) {
      return peer.ranges.find(copy.from, copy.bytes) && memory_.find(copy.to, copy.bytes);
    };
    if (!std::ranges::all_of(copies, fits))
      return absl::OutOfRangeError("a copy lies outside the registered memory, or across two ranges");
    if (local_regions::instance().read(peer.memory.region(), copies, memory_)) {
      done(absl::OkStatus());
      return absl::OkStatus();
    }
    if (!peer.channel.ucx) {
      DYNAMO_ASSIGN_OR_RETURN(peer.channel.ucx, ucx_->open_channel());
    }
    return peer.channel.use().read(peer.memory, peer.ways, copies, done);
  }

  memory_ranges memory_;
  std::uint64_t region_ = random_id();
  std::unique_ptr<ucx_context> ucx_;
  unique_fd bell_;
  std::mutex mutex_;
  std::vector<std::function<void()>> tasks_;
  // These three belong to the thread.
  absl::flat_hash_map<replica_id, watched_channel> readers_;
  absl::flat_hash_map<replica_id, known_peer> peers_;
  bool running_ = true;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<bulk_transport>> make_bulk_transport(std::vector<std::span<std::byte>> ranges,
                                                                    const std::string& host) {
  DYNAMO_ASSERT(!ranges.empty());
  memory_ranges memory{std::move(ranges)};
  DYNAMO_ASSIGN_OR_RETURN(auto ucx, ucx_context::create(memory, host));
  unique_fd bell{::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  if (!bell)
    return system_error("cannot make an event descriptor", errno);
  return std::make_unique<threaded_transport>(std::move(memory), std::move(ucx), std::move(bell));
}

}  // namespace dynamo
