// A process id may come to name another process, and a source may free its memory while it is being read. So the source
// keeps a seal, a random word that it wipes first, and every system call reads the seal after its other bytes. One call
// sees one address space, so a seal that is whole vouches for them all.

#include "transport/direct.hpp"

#include <absl/container/flat_hash_map.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <climits>
#include <cstring>
#include <fstream>
#include <map>
#include <mutex>
#include <string>
#include <utility>

namespace dynamo {

struct direct_seal {
  std::atomic<std::uint64_t> word;
  std::mutex copying;  ///< Held by a reader in this process.
};

namespace {

constexpr std::size_t bytes_in_a_turn = staged_copies::usual_bytes;
constexpr std::size_t mapped_bytes_in_a_turn = 32 << 20;
constexpr std::size_t copies_in_a_turn = IOV_MAX - 1;  // A system call takes one more, for the seal.

/// The seals of this process, by region.
class local_seals {
public:
  static local_seals& instance() {
    static auto* seals = new local_seals;  // Never destroyed: a static server may outlive it.
    return *seals;
  }

  void add(std::uint64_t region, std::shared_ptr<direct_seal> seal) {
    const std::lock_guard lock{mutex_};
    seals_[region] = std::move(seal);
  }

  void remove(std::uint64_t region) {
    const std::lock_guard lock{mutex_};
    seals_.erase(region);
  }

