#include "actors/gateway/frontend/trace_recorder.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <openssl/evp.h>
#include <openssl/rand.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <nlohmann/json.hpp>
#include <span>
#include <utility>

#include "actors/gateway/trace_format.hpp"
#include "base/files.hpp"
#include "base/json.hpp"
#include "base/log.hpp"
#include "base/unique_fd.hpp"

namespace dynamo {
namespace {

namespace fs = std::filesystem;

/// The default block size. A simulation may use any multiple of it and lose nothing.
constexpr std::size_t piece_tokens = 16;
constexpr std::string_view secret_start = "dynamo trace secret 1 ";
constexpr std::size_t secret_bytes = 32;

/// A full disk is kResourceExhausted.
absl::Status write_error(const fs::path& file, int cause) {
  const auto status = system_error("cannot write " + file.string(), cause);
  return cause == ENOSPC || cause == EDQUOT || cause == EFBIG ? absl::ResourceExhaustedError(status.message()) : status;
}

std::size_t bytes_of(const recorded_request& request) {
  return sizeof request + request.model.size() + request.cache_salt.size() + request.prompt.size() * sizeof(token_id) +
         request.images.size() * sizeof(recorded_image);
}

/// The file under its lock. It is opened for each write, so that it may be renamed or deleted at any time.
class locked_recording {
public:
  /// Cuts off a last line that a crash has left unfinished.
  static absl::StatusOr<locked_recording> open(const fs::path& path) {
    locked_recording locked;
    locked.path_ = path;
    locked.file_.reset(::open(path.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC | O_NONBLOCK | O_NOCTTY, 0600));
    if (!locked.file_)
      return write_error(path, errno);
    while (::flock(locked.file_.get(), LOCK_EX) != 0 && errno == EINTR) {
    }
    struct stat facts{};
    if (::fstat(locked.file_.get(), &facts) != 0 || !S_ISREG(facts.st_mode))
      return invalid("{} is not a regular file", path.string());
    locked.size_ = facts.st_size;
    const auto start = fmt::format("{}{},", recorded_line_start, recording_version);
    DYNAMO_ASSIGN_OR_RETURN(const auto found, locked.read(0, std::min(std::ssize(start), locked.size_)));
    if (!start.starts_with(found))
      return invalid("{} holds something other than a recording of version {}; name another file", path.string(),
                     recording_version);
    DYNAMO_RETURN_IF_ERROR(locked.mend());
    return locked;
  }

  locked_recording(locked_recording&&) = default;
  // A child that is being started holds a copy of the descriptor, so closing it might not unlock it.
  ~locked_recording() {
    if (file_)
      ::flock(file_.get(), LOCK_UN);
  }

  /// All of it or none.
  absl::Status append(std::string_view text) {
    // A write that starts beyond `ulimit -f` would end the process.
    if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && std::cmp_greater_equal(size_, limit.rlim_cur))
      return write_error(path_, EFBIG);
    const auto written = ::write(file_.get(), text.data(), text.size());
    if (written == std::ssize(text)) {
      size_ += written;
      return absl::OkStatus();
    }
    const int cause = written < 0 ? errno : ENOSPC;
    cut_to(size_).IgnoreError();  // The next `open` tries again.
    return write_error(path_, cause);
  }

private:
  locked_recording() = default;

  absl::StatusOr<std::string> read(off_t offset, off_t bytes) const {
    std::string text(static_cast<std::size_t>(bytes), '\0');
    if (::pread(file_.get(), text.data(), text.size(), offset) != bytes)
      return make_error(absl::StatusCode::kInternal, "cannot read {}", path_.string());
    return text;
  }

  absl::Status cut_to(off_t size) {
    size_ = size;
    return ::ftruncate(file_.get(), size) == 0 ? absl::OkStatus() : write_error(path_, errno);
  }

