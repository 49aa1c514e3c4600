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
#include "transport/direct.hpp"
#include "transport/ucx.hpp"
#include "transport/ucx_settings.hpp"

namespace dynamo {
namespace {

/// A channel, and whether it is waiting for an event.
struct watched_channel {
  std::shared_ptr<ucx_channel> ucx;
  bool asleep = false;

  ucx_channel& use() {
    asleep = false;
    return *ucx;
  }
};

/// A peer that we read from. The first read chooses the path, and until then nothing is open.
class source {
public:
  source(replica_id id, pb::MemoryHandle handle, const memory_ranges& ours, const ucx_context& ucx, bool cross_memory)
      : id_{id}, handle_{std::move(handle)}, ours_{ours}, ucx_{ucx}, cross_memory_{cross_memory} {
    if (!ways_.ParseFromString(handle_.ucx_worker()))
      ways_.Clear();
    std::vector<std::span<std::byte>> ranges;
    for (const auto& range : ways_.ranges())
      ranges.emplace_back(foreign_pointer(range.address()), range.bytes());
    theirs_ = memory_ranges{std::move(ranges)};
  }

  /// Calls `done`, now or later, unless it returns an error.
  absl::Status read(const std::vector<bulk_copy>& copies, const bulk_transport::completion& done) {
    if (theirs_.list().empty())
      return invalid("the peer's memory handle is malformed");
    const auto fits = [&](const bulk_copy& copy) {
      return theirs_.find(copy.from, copy.bytes) && ours_.find(copy.to, copy.bytes);
    };
    if (!std::ranges::all_of(copies, fits))
      return absl::OutOfRangeError("a copy lies outside the registered memory, or across two ranges");
    if (!direct_ && obstacle_.ok())
      obstacle_ = open_direct();
    if (direct_) {
      direct_->read(copies, done);
      return absl::OkStatus();
    }
    if (!channel_.ucx) {
      DYNAMO_ASSIGN_OR_RETURN(channel_.ucx, ucx_.open_channel());
    }
    DYNAMO_RETURN_IF_ERROR(channel_.use().read(handle_, ways_, copies, done));
    if (!std::exchange(has_logged_lane_, true))
      spdlog::info("reading from worker {} over UCX ({}), since {}", id_, channel_.ucx->lane(), message_of(obstacle_));
    return absl::OkStatus();
  }

  void abort_reads() {
    if (direct_)
      direct_->abort();
    if (channel_.ucx)
      channel_.use().disconnect();  // The channel stays, to take the answers that the peer has queued.
  }

  /// Gives direct reads a turn. True if they want another.
  bool advance_direct() {
    if (!direct_ || !direct_->busy())
      return false;
    if (const auto status = direct_->advance(); absl::IsPermissionDenied(status)) {
      obstacle_ = status;
      direct_.reset();
    }
    return direct_ && direct_->busy();
  }

  watched_channel& channel() { return channel_; }

private:
  absl::Status open_direct() {
    auto direct = std::make_unique<direct_reader>(handle_, ways_, theirs_, ours_);
    if (!direct->in_this_process() && !cross_memory_)
      return absl::FailedPreconditionError("UCX_TLS leaves out cma");
    DYNAMO_RETURN_IF_ERROR(direct->probe());
    spdlog::info("reading from worker {} with {}", id_, direct->in_this_process() ? "memcpy" : "process_vm_readv");
    direct_ = std::move(direct);
    return absl::OkStatus();
  }

  replica_id id_;
  pb::MemoryHandle handle_;
  pb::SourceAddress ways_;
  memory_ranges theirs_;
  const memory_ranges& ours_;
  const ucx_context& ucx_;
  bool cross_memory_;
  std::unique_ptr<direct_reader> direct_;
  absl::Status obstacle_;  // To direct reads.
  watched_channel channel_;
  bool has_logged_lane_ = false;
};

class threaded_transport final : public bulk_transport {
public:
  threaded_transport(memory_ranges memory, std::unique_ptr<ucx_context> ucx, unique_fd bell)
      : memory_{std::move(memory)}, ucx_{std::move(ucx)}, bell_{std::move(bell)}, thread_{[this] { run(); }} {}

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
    enqueue(
        [this, peer, memory] { peers_[peer] = std::make_unique<source>(peer, memory, memory_, *ucx_, cross_memory_); });
  }

  void remove_peer(replica_id peer) override {
    enqueue([this, peer] { peers_.erase(peer); });
  }

  void read(replica_id peer, std::vector<bulk_copy> copies, completion done) override {
    enqueue([this, peer, copies = std::move(copies), done = std::move(done)] {
      const auto found = peers_.find(peer);
      auto status =
          found == peers_.end() ? absl::UnavailableError("the peer has left") : found->second->read(copies, done);
      if (!status.ok())
        done(std::move(status));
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

  memory_ranges memory_;
  bool cross_memory_ = allows_cross_memory(std::getenv("UCX_TLS"));
  std::unique_ptr<ucx_context> ucx_;
  unique_fd bell_;
  std::mutex mutex_;
  std::vector<std::function<void()>> tasks_;
  // These three belong to the thread.
  absl::flat_hash_map<replica_id, known_reader> readers_;
  absl::flat_hash_map<replica_id, std::unique_ptr<source>> peers_;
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
