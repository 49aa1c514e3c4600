#include "base/snapshot.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <ctime>
#include <mutex>
#include <set>
#include <thread>

#include "base/checksum.hpp"
#include "base/log.hpp"
#include "base/snapshot_file.hpp"
#include "base/unique_fd.hpp"

namespace dynamo {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view published_extension = ".snapshot";
constexpr std::string_view draft_extension = ".draft";
constexpr std::size_t name_digits = 16;
constexpr std::time_t day_s = 24 * 3600;
constexpr std::time_t unused_lifetime_s = 30 * day_s;
constexpr std::chrono::milliseconds lock_poll_period{2};

/// As statfs(2) names them.
constexpr auto network_file_systems = std::to_array<std::uint32_t>({
    0x00006969,  // NFS
    0x0000517b,  // SMB
    0xff534d42,  // CIFS
    0xfe534d42,  // SMB2
    0x65735546,  // FUSE, which covers virtiofs, GlusterFS, SSHFS and mounted buckets
    0x0bd00bd0,  // Lustre
    0x00c36400,  // Ceph
    0x01021997,  // 9P
    0x5346414f,  // OpenAFS
    0x6b414653,  // The kernel's AFS
    0x73757245,  // Coda
    0x47504653,  // GPFS
    0x19830326,  // BeeGFS
    0xaad7aaea,  // PanFS
    0x01161970,  // GFS2
    0x7461636f,  // OCFS2
});

/// There a file that another host removes or replaces is taken from under its mappings, which then raise SIGBUS.
/// A folder that is yet to be made is judged by the nearest one above it.
bool is_on_network(const fs::path& folder) {
  std::error_code ignored;
  struct statfs facts{};
  for (auto path = fs::absolute(folder, ignored); ::statfs(path.c_str(), &facts) != 0; path = path.parent_path())
    if (!path.has_relative_path())
      return false;
  return std::ranges::count(network_file_systems, static_cast<std::uint32_t>(facts.f_type)) != 0;
}

/// Once for each folder, however many kinds and threads use it.
void report_network(const fs::path& folder) {
  static std::mutex mutex;
  static auto* reported = new std::set<fs::path>;  // Never destroyed: a thread that builds may outlive main.
  const std::lock_guard lock{mutex};
  if (reported->insert(folder).second)
    log_event(spdlog::level::warn,
              "snapshots are kept in memory, since their folder is on a network file system; set snapshot_dir to a "
              "local folder",
              {{"folder", folder.native()}});
}

struct own_file {
  unique_fd descriptor;
  struct stat facts{};
};

/// A checksum finds accidents only, so what another user may have put there is not trusted.
absl::StatusOr<own_file> open_own(const fs::path& path, int flags) {
  own_file file{unique_fd{::open(path.c_str(), flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600)}};
  if (!file.descriptor || ::fstat(file.descriptor.get(), &file.facts) != 0)
    return system_error("cannot open it", errno == ENOTDIR ? ENOENT : errno);
  if (!S_ISREG(file.facts.st_mode) || file.facts.st_uid != ::geteuid())
    return make_error(absl::StatusCode::kPermissionDenied, "it is not a plain file of this user's");
  return file;
}

/// Zero if there is no such file.
ino_t inode_of(const fs::path& path) {
  struct stat facts{};
  return ::lstat(path.c_str(), &facts) == 0 ? facts.st_ino : 0;
}

/// The right to build one name: a lock on the file that becomes the snapshot. Since the name of that file is fixed, a
/// builder that is killed leaves one at most, which the next takes over.
class build_lock {
public:
  /// Gives nothing while somebody else has it.
  static absl::StatusOr<std::unique_ptr<build_lock>> try_take(const fs::path& path) {
    DYNAMO_ASSIGN_OR_RETURN(auto file, open_own(path, O_RDWR | O_CREAT));
    if (::flock(file.descriptor.get(), LOCK_EX | LOCK_NB) != 0) {
      if (errno != EWOULDBLOCK)
        return system_error("cannot lock it", errno);
      return nullptr;
    }
    if (inode_of(path) != file.facts.st_ino)  // The last holder has published or removed it since it was opened.
      return nullptr;
    return std::make_unique<build_lock>(std::move(file.descriptor), path);
  }

