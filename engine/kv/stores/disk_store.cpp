#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <deque>
#include <limits>
#include <mutex>

#include "base/task_thread.hpp"
#include "base/units.hpp"
#include "engine/kv/stores/block_format.hpp"
#include "engine/kv/stores/replica_folder.hpp"
#include "engine/kv/stores/stores.hpp"

namespace dynamo {
namespace {

/// File systems give out room in units of about this size.
constexpr std::size_t allocation_bytes = 4096;

/// How many files of a batch the disk is asked for ahead of their turn.
constexpr std::size_t read_ahead_files = 8;

/// Calls `readv` or `writev` until the parts or the file end. Returns the bytes moved, or -1 with errno set.
template <class Call>
ssize_t move_all(const Call& call, int file, std::span<iovec> parts) {
  ssize_t total = 0;
  while (!parts.empty()) {
    const auto count = call(file, parts.data(), static_cast<int>(parts.size()));
    if (count < 0 && errno == EINTR)
      continue;
    if (count <= 0)
      return count < 0 ? count : total;
    total += count;
    auto rest = static_cast<std::size_t>(count);
    for (; !parts.empty() && rest >= parts.front().iov_len; parts = parts.subspan(1))
      rest -= parts.front().iov_len;
    if (!parts.empty())
      parts.front() = {static_cast<std::byte*>(parts.front().iov_base) + rest, parts.front().iov_len - rest};
  }
  return total;
}

/// Dates the files of one batch. The first is the newest, as a chain is worth nothing without its start.
class use_stamper {
public:
  void stamp(int file) {
    const auto seconds = std::chrono::floor<std::chrono::seconds>(time_);
    const std::array<timespec, 2> times{
        {{.tv_nsec = UTIME_OMIT}, {.tv_sec = seconds.count(), .tv_nsec = (time_ - seconds).count()}}};
    ::futimens(file, times.data());
    --time_;
  }

private:
  std::chrono::nanoseconds time_ = std::chrono::system_clock::now().time_since_epoch();
};

class disk_medium final : public block_medium {
public:
  /// `excess` are blocks in the folder that the cap has no room for.
  disk_medium(block_format format, replica_folder::request wanted, replica_folder folder,
              const std::vector<block_hash>& excess)
      : format_{std::move(format)},
        wanted_{std::move(wanted)},
        folder_{std::make_shared<const replica_folder>(std::move(folder))} {
    erase(excess);
    // Deleting takes seconds in a large folder. Here it holds up only the first write.
    writer_.post([this] {
      survive_file_size_limit();
      current_folder()->tidy(stop_.get_token());
    });
  }
  disk_medium(const disk_medium&) = delete;
  disk_medium& operator=(const disk_medium&) = delete;
  ~disk_medium() override { stop_.request_stop(); }

  void read(batch blocks, completion done) override {
    reader_.post([this, blocks = std::move(blocks), done = std::move(done)] { finish(done, read_all(blocks)); });
  }

  void write(batch blocks, completion done) override {
    writer_.post([this, blocks = std::move(blocks), done = std::move(done)] { finish(done, write_all(blocks)); });
  }

  void erase(const std::vector<block_hash>& blocks) override {
    writer_.post([this, blocks] {
      const auto folder = current_folder();
      for (std::size_t i = 0; i < blocks.size() && !stop_.stop_requested(); ++i)
        ::unlinkat(folder->blocks(), block_name(blocks[i]).c_str(), 0);
    });
  }

private:
  /// Makes a write beyond `ulimit -f` an error on this thread, and not the end of the process.
  static void survive_file_size_limit() {
    sigset_t signals;
    ::sigemptyset(&signals);
    ::sigaddset(&signals, SIGXFSZ);
    ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  }

  static std::string path_of(const replica_folder& folder, const block_descriptor& block) {
    return folder.blocks_path() / block_name(block.hash);
  }

  static absl::StatusOr<unique_fd> start_reading(const replica_folder& folder, const block_descriptor& block) {
    unique_fd file{::openat(folder.blocks(), block_name(block.hash).c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)};
    if (const int error = errno; !file)
      return system_error("cannot read " + path_of(folder, block), error);
    ::posix_fadvise(file.get(), 0, 0, POSIX_FADV_WILLNEED);
    return file;
  }

  std::shared_ptr<const replica_folder> current_folder() const {
    const std::scoped_lock lock{mutex_};
    return folder_;
  }

  void replace_folder(replica_folder folder) {
    const std::scoped_lock lock{mutex_};
    folder_ = std::make_shared<const replica_folder>(std::move(folder));
  }

  void finish(const completion& done, transfer_result result) const {
    if (!stop_.stop_requested())
      done(std::move(result));
    current_folder()->mark_used();
  }