  absl::Status mend() {
    std::string tail;
    for (off_t bytes = 1; std::ssize(tail) < size_ && tail.find('\n') == std::string::npos; bytes *= 16) {
      DYNAMO_ASSIGN_OR_RETURN(tail, read(size_ - std::min(bytes, size_), std::min(bytes, size_)));
    }
    tail.erase(0, tail.rfind('\n') + 1);
    if (tail.empty())
      return absl::OkStatus();
    return parse_json(tail).ok() ? append("\n") : cut_to(size_ - std::ssize(tail));
  }

  fs::path path_;
  unique_fd file_;
  off_t size_ = 0;
};

std::string new_secret() {
  std::array<unsigned char, secret_bytes> bytes{};
  DYNAMO_ASSERT(RAND_bytes(bytes.data(), bytes.size()) == 1);
  return fmt::format("{}{:02x}\n", secret_start, fmt::join(bytes, ""));
}

/// The secret that is kept beside a recording, so that hashes match across restarts and gateways.
absl::StatusOr<std::string> shared_secret(const fs::path& recording) {
  DYNAMO_ASSIGN_OR_RETURN(const auto lock, locked_recording::open(recording));
  const fs::path path = recording.string() + ".secret";
  auto secret = new_secret();
  if (auto known = read_text_file(path, 4096); known.ok() && !known->empty()) {
    if (!known->starts_with(secret_start) || known->size() != secret.size())
      return invalid("{} is not a recording's secret; delete it to have a new one made", path.string());
    return *known;
  } else if (!known.ok() && !absl::IsNotFound(known.status())) {
    return known.status();
  }
  ::unlink(path.c_str());  // A crash has left it empty, if it is there.
  const unique_fd file{::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600)};
  if (!file)
    return write_error(path, errno);
  if (const auto written = ::write(file.get(), secret.data(), secret.size()); written != std::ssize(secret)) {
    const int cause = written < 0 ? errno : ENOSPC;
    ::unlink(path.c_str());
    return write_error(path, cause);
  }
  return secret;
}

/// SHA-256 of the last digest and the next bytes. An id shows 53 bits of it, too few to continue the chain from.
class hash_chain {
public:
  std::uint64_t add(std::span<const std::byte> bytes) {
    static const EVP_MD* const algorithm = EVP_MD_fetch(nullptr, "SHA256", nullptr);
    DYNAMO_ASSERT(context_ != nullptr && EVP_DigestInit_ex(context_.get(), algorithm, nullptr) == 1);
    EVP_DigestUpdate(context_.get(), digest_.data(), digest_.size());
    EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size());
    EVP_DigestFinal_ex(context_.get(), digest_.data(), nullptr);
    std::uint64_t id = 0;
    std::memcpy(&id, digest_.data(), sizeof id);
    return id >> 11U;
  }

private:
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
  std::array<unsigned char, 32> digest_{};
};

/// Where the first token of each image is.
std::vector<std::size_t> image_starts(const recorded_request& request) {
  std::vector<std::size_t> starts;
  std::uint32_t left = 0;
  for (std::size_t at = 0; at < request.prompt.size() && starts.size() < request.images.size(); ++at) {
    if (request.prompt[at] != request.image_token)
      continue;
    if (left == 0) {
      left = request.images[starts.size()].tokens;
      starts.push_back(at);
    }
    --left;
  }
  return starts;
}

std::string images_member(const recorded_request& request, std::span<const std::size_t> starts,
                          const std::string& secret) {
  std::vector<std::string> entries;
  for (std::size_t i = 0; i < starts.size(); ++i) {
    hash_chain chain;
    chain.add(std::as_bytes(std::span{secret}));
    const auto& [key, tokens] = request.images[i];
    entries.push_back(
        fmt::format(R"({{"id":{},"tokens":{},"at":{}}})", chain.add(std::as_bytes(std::span{key})), tokens, starts[i]));
  }
  return entries.empty() ? "" : fmt::format(R"(,"images":[{}])", fmt::join(entries, ","));
}

