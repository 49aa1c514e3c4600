#include "transport/bulk.hpp"

#include <absl/container/flat_hash_map.h>
#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <utility>

#include "base/unique_fd.hpp"
#include "transport/bulk_source.hpp"
#include "transport/ucx_settings.hpp"

namespace dynamo {
namespace {

class threaded_transport final : public bulk_transport {
public:
  threaded_transport(std::unique_ptr<device_link> device, memory_ranges memory, std::unique_ptr<ucx_context> ucx,
                     unique_fd bell)
      : device_{std::move(device)},
        memory_{std::move(memory)},
        ucx_{std::move(ucx)},
        bell_{std::move(bell)},
        thread_{[this] { run(); }} {}

  ~threaded_transport() override {
    enqueue([this] { running_ = false; });
    thread_.join();
  }

  absl::StatusOr<pb::MemoryHandle> add_reader(replica_id reader) override {
    pb::MemoryHandle handle;
    pb::SourceAddress ways;
    for (const auto range : memory_.list()) {
      auto& entry = *ways.add_ranges();
      entry.set_address(reinterpret_cast<std::uintptr_t>(range.data()));
      entry.set_bytes(range.size());
    }
    if (device_)
      ways.mutable_ranges(0)->set_on_device(device_->describe());
    auto grant = std::make_shared<direct_grant>();
    grant->describe(handle, ways);
    // A host that has run out of shared memory segments can still be read directly.
    auto channel = ucx_->open_channel();
    if (channel.ok())
      DYNAMO_RETURN_IF_ERROR((*channel)->describe(handle, ways));
    else
      spdlog::warn("worker {} can read from here only if it needs no UCX: {}", reader, message_of(channel.status()));
    handle.set_ucx_worker(ways.SerializeAsString());
    enqueue([this, reader,
             entry = known_reader{std::move(grant), {.ucx = std::move(channel).value_or(nullptr)}}]() mutable {
      readers_[reader] = std::move(entry);
    });
    return handle;
  }

  void remove_reader(replica_id reader) override {
    enqueue([this, reader] { readers_.erase(reader); });
  }

  void add_peer(replica_id peer, const pb::MemoryHandle& memory) override {
    enqueue([this, peer, memory] {
      peers_[peer] = std::make_unique<bulk_source>(peer, memory, memory_, *ucx_, cross_memory_);
    });
  }

  void remove_peer(replica_id peer) override {
    enqueue([this, peer] { peers_.erase(peer); });
  }

  void read(replica_id peer, std::vector<bulk_copy> copies, completion done) override {
    enqueue([this, peer, copies = std::move(copies), done = std::move(done)] {
      if (const auto found = peers_.find(peer); found != peers_.end())
        found->second->read(copies, done);
      else
        done(absl::UnavailableError("the peer has left"));
    });
  }

  void abort_reads(replica_id peer) override {
    enqueue([this, peer] {
      if (const auto found = peers_.find(peer); found != peers_.end())
        found->second->abort_reads();
    });
  }

private:
  struct known_reader {
    std::shared_ptr<direct_grant> grant;
    watched_channel channel;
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
    if (device_)
      device_->bind().IgnoreError();  // Its first copy would fail in the same way.
    while (running_) {
      bool copying = false;
      for (const auto& [id, peer] : peers_)
        copying = peer->advance_direct() || copying;
      if (!advance_channels(/*may_sleep=*/!copying))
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
  bool advance_channels(bool may_sleep) {
    std::vector<watched_channel*> channels;
    for (auto& [id, reader] : readers_)
      if (reader.channel.ucx)
        channels.push_back(&reader.channel);
    for (const auto& [id, peer] : peers_)
      if (peer->channel().ucx)
        channels.push_back(&peer->channel());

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
    ::poll(events.data(), events.size(), may_sleep && !busy ? -1 : 0);
    for (std::size_t i = 0; i < channels.size(); ++i)
      if (events[i].revents != 0)
        channels[i]->asleep = false;
    return events.back().revents != 0;
  }

  std::unique_ptr<device_link> device_;
  memory_ranges memory_;
  bool cross_memory_ = allows_cross_memory(std::getenv("UCX_TLS"));
  std::unique_ptr<ucx_context> ucx_;
  unique_fd bell_;
  std::mutex mutex_;
  std::vector<std::function<void()>> tasks_;
  // These three belong to the thread.
  absl::flat_hash_map<replica_id, known_reader> readers_;
  absl::flat_hash_map<replica_id, std::unique_ptr<bulk_source>> peers_;
  bool running_ = true;
  std::thread thread_;
};

}  // namespace

std::function<void(absl::Status)> join_completions(std::size_t parts, std::function<void(absl::Status)> done) {
  struct tally {
    std::mutex mutex;
    std::size_t left = 0;
    absl::Status status;
  };
  auto all = std::make_shared<tally>();
  all->left = parts;
  return [all, done = std::move(done)](const absl::Status& status) {
    std::unique_lock lock{all->mutex};
    all->status.Update(status);
    if (--all->left > 0)
      return;
    lock.unlock();
    done(all->status);
  };
}

absl::StatusOr<std::unique_ptr<bulk_transport>> make_bulk_transport(std::vector<std::span<std::byte>> ranges,
                                                                    const std::string& host,
                                                                    std::unique_ptr<device_link> device) {
  DYNAMO_ASSERT(!ranges.empty());
  if (device)
    DYNAMO_RETURN_IF_ERROR(device->bind());
  memory_ranges memory{std::move(ranges), device.get()};
  DYNAMO_ASSIGN_OR_RETURN(auto ucx, ucx_context::create(memory, host));
  unique_fd bell{::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)};
  if (!bell)
    return system_error("cannot make an event descriptor", errno);
  return std::make_unique<threaded_transport>(std::move(device), std::move(memory), std::move(ucx), std::move(bell));
}

}  // namespace dynamo