  std::shared_ptr<direct_seal> find(std::uint64_t region) {
    const std::lock_guard lock{mutex_};
    const auto found = seals_.find(region);
    return found == seals_.end() ? nullptr : found->second;
  }

private:
  std::mutex mutex_;
  absl::flat_hash_map<std::uint64_t, std::shared_ptr<direct_seal>> seals_;
};

/// Not the region's own number, a copy of which could come to lie where a seal was.
std::uint64_t word_of(std::uint64_t region) {
  return ~region;
}

/// The same for all processes that number processes alike: those of one boot and one pid namespace. Empty if unknown.
std::string pid_scope() {
  std::string boot;
  struct stat file{};
  if (!std::getline(std::ifstream{"/proc/sys/kernel/random/boot_id"}, boot) || ::stat("/proc/self/ns/pid", &file) != 0)
    return "";
  return fmt::format("{}/{}", boot, file.st_ino);
}

/// Yama, a seccomp filter or a different user may each forbid the call.
absl::Status refusal(int error_number) {
  const auto error = system_error("the kernel refuses process_vm_readv", error_number);
  return error_number == ENOMEM ? error : absl::PermissionDeniedError(error.message());
}

absl::Status withdrawn() {
  return absl::UnavailableError("the peer has ended, or has withdrawn its memory");
}

}  // namespace

direct_grant::direct_grant() : seal_{std::make_shared<direct_seal>()} {
  seal_->word = word_of(region_);
  local_seals::instance().add(region_, seal_);
}

direct_grant::~direct_grant() {
  seal_->word = 0;
  local_seals::instance().remove(region_);
  const std::lock_guard wait{seal_->copying};
}

void direct_grant::describe(pb::MemoryHandle& handle, pb::SourceAddress& ways) const {
  handle.set_region(region_);
  auto& process = *ways.mutable_process();
  process.set_pid(::getpid());
  process.set_pid_scope(pid_scope());
  process.set_seal_address(reinterpret_cast<std::uintptr_t>(&seal_->word));
}

direct_reader::direct_reader(const pb::MemoryHandle& source, const pb::SourceAddress& ways, memory_ranges theirs,
                             memory_ranges ours, std::shared_ptr<std::byte> mapped)
    : region_{source.region()},
      process_{ways.process()},
      local_seal_{local_seals::instance().find(region_)},
      theirs_{std::move(theirs)},
      ours_{std::move(ours)},
      mapped_{std::move(mapped)} {
  can_see_seal_ = mapped_ && !in_this_process() && probe().ok();
}

bool direct_reader::shares_pids() const {
  return !process_.pid_scope().empty() && process_.pid_scope() == pid_scope();
}

absl::Status direct_reader::probe() const {
  if (in_this_process())
    return absl::OkStatus();
  if (!shares_pids())
    return absl::FailedPreconditionError("the peer is on another host, or in another pid namespace");
  return copy_across({});
}

void direct_reader::read(std::vector<bulk_copy> copies, bulk_transport::completion done) {
  reads_.push_back({.copies = std::move(copies), .done = std::move(done)});
}

absl::Status direct_reader::advance() {
  auto& read = reads_.front();
  std::vector<bulk_copy> turn;
  for (auto room = mapped_ ? mapped_bytes_in_a_turn : bytes_in_a_turn;
       room > 0 && (mapped_ || turn.size() < copies_in_a_turn) && read.next < read.copies.size();) {
    auto& rest = read.copies[read.next];
    const auto bytes = std::min(rest.bytes, room);
    turn.push_back({.from = rest.from, .to = rest.to, .bytes = bytes});
    rest = {.from = rest.from + bytes, .to = rest.to + bytes, .bytes = rest.bytes - bytes};
    room -= bytes;
    if (rest.bytes == 0)
      ++read.next;
  }
  auto status = copy_turn(turn);
  if (!status.ok() || read.next == read.copies.size())
    finish_first(status);
  return status;
}

void direct_reader::abort() {
  while (busy())
    finish_first(absl::CancelledError("the read from the peer was given up"));
}

absl::Status direct_reader::copy_turn(std::span<const bulk_copy> copies) {
  if (in_this_process()) {
    const std::lock_guard lock{local_seal_->copying};
    return local_seal_->word == word_of(region_) ? copy_addressable(copies) : withdrawn();
  }
  if (mapped_) {
    // A mapping outlives its source, so the worst that comes of a source's end is stale bytes. Where the seal is out
    // of sight, they are caught when the source fails to confirm the transfer.
    DYNAMO_RETURN_IF_ERROR(copy_addressable(copies));
    return can_see_seal_ ? copy_across({}) : absl::OkStatus();
  }
  // The seal alone comes first, so that a stranger with the source's id has no more than that word read.
  DYNAMO_RETURN_IF_ERROR(copy_across({}));
  std::vector<device_copy> pieces;
  for (const auto& [from, to, bytes] : copies) {
    std::byte* target = ours_.at(to, bytes).data();
    pieces.push_back(
        {theirs_.at(from, bytes).data(), ours_.is_on_device(to) ? staged_.add_upload(target, bytes) : target, bytes});
  }
  auto status = copy_across(pieces);
  status.Update(staged_.upload(ours_.device()));
  return status;
}

absl::Status direct_reader::copy_addressable(std::span<const bulk_copy> copies) const {
  using direction = device_link::direction;
  std::map<direction, std::vector<device_copy>> by_device;
  for (const auto& [from, to, bytes] : copies) {
    const device_copy copy{mapped_ ? mapped_.get() + from : theirs_.at(from, bytes).data(), ours_.at(to, bytes).data(),
                           bytes};
    if (ours_.is_on_device(to))
      by_device[mapped_ ? direction::on_devices : direction::to_device].push_back(copy);
    else if (mapped_)
      by_device[direction::to_host].push_back(copy);
    else if (bytes > 0)
      std::memcpy(copy.to, copy.from, bytes);
  }
  for (const auto& [way, some] : by_device)
    DYNAMO_RETURN_IF_ERROR(ours_.device()->copy(way, some));
  return absl::OkStatus();
}

absl::Status direct_reader::copy_across(std::span<const device_copy> copies) const {
  std::vector<iovec> sources;
  std::vector<iovec> targets;
  std::uint64_t word = 0;
  for (const auto& [from, to, bytes] : copies) {
    sources.push_back({const_cast<std::byte*>(from), bytes});
    targets.push_back({to, bytes});
  }
  sources.push_back({foreign_pointer(process_.seal_address()), sizeof word});
  targets.push_back({&word, sizeof word});
  // A call that stops short leaves `word` unwritten.
  const auto count =
      ::process_vm_readv(process_.pid(), targets.data(), targets.size(), sources.data(), sources.size(), 0);
  if (count < 0 && errno != ESRCH && errno != EFAULT)
    return refusal(errno);
  if (word == word_of(region_))
    return absl::OkStatus();
  // With the seal still there, the fault lay among the other bytes.
  return !copies.empty() && copy_across({}).ok()
             ? absl::DataLossError("a page cannot be copied: a mapped file may have shrunk, or its disk be full")
             : withdrawn();
}

void direct_reader::finish_first(const absl::Status& status) {
  const auto done = std::move(reads_.front().done);
  reads_.pop_front();
  done(status);
}

}  // namespace dynamo
