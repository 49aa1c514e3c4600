#include "engine/kv/stores/replica_folder.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <memory>
#include <optional>
#include <tuple>

#include "engine/kv/stores/block_format.hpp"

namespace dynamo {
namespace {

namespace fs = std::filesystem;
using std::chrono::system_clock;

/// Marks a folder as ours. Its lock says that a replica runs, and its time when one last used the folder.
constexpr const char* lock_name = "dynamo-kv.lock";
constexpr std::chrono::days abandoned_after{7};

absl::Status cannot(std::string_view action, const fs::path& path, int error) {
  auto failure = system_error(fmt::format("cannot {} {}", action, path.string()), error);
  return error == ENOSPC || error == EDQUOT ? absl::ResourceExhaustedError(failure.message()) : failure;
}

/// Empty for what is no folder, or is a link to one.
std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  unique_fd opened{::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)};
  const std::unique_ptr<DIR, int (*)(DIR*)> listing{::fdopendir(opened.get()), ::closedir};
  if (!listing)
    return names;
  opened.release();
  while (const auto* entry = ::readdir(listing.get())) {
    if (const std::string_view name = entry->d_name; name != "." && name != "..")
      names.emplace_back(name);
  }
  return names;
}

/// Nothing unless it is a plain file.
std::optional<system_clock::time_point> modified_at(int folder, const char* name) {
  struct stat file{};
  if (::fstatat(folder, name, &file, AT_SYMLINK_NOFOLLOW) != 0 || !S_ISREG(file.st_mode))
    return std::nullopt;
  return system_clock::from_time_t(file.st_mtim.tv_sec) + std::chrono::nanoseconds{file.st_mtim.tv_nsec};
}

/// Nothing unless the folder is ours.
std::optional<system_clock::time_point> last_use_of(const fs::path& folder) {
  return modified_at(AT_FDCWD, (folder / lock_name).c_str());
}

/// Empty if another process or replica has the folder, or has just removed it.
absl::StatusOr<unique_fd> try_lock(const fs::path& folder, int flags = 0) {
  const auto path = folder / lock_name;
  unique_fd lock{::open(path.c_str(), O_RDWR | O_NOFOLLOW | O_CLOEXEC | flags, 0600)};
  if (!lock || ::flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno == EWOULDBLOCK)
      return unique_fd{};
    return cannot("lock", path, errno);
  }
  struct stat file{};
  return ::fstat(lock.get(), &file) == 0 && file.st_nlink > 0 ? std::move(lock) : unique_fd{};
}

absl::Status make_folders(const fs::path& folder) {
  int result = ::mkdir(folder.c_str(), 0700);
  if (result != 0 && errno == ENOENT && folder.has_parent_path()) {
    DYNAMO_RETURN_IF_ERROR(make_folders(folder.parent_path()));
    result = ::mkdir(folder.c_str(), 0700);
  }
  return result == 0 || errno == EEXIST ? absl::OkStatus() : cannot("make", folder, errno);
}

bool belongs_to(std::string_view name, const std::string& node) {
  return name.starts_with(node + "-") && name.size() > node.size() + 1 &&
         name.find_first_not_of("0123456789", node.size() + 1) == std::string_view::npos;
}

/// Deletes by name only what a store writes, so a folder that holds anything else stays.
void delete_formats(const fs::path& folder, std::string_view except, const std::stop_token& stop) {
  for (const auto& format : names_in(folder)) {
    if (!is_format_folder(format) || format == except)
      continue;
    for (const auto& name : names_in(folder / format)) {
      if (stop.stop_requested())
        return;
      if (parse_block_name(name) || name == unfinished_block_name)
        ::unlink((folder / format / name).c_str());
    }
    ::rmdir((folder / format).c_str());
  }
}

void delete_if_abandoned(const fs::path& folder, const std::stop_token& stop) {
  const auto used = last_use_of(folder);
  if (!used || system_clock::now() - *used < abandoned_after)
    return;
  const auto lock = try_lock(folder);
  if (!lock.ok() || !*lock)
    return;
  delete_formats(folder, {}, stop);
  if (names_in(folder).size() == 1 && ::unlink((folder / lock_name).c_str()) == 0)
    ::rmdir(folder.c_str());
}

}  // namespace

absl::StatusOr<replica_folder> replica_folder::take(const request& wanted) {
  std::vector<std::tuple<bool, system_clock::time_point, std::string>> earlier;
  for (auto& name : names_in(wanted.root / ".")) {
    const auto folder = wanted.root / name;
    if (const auto used = belongs_to(name, wanted.node) ? last_use_of(folder) : std::nullopt)
      earlier.emplace_back(::access((folder / wanted.format_folder).c_str(), F_OK) == 0, *used, std::move(name));
  }
  std::ranges::sort(earlier, std::greater{});
  for (const auto& [has_format, used, name] : earlier) {
    if (auto lock = try_lock(wanted.root / name); lock.ok() && *lock)
      return enter(*std::move(lock), wanted.root / name / wanted.format_folder);
  }
  return make(wanted);
}

absl::StatusOr<replica_folder> replica_folder::make(const request& wanted) {
  DYNAMO_RETURN_IF_ERROR(make_folders(wanted.root));
  for (int number = 0;; ++number) {
    const auto folder = wanted.root / fmt::format("{}-{}", wanted.node, number);
    if (::mkdir(folder.c_str(), 0700) != 0) {
      if (errno == EEXIST)
        continue;
      return cannot("make", folder, errno);
    }
    auto lock = try_lock(folder, O_CREAT);
    if (lock.ok() && !*lock)
      continue;
    auto made = lock.ok() ? enter(*std::move(lock), folder / wanted.format_folder) : lock.status();
    if (!made.ok()) {
      // Or each attempt on a full disk would leave one more.
      ::unlink((folder / lock_name).c_str());
      ::rmdir(folder.c_str());
    }
    return made;
  }
}

absl::StatusOr<replica_folder> replica_folder::enter(unique_fd lock, fs::path blocks_path) {
  DYNAMO_RETURN_IF_ERROR(make_folders(blocks_path));
  replica_folder folder;
  folder.blocks_.reset(::open(blocks_path.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  if (!folder.blocks_)
    return cannot("open", blocks_path, errno);
  folder.lock_ = std::move(lock);
  folder.blocks_path_ = std::move(blocks_path);
  folder.mark_used();
  return folder;
}

std::vector<block_hash> replica_folder::list() const {
  std::vector<std::pair<system_clock::time_point, block_hash>> files;
  for (const auto& name : names_in(blocks_path_)) {
    const auto hash = parse_block_name(name);
    if (const auto used = modified_at(blocks(), name.c_str()); hash && used)
      files.emplace_back(*used, *hash);
  }
  std::ranges::sort(files, {}, [](const auto& file) { return file.first; });
  std::vector<block_hash> hashes(files.size());
  std::ranges::transform(files, hashes.begin(), [](const auto& file) { return file.second; });
  return hashes;
}

void replica_folder::mark_used() const {
  ::futimens(lock_.get(), nullptr);
}

void replica_folder::tidy(const std::stop_token& stop) const {
  if (!lock_)
    return;
  ::unlinkat(blocks(), unfinished_block_name, 0);
  const auto own = blocks_path_.parent_path();
  delete_formats(own, blocks_path_.filename().native(), stop);
  for (const auto& name : names_in(own.parent_path() / "."))
    delete_if_abandoned(own.parent_path() / name, stop);
}

}  // namespace dynamo