  build_lock(unique_fd file, fs::path path) : file_{std::move(file)}, path_{std::move(path)} {}
  build_lock(const build_lock&) = delete;
  build_lock& operator=(const build_lock&) = delete;

  ~build_lock() {
    if (!path_.empty())
      ::unlink(path_.c_str());
    ::flock(file_.get(), LOCK_UN);  // Closing is not enough while the file is mapped.
  }

  int file() const { return file_.get(); }

  /// Without fsync: if the power fails first, the checksum tells.
  absl::Status publish_as(const fs::path& published) {
    if (::rename(path_.c_str(), published.c_str()) != 0)
      return system_error("cannot rename it", errno);
    path_.clear();
    return absl::OkStatus();
  }

private:
  unique_fd file_;
  fs::path path_;
};

absl::Status make_private_folder(const fs::path& folder) {
  std::error_code error;
  if (fs::create_directories(folder, error))
    fs::permissions(folder, fs::perms::owner_all, error);
  return error ? system_error("cannot make its folder", error.value()) : absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<build_lock>> wait_for_lock(fs::path file, const std::function<bool()>& gives_up) {
  DYNAMO_RETURN_IF_ERROR(make_private_folder(file.parent_path()));
  file.replace_extension(draft_extension);
  while (true) {
    DYNAMO_ASSIGN_OR_RETURN(auto lock, build_lock::try_take(file));
    if (lock)
      return lock;
    if (gives_up && gives_up())
      return make_error(absl::StatusCode::kAborted, "another builder has not finished it");
    std::this_thread::sleep_for(lock_poll_period);
  }
}

void report(spdlog::level::level_enum level, std::string_view message, const fs::path& file, const absl::Status& why) {
  log_event(level, message, {{"file", file.native()}, {"reason", message_of(why)}});
}

void report_unsaved(const fs::path& file, const absl::Status& why) {
  report(spdlog::level::warn, "the snapshot is not saved", file, why);
}

class draft final : public snapshot_draft {
public:
  /// Without a lock it stays in memory.
  draft(const snapshot_id& id, fs::path file, std::unique_ptr<build_lock> lock)
      : id_{id}, file_{std::move(file)}, lock_{std::move(lock)} {}

  absl::StatusOr<std::span<std::byte>> reserve(std::string_view manifest, std::size_t payload_bytes) override {
    image_ = absl::UnknownError("");
    if (lock_) {
      ::unlink(file_.c_str());  // A stale one may hold the space that is needed.
      image_ = snapshot_image::in_file(lock_->file(), id_, manifest, payload_bytes);
      if (image_.ok())
        return image_->payload();
      report_unsaved(file_, image_.status());
      lock_.reset();
    }
    image_ = snapshot_image::in_memory(id_, manifest, payload_bytes);
    DYNAMO_RETURN_IF_ERROR(image_.status());
    return image_->payload();
  }

  absl::StatusOr<snapshot> fill_and_publish(snapshot_store::builder build) {
    DYNAMO_RETURN_IF_ERROR(build(*this));
    DYNAMO_ASSERT(image_.ok());
    auto built = std::move(*image_).seal();
    if (!lock_)
      return built;
    if (const auto status = lock_->publish_as(file_); status.ok())
      built.file = file_;
    else
      report_unsaved(file_, status);
    return built;
  }

private:
  const snapshot_id& id_;
  fs::path file_;
  std::unique_ptr<build_lock> lock_;
  absl::StatusOr<snapshot_image> image_;
};

/// The folder may hold a user's files too.
bool is_named_by_store(const fs::path& file) {
  const auto stem = file.stem().native();
  const auto dash = stem.find_last_not_of("0123456789abcdef");
  return dash != std::string::npos && stem[dash] == '-' && stem.size() == dash + 1 + name_digits;
}

fs::path path_in(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : "";
}

}  // namespace

snapshot_store::snapshot_store(bool enabled, fs::path folder) {
  if (enabled)
    folder_ = folder.empty() ? default_snapshot_folder() : std::move(folder);
}

fs::path snapshot_store::file_of(const snapshot_id& id) const {
  const auto name = checksum(std::as_bytes(std::span{id.name}));
  return folder_ / fmt::format("{}-{:0{}x}{}", id.kind, name, name_digits, published_extension);
}

absl::StatusOr<snapshot> snapshot_store::open(const snapshot_id& id) const {
  if (folder_.empty())
    return make_error(absl::StatusCode::kNotFound, "snapshots are turned off");
  if (is_on_network(folder_))
    return make_error(absl::StatusCode::kNotFound, "no snapshots are kept on a network file system");
  const auto path = file_of(id);
  DYNAMO_ASSIGN_OR_RETURN(const auto file, open_own(path, O_RDONLY));
  DYNAMO_ASSIGN_OR_RETURN(auto found, read_snapshot_file(file.descriptor.get(), id));
  if (std::time(nullptr) - file.facts.st_mtime > day_s)  // Many file systems keep no time of access.
    ::futimens(file.descriptor.get(), nullptr);
  found.file = path;
  return found;
}

absl::StatusOr<snapshot> snapshot_store::open_or_build(const snapshot_id& id, builder build,
                                                       const std::function<bool()>& gives_up) const {
  if (folder_.empty())
    return draft{id, {}, nullptr}.fill_and_publish(build);
  if (is_on_network(folder_)) {
    report_network(folder_);
    return draft{id, {}, nullptr}.fill_and_publish(build);
  }
  const auto file = file_of(id);
  while (true) {
    const auto seen = inode_of(file);
    auto found = open(id);
    if (found.ok())
      return found;
    auto lock = wait_for_lock(file, gives_up);
    if (!lock.ok()) {
      report_unsaved(file, lock.status());
      return draft{id, {}, nullptr}.fill_and_publish(build);
    }
    // Somebody has published meanwhile. Letting go first lets all who waited verify it at the same time.
    if (inode_of(file) != seen)
      continue;
    if (absl::IsFailedPrecondition(found.status()))
      report(spdlog::level::info, "rebuilding a stale snapshot", file, found.status());
    else if (!absl::IsNotFound(found.status()))
      report(spdlog::level::warn, "rebuilding a damaged snapshot", file, found.status());
    remove_unused();
    return draft{id, file, *std::move(lock)}.fill_and_publish(build);
  }
}

void snapshot_store::remove_unused() const {
  std::error_code error;
  for (fs::directory_iterator entry{folder_, error}; entry != fs::directory_iterator{}; entry.increment(error)) {
    const auto& path = entry->path();
    if (!is_named_by_store(path))
      continue;
    if (path.extension() == draft_extension) {
      build_lock::try_take(path).IgnoreError();  // Letting go of it removes the file.
    } else if (path.extension() == published_extension) {
      const auto file = open_own(path, O_RDONLY);
      if (file.ok() && std::time(nullptr) - file->facts.st_mtime > unused_lifetime_s &&
          is_snapshot_file(file->descriptor.get()))
        ::unlink(path.c_str());
    }
  }
}

fs::path default_snapshot_folder() {
  if (auto chosen = path_in("DYNAMO_SNAPSHOT_DIR"); !chosen.empty())
    return chosen;
  if (const auto cache = path_in("XDG_CACHE_HOME"); cache.is_absolute())
    return cache / "dynamo/snapshots";
  const auto home = path_in("HOME");
  return home.empty() ? home : home / ".cache/dynamo/snapshots";
}

absl::StatusOr<std::string> file_identity(const fs::path& file) {
  struct stat facts{};
  if (::stat(file.c_str(), &facts) != 0) {
    const int error = errno;
    return system_error("cannot read " + file.string(), error);
  }
  return fmt::format("size {} inode {} modified {}.{:09} changed {}.{:09}", facts.st_size, facts.st_ino,
                     facts.st_mtim.tv_sec, facts.st_mtim.tv_nsec, facts.st_ctim.tv_sec, facts.st_ctim.tv_nsec);
}

}  // namespace dynamo
