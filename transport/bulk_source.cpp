#include "transport/bulk_source.hpp"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <iterator>
#include <utility>

namespace dynamo {
namespace {

std::string name_of_peer(replica_id id) {
  const auto rank = static_cast<int>(id >> rank_shift);
  return rank == 0 ? fmt::format("worker {}", id) : fmt::format("rank {} of worker {}", rank, id - rank_id(0, rank));
}

}  // namespace

bulk_source::bulk_source(replica_id id, pb::MemoryHandle handle, const memory_ranges& ours, const ucx_context& ucx,
                         bool cross_memory)
    : name_{name_of_peer(id)}, handle_{std::move(handle)}, ours_{ours}, ucx_{ucx}, cross_memory_{cross_memory} {
  if (!ways_.ParseFromString(handle_.ucx_worker()))
    ways_.Clear();
  std::vector<std::span<std::byte>> ranges;
  for (const auto& range : ways_.ranges())
    ranges.emplace_back(foreign_pointer(range.address()), range.bytes());
  theirs_ = memory_ranges{std::move(ranges)};
}

void bulk_source::read(const std::vector<bulk_copy>& copies, const bulk_transport::completion& done) {
  if (theirs_.list().empty())
    return done(invalid("the peer's memory handle is malformed"));
  const auto fits = [&](const bulk_copy& copy) {
    return theirs_.find(copy.from, copy.bytes) && ours_.find(copy.to, copy.bytes);
  };
  if (!std::ranges::all_of(copies, fits))
    return done(absl::OutOfRangeError("a copy lies outside the registered memory, or across two ranges"));
  const auto& first = ways_.ranges(0);
  std::vector<bulk_copy> from_device;
  std::vector<bulk_copy> from_host;
  std::ranges::partition_copy(
      copies, std::back_inserter(from_device), std::back_inserter(from_host),
      [&](const bulk_copy& copy) { return !first.on_device().empty() && copy.from < first.bytes(); });
  const auto part_done = from_device.empty() || from_host.empty() ? done : join_completions(2, done);
  const auto start = [&](path& way, const std::vector<bulk_copy>& part) {
    if (auto status = read_by(way, part, part_done); !status.ok())
      part_done(std::move(status));
  };
  if (!from_device.empty())
    start(to_device_, from_device);
  if (!from_host.empty() || from_device.empty())
    start(to_host_, from_host);
}

/// Calls `done` unless it returns an error.
absl::Status bulk_source::read_by(path& way, const std::vector<bulk_copy>& copies,
                                  const bulk_transport::completion& done) {
  const bool is_from_device = &way == &to_device_;
  if (!way.direct && way.obstacle.ok())
    way.obstacle = is_from_device ? open_mapping() : open_direct();
  if (way.direct) {
    way.direct->read(copies, done);
    return absl::OkStatus();
  }
  if (!channel_.ucx) {
    DYNAMO_ASSIGN_OR_RETURN(channel_.ucx, ucx_.open_channel());
  }
  DYNAMO_RETURN_IF_ERROR(channel_.use().read(handle_, ways_, copies, done));
  if (!std::exchange(way.has_logged_lane, true)) {
    const char* manner = channel_.ucx->gets_into_device() ? " on device memory" : " through pinned memory";
    spdlog::info("reading from {} over UCX ({}){}, since {}", name_, channel_.ucx->lane(), is_from_device ? manner : "",
                 message_of(way.obstacle));
  }
  return absl::OkStatus();
}

void bulk_source::abort_reads() {
  for (auto* way : {&to_host_, &to_device_})
    if (way->direct)
      way->direct->abort();
  if (channel_.ucx)
    channel_.use().disconnect();  // The channel stays, to take the answers that the peer has queued.
}

bool bulk_source::advance_direct() {
  bool wants_more = false;
  for (auto* way : {&to_host_, &to_device_}) {
    if (!way->direct || !way->direct->busy())
      continue;
    if (const auto status = way->direct->advance(); absl::IsPermissionDenied(status)) {
      way->obstacle = status;
      way->direct.reset();
    }
    wants_more = wants_more || (way->direct && way->direct->busy());
  }
  return wants_more;
}

absl::Status bulk_source::open_direct() {
  auto direct = std::make_unique<direct_reader>(handle_, ways_, theirs_, ours_);
  if (!direct->in_this_process() && !cross_memory_)
    return absl::FailedPreconditionError("UCX_TLS leaves out cma");
  DYNAMO_RETURN_IF_ERROR(direct->probe());
  spdlog::info("reading from {} with {}", name_, direct->in_this_process() ? "memcpy" : "process_vm_readv");
  to_host_.direct = std::move(direct);
  return absl::OkStatus();
}

absl::Status bulk_source::open_mapping() {
  if (ours_.device() == nullptr)
    return absl::FailedPreconditionError("the reader has no GPU");
  DYNAMO_ASSIGN_OR_RETURN(auto mapping, ours_.device()->map(ways_.ranges(0).on_device()));
  spdlog::info("reading from {} with {}", name_, mapping.path);
  to_device_.direct = std::make_unique<direct_reader>(handle_, ways_, theirs_, ours_, std::move(mapping.memory));
  return absl::OkStatus();
}

}  // namespace dynamo