std::string line_of(const recorded_request& request, const std::string& secret) {
  hash_chain chain;
  for (const auto* text : {&secret, &request.model, &request.cache_salt})
    chain.add(std::as_bytes(std::span{*text}));
  std::vector<std::uint64_t> ids;
  const std::span prompt{request.prompt};
  const auto starts = image_starts(request);
  for (std::size_t at = 0, image = 0; at < prompt.size(); at += piece_tokens) {
    for (; image < starts.size() && starts[image] < at + piece_tokens; ++image)
      chain.add(std::as_bytes(std::span{request.images[image].key}));
    ids.push_back(chain.add(std::as_bytes(prompt.subspan(at, std::min(piece_tokens, prompt.size() - at)))));
  }
  const auto micros = request.arrival.time_since_epoch() / std::chrono::microseconds{1};
  return fmt::format(R"({}{},"timestamp":{}.{:03},"input_length":{},"output_length":{},"model":{},)"
                     R"("strict_priority":{},"priority":{},"block_size":{},"hash_ids":[{}]{}}})"
                     "\n",
                     recorded_line_start, recording_version, micros / 1000, micros % 1000, prompt.size(),
                     request.output_tokens, dump_json(request.model), request.strict_priority, request.priority,
                     piece_tokens, fmt::join(ids, ","), images_member(request, starts, secret));
}

}  // namespace

absl::StatusOr<std::shared_ptr<trace_recorder>> trace_recorder::open(const fs::path& file,
                                                                     std::size_t max_queued_bytes) {
  auto secret = shared_secret(file);
  if (absl::IsResourceExhausted(secret.status())) {
    log_event(spdlog::level::warn, "the trace's hashes will not match those of other runs",
              {{"reason", message_of(secret.status())}});
    secret = new_secret();
  }
  if (!secret.ok())
    return make_error(secret.status().code(), "record_trace: {}", message_of(secret.status()));
  return std::shared_ptr<trace_recorder>{new trace_recorder{file, *std::move(secret), max_queued_bytes}};
}

trace_recorder::trace_recorder(fs::path file, std::string secret, std::size_t max_queued_bytes)
    : file_{std::move(file)}, secret_{std::move(secret)}, max_queued_bytes_{max_queued_bytes} {}

trace_recorder::~trace_recorder() {
  writer_.reset();
  write_queued();
  if (lost_ > 0)
    log_event(spdlog::level::warn, "the trace has ended with a gap", {{"lost_requests", lost_}});
}

void trace_recorder::add(recorded_request request) {
  const std::scoped_lock lock{mutex_};
  if (queued_bytes_ > max_queued_bytes_) {
    ++turned_away_;
    return;
  }
  queued_bytes_ += bytes_of(request);
  queue_.push_back(std::move(request));
  if (queue_.size() == 1)
    writer_->post([this] { write_queued(); });
}

void trace_recorder::write_queued() {
  std::unique_lock lock{mutex_};
  const auto batch = std::exchange(queue_, {});
  lock.unlock();
  std::string lines;
  std::size_t bytes = 0;
  for (const auto& request : batch) {
    lines += line_of(request, secret_);
    bytes += bytes_of(request);
  }
  absl::Status status;
  if (!batch.empty()) {
    auto file = locked_recording::open(file_);
    status = file.ok() ? file->append(lines) : file.status();
  }
  lock.lock();
  queued_bytes_ -= bytes;
  const auto lost = std::exchange(turned_away_, 0) + (status.ok() ? 0 : batch.size());
  lock.unlock();

  if (lost > 0 && lost_ == 0)
    log_event(spdlog::level::warn, "requests are being left out of the trace",
              {{"reason", status.ok() ? "the disk is too slow" : message_of(status)}});
  lost_ += lost;
  if (lost == 0 && lost_ > 0 && !batch.empty())
    log_event(spdlog::level::warn, "the trace goes on after a gap", {{"lost_requests", std::exchange(lost_, 0)}});
}

}  // namespace dynamo
