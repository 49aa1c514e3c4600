#include "engine/hub/cache.hpp"

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <cerrno>
#include <nlohmann/json.hpp>
#include <set>
#include <thread>

#include "base/files.hpp"
#include "base/json.hpp"

namespace dynamo::hub {
namespace {

namespace fs = std::filesystem;

bool is_hex(std::string_view text, std::size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

absl::Status cannot_write(const fs::path& path, int error_number) {
  return system_error("cannot write " + path.string(), error_number);
}

absl::Status make_folder(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  return error ? cannot_write(path, error.value()) : absl::OkStatus();
}

absl::Status write_file(const fs::path& path, std::string_view content) {
  DYNAMO_RETURN_IF_ERROR(make_folder(path.parent_path()));
  const unique_fd file{::open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)};
  if (!file)
    return cannot_write(path, errno);
  const auto written = ::write(file.get(), content.data(), content.size());
  if (written != std::ssize(content))
    return cannot_write(path, written < 0 ? errno : ENOSPC);
  return absl::OkStatus();
}

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

}  // namespace

bool is_plain_name(std::string_view text) {
  // Leaves room for a suffix within the 255 bytes of a file name.
  constexpr std::size_t max_length = 200;
  const auto allowed = [](char c) { return absl::ascii_isalnum(c) || c == '_' || c == '-' || c == '.'; };
  return !text.empty() && text.size() <= max_length && text.front() != '.' && std::ranges::all_of(text, allowed);
}

bool is_commit(std::string_view text) {
  return is_hex(text, 40);
}

bool is_sha256(std::string_view text) {
  return is_hex(text, 64);
}

model_cache::model_cache(const fs::path& root, const std::string& repository)
    : folder_{root / ("models--" + absl::StrReplaceAll(repository, {{"/", "--"}}))},
      locks_{root / ".locks" / folder_.filename()} {}

std::optional<std::string> model_cache::commit_of(const std::string& revision) const {
  if (is_commit(revision))
    return revision;
  auto commit = read_text_file(folder_ / "refs" / revision, 1024).value_or("");
  absl::StripAsciiWhitespace(&commit);
  return is_commit(commit) ? std::optional{commit} : std::nullopt;
}

absl::Status model_cache::set_commit(const std::string& revision, const std::string& commit) const {
  const auto ref = folder_ / "refs" / revision;
  const auto draft = folder_ / fmt::format(".ref-{}", ::gettid());
  DYNAMO_RETURN_IF_ERROR(make_folder(ref.parent_path()));
  DYNAMO_RETURN_IF_ERROR(write_file(draft, commit));
  return ::rename(draft.c_str(), ref.c_str()) == 0 ? absl::OkStatus() : cannot_write(ref, errno);
}

fs::path model_cache::snapshot(const std::string& commit) const {
  return folder_ / "snapshots" / commit;
}

bool model_cache::has(const std::string& commit, const std::string& file) const {
  return is_file(snapshot(commit) / file);
}

bool model_cache::known_absent(const std::string& commit, const std::string& file) const {
  if (is_file(folder_ / ".no_exist" / commit / file))
    return true;
  const auto tree = read_json_object(folder_ / "trees" / (commit + ".json"));
  if (!tree.ok() || tree->value("format_version", json{}) != 1)
    return false;
  const auto files = tree->find("files");
  return files != tree->end() && files->is_object() && !files->contains(file);
}

absl::Status model_cache::mark_absent(const std::string& commit, const std::string& file) const {
  return write_file(folder_ / ".no_exist" / commit / file, "");
}

absl::StatusOr<std::vector<std::string>> model_cache::shards(const std::string& commit,
                                                             const std::string& index_file) const {
  const auto path = snapshot(commit) / index_file;
  DYNAMO_ASSIGN_OR_RETURN(const auto index, read_json_object(path));
  const auto weights = index.find("weight_map");
  if (weights == index.end() || !weights->is_object() || weights->empty())
    return invalid("{} has no weight_map", path.string());
  std::set<std::string> names;
  for (const auto& shard : *weights) {
    const auto* name = shard.get_ptr<const std::string*>();
    if (name == nullptr || !is_plain_name(*name) || !name->ends_with(".safetensors"))
      return invalid("{} names a shard that is not a .safetensors file in the same folder", path.string());
    names.insert(*name);
  }
  return std::vector<std::string>{names.begin(), names.end()};
}

absl::StatusOr<unique_fd> model_cache::lock_blob(const std::string& etag, const std::stop_token& stop) const {
  DYNAMO_RETURN_IF_ERROR(make_folder(folder_ / "blobs"));
  DYNAMO_RETURN_IF_ERROR(make_folder(locks_));
  const auto path = locks_ / (etag + ".lock");
  unique_fd lock{::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)};
  if (!lock)
    return cannot_write(path, errno);
  if (::flock(lock.get(), LOCK_EX | LOCK_NB) == 0)
    return lock;
  if (errno == EWOULDBLOCK)
    std::fputs(fmt::format("Waiting for another download into {}\n", folder_.string()).c_str(), stderr);
  while (::flock(lock.get(), LOCK_EX | LOCK_NB) != 0) {
    if (const int error_number = errno; error_number != EWOULDBLOCK)
      return system_error("cannot lock " + path.string(), error_number);
    if (stop.stop_requested())
      return absl::CancelledError("the download was cancelled");
    std::this_thread::sleep_for(std::chrono::milliseconds{20});
  }
  return lock;
}

fs::path model_cache::blob(const std::string& etag) const {
  return folder_ / "blobs" / etag;
}

absl::Status model_cache::link_blob(const std::string& etag, const std::string& commit, const std::string& file) const {
  if (has(commit, file))
    return absl::OkStatus();
  const auto link = snapshot(commit) / file;
  DYNAMO_RETURN_IF_ERROR(make_folder(link.parent_path()));
  std::error_code error;
  fs::remove(link, error);  // A link whose blob was deleted.
  fs::create_symlink(blob(etag).lexically_relative(link.parent_path()), link, error);
  return error ? cannot_write(link, error.value()) : absl::OkStatus();
}

}  // namespace dynamo::hub