  transfer_result read_all(const batch& blocks) const {
    const auto folder = current_folder();
    use_stamper stamper;
    std::deque<absl::StatusOr<unique_fd>> files;
    auto unopened = blocks.begin();
    transfer_result result;
    for (const auto& block : blocks) {
      while (unopened != blocks.end() && files.size() < read_ahead_files)
        files.push_back(start_reading(*folder, *unopened++));
      const auto file = std::move(files.front());
      files.pop_front();
      result.status = file.ok() ? read_block(*folder, file->get(), block) : file.status();
      if (!result.status.ok() || stop_.stop_requested())
        break;
      stamper.stamp(file->get());
      ++result.blocks;
    }
    return result;
  }

  absl::Status read_block(const replica_folder& folder, int file, const block_descriptor& block) const {
    const auto path = path_of(folder, block);
    const auto bytes = format_.bytes_of(block);
    block_header header{};
    std::byte beyond{};
    std::array<iovec, 3> parts{{{header.data(), header.size()}, {bytes.data(), bytes.size()}, {&beyond, 1}}};
    const auto size = move_all(::readv, file, parts);
    const int error = errno;
    auto status = size < 0 ? system_error("cannot read " + path, error)
                           : format_.check(block, header, static_cast<std::size_t>(size), path);
    if (!status.ok())
      ::unlinkat(folder.blocks(), block_name(block.hash).c_str(), 0);
    return status;
  }

  transfer_result write_all(const batch& blocks) {
    use_stamper stamper;
    transfer_result result;
    for (const auto& block : blocks) {
      result.status = write_block(block, stamper);
      if (absl::IsNotFound(result.status))
        result.status = write_in_new_folder(block, stamper);
      if (!result.status.ok() || stop_.stop_requested())
        break;
      ++result.blocks;
    }
    return result;
  }

  absl::Status write_block(const block_descriptor& block, use_stamper& stamper) const {
    const auto folder = current_folder();
    if (folder->blocks() < 0)
      return absl::NotFoundError("there is no folder yet");
    const auto bytes = format_.bytes_of(block);
    auto header = format_.header_of(block);
    std::array<iovec, 2> parts{{{header.data(), header.size()}, {bytes.data(), bytes.size()}}};
    const auto name = block_name(block.hash);
    const int at = folder->blocks();
    unique_fd file{::openat(at, unfinished_block_name, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600)};
    if (file && move_all(::writev, file.get(), parts) == static_cast<ssize_t>(format_.stored_bytes())) {
      stamper.stamp(file.get());
      // A network file system may report a full disk only on closing.
      if (::close(file.release()) == 0 && ::renameat(at, unfinished_block_name, at, name.c_str()) == 0)
        return absl::OkStatus();
    }
    const int error = errno;
    ::unlinkat(at, unfinished_block_name, 0);
    return system_error("cannot write " + path_of(*folder, block), error);
  }

  /// For when somebody has deleted the folder, or there was no room for one.
  absl::Status write_in_new_folder(const block_descriptor& block, use_stamper& stamper) {
    auto made = replica_folder::make(wanted_);
    auto status = made.status();
    if (made.ok()) {
      replace_folder(*std::move(made));
      status = write_block(block, stamper);
    }
    return absl::IsNotFound(status) ? absl::UnavailableError(status.message()) : status;
  }

  const block_format format_;
  const replica_folder::request wanted_;
  mutable std::mutex mutex_;  // For the pointer below.
  std::shared_ptr<const replica_folder> folder_;
  std::stop_source stop_;
  task_thread reader_;
  task_thread writer_;
};

}  // namespace

absl::StatusOr<disk_store> open_disk_store(const pb::TierSettings& settings, const std::string& node,
                                           const host_blocks& blocks) {
  block_format format{blocks};
  const auto file_bytes = (format.stored_bytes() + allocation_bytes - 1) / allocation_bytes * allocation_bytes;
  const auto capacity = std::min<std::size_t>(settings.disk_bytes() / file_bytes, std::numeric_limits<int>::max());
  if (capacity == 0)
    return invalid("a disk_cache of {} is too small for one block, which takes {}", format_bytes(settings.disk_bytes()),
                   format_bytes(file_bytes));
  if (settings.disk_dir().empty())
    return invalid("disk_cache needs disk_cache_dir");
  replica_folder::request wanted{settings.disk_dir(), node, format.folder()};
  auto folder = replica_folder::take(wanted);
  // On a full disk the replica starts all the same, and its writes try again.
  if (absl::IsResourceExhausted(folder.status()))
    folder = replica_folder{};
  if (!folder.ok())
    return make_error(absl::StatusCode::kFailedPrecondition, "disk_cache_dir: {}", message_of(folder.status()));
  const auto listed = folder->list();
  const auto kept = listed.end() - static_cast<std::ptrdiff_t>(std::min(capacity, listed.size()));
  return disk_store{.medium = std::make_unique<disk_medium>(std::move(format), std::move(wanted), *std::move(folder),
                                                            std::vector(listed.begin(), kept)),
                    .capacity = static_cast<int>(capacity),
                    .found = {kept, listed.end()}};
}

}  // namespace dynamo
