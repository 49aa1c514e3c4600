#include "engine/hub/download.hpp"

#include <absl/strings/escaping.h>
#include <fcntl.h>
#include <openssl/evp.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <vector>

#include "base/units.hpp"

namespace dynamo::hub {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using std::chrono::steady_clock;

/// A line that rewrites itself on a terminal, and a new line now and then in a log.
class progress_line {
public:
  progress_line(const std::string& repository, const remote_file& file, std::uint64_t start_bytes)
      : file_{file}, start_bytes_{start_bytes}, done_bytes_{start_bytes} {
    if (file.size_bytes >= announced_bytes)
      print(fmt::format("{} {} of {} ({})\n", start_bytes > 0 ? "Resuming" : "Downloading", file.name, repository,
                        format_bytes(file.size_bytes)));
  }
  progress_line(const progress_line&) = delete;
  progress_line& operator=(const progress_line&) = delete;

  ~progress_line() {
    if (shown_ == start_)
      return;
    show(steady_clock::now());
    if (terminal_)
      print("\n");
  }

  void advance_to(std::uint64_t done_bytes) {
    start_bytes_ = std::min(start_bytes_, done_bytes);
    done_bytes_ = done_bytes;
    if (const auto now = steady_clock::now(); now - shown_ >= (terminal_ ? 100ms : 5s))
      show(now);
  }

private:
  static constexpr std::uint64_t announced_bytes = 1 << 20;

  static void print(const std::string& text) { std::fputs(text.c_str(), stderr); }

  void show(steady_clock::time_point now) {
    shown_ = now;
    const auto rate = static_cast<double>(done_bytes_ - start_bytes_) / ((now - start_) / 1.0s);
    const auto text =
        fmt::format("  {:3}%  {} of {}, {}/s", done_bytes_ * 100 / file_.size_bytes, format_bytes(done_bytes_),
                    format_bytes(file_.size_bytes), format_bytes(static_cast<std::uint64_t>(rate)));
    print(terminal_ ? "\r" + text + "\x1b[K" : text + "\n");
  }

  const remote_file& file_;
  std::uint64_t start_bytes_;
  std::uint64_t done_bytes_;
  bool terminal_ = ::isatty(STDERR_FILENO) != 0;
  steady_clock::time_point start_ = steady_clock::now();
  steady_clock::time_point shown_ = start_;
};

/// The file that a blob grows in.
class partial_blob {
public:
  static absl::StatusOr<partial_blob> open(const fs::path& blob) {
    partial_blob result;
    result.path_ = blob.string() + ".incomplete";
    result.file_.reset(::open(result.path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
    DYNAMO_RETURN_IF_ERROR(result.check(static_cast<bool>(result.file_)));
    return result;
  }

  std::uint64_t size_bytes() const { return static_cast<std::uint64_t>(::lseek(file_.get(), 0, SEEK_END)); }

  absl::Status clear() const { return check(::ftruncate(file_.get(), 0) == 0); }

  absl::Status write(std::uint64_t offset, std::string_view bytes) const {
    while (!bytes.empty()) {
      const auto count = ::pwrite(file_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
      if (count < 0 && errno == EINTR)
        continue;
      DYNAMO_RETURN_IF_ERROR(check(count >= 0));
      bytes.remove_prefix(static_cast<std::size_t>(count));
      offset += static_cast<std::uint64_t>(count);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> sha256() const {
    const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context{EVP_MD_CTX_new(), EVP_MD_CTX_free};
    DYNAMO_ASSERT(context != nullptr && EVP_DigestInit(context.get(), EVP_sha256()) == 1);
    std::vector<char> buffer(1 << 20);
    off_t offset = 0;
    while (const auto count = ::pread(file_.get(), buffer.data(), buffer.size(), offset)) {
      if (const int error_number = errno; count < 0)
        return system_error("cannot read " + path_.string(), error_number);
      EVP_DigestUpdate(context.get(), buffer.data(), static_cast<std::size_t>(count));
      offset += count;
    }
    std::array<unsigned char, 32> digest{};
    EVP_DigestFinal(context.get(), digest.data(), nullptr);
    return absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), digest.size()});
  }

  /// Flushes first, since a blob is never checked again once it has its name.
  absl::Status become(const fs::path& blob) const {
    return check(::fsync(file_.get()) == 0 && ::rename(path_.c_str(), blob.c_str()) == 0);
  }

private:
  absl::Status check(bool succeeded) const {
    const int error_number = errno;
    return succeeded ? absl::OkStatus() : system_error("cannot write " + path_.string(), error_number);
  }

  fs::path path_;
  unique_fd file_;
};

absl::Status check_space(const fs::path& folder, const remote_file& file, std::uint64_t needed_bytes) {
  std::error_code error;
  const auto space = fs::space(folder, error);
  // Some network file systems report no sizes at all.
  if (error || space.capacity == 0 || space.available >= needed_bytes)
    return absl::OkStatus();
  return make_error(absl::StatusCode::kResourceExhausted,
                    "{} needs {} but the disk of {} has {} free; make room or point HF_HOME at another disk", file.name,
                    format_bytes(needed_bytes), folder.string(), format_bytes(space.available));
}

absl::Status receive_rest(client& hub, const remote_file& file, const partial_blob& partial) {
  const auto start_bytes = partial.size_bytes();
  progress_line progress{hub.repository(), file, start_bytes};
  return hub.read(file, start_bytes, [&](std::uint64_t offset, std::string_view bytes) {
    progress.advance_to(offset + bytes.size());
    return partial.write(offset, bytes);
  });
}

absl::Status fetch_blob(client& hub, const remote_file& file, const fs::path& blob) {
  DYNAMO_ASSIGN_OR_RETURN(const auto partial, partial_blob::open(blob));
  if (partial.size_bytes() > file.size_bytes)
    DYNAMO_RETURN_IF_ERROR(partial.clear());
  DYNAMO_RETURN_IF_ERROR(check_space(blob.parent_path(), file, file.size_bytes - partial.size_bytes()));
  // The fault may lie in bytes that an earlier run left, so a resumed download gets a second chance from the start.
  for (int chances = partial.size_bytes() > 0 ? 2 : 1; chances > 0; --chances) {
    DYNAMO_RETURN_IF_ERROR(receive_rest(hub, file, partial));
    if (!is_sha256(file.etag))
      return partial.become(blob);
    DYNAMO_ASSIGN_OR_RETURN(const auto digest, partial.sha256());
    if (digest == file.etag)
      return partial.become(blob);
    DYNAMO_RETURN_IF_ERROR(partial.clear());
  }
  return make_error(absl::StatusCode::kDataLoss, "{} of {} arrived from {} with the wrong SHA-256 and was discarded",
                    file.name, hub.repository(), hub.host());
}

}  // namespace

absl::Status download(client& hub, const model_cache& cache, const remote_file& file) {
  DYNAMO_ASSIGN_OR_RETURN(const auto lock, cache.lock_blob(file.etag, hub.stop()));
  const auto blob = cache.blob(file.etag);
  std::error_code error;
  if (fs::file_size(blob, error) != file.size_bytes || error)
    DYNAMO_RETURN_IF_ERROR(fetch_blob(hub, file, blob));
  return cache.link_blob(file.etag, file.commit, file.name);
}

}  // namespace dynamo::hub
